"""Small models of many families in float64, each with its inputs."""

import timm
import torch
import torchvision
import transformers as hf
from torch import nn

from tests.support import randomised

_SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_WIDE = _SIZES | {"intermediate_size": 24}
_GROUPED = _WIDE | {"num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0}
_TOKENS = {"bos_token_id": 0, "eos_token_id": None}


def _causal(config, attention="sdpa"):
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


class _Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True)
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, input_ids):
        return self.head(self.encoder(self.embed(input_ids)))


_BUILDERS = {
    "gpt2": lambda: _causal(hf.GPT2Config(**_SIZES, **_TOKENS)),
    "gpt2 eager": lambda: _causal(hf.GPT2Config(**_SIZES, **_TOKENS), "eager"),
    "llama": lambda: _causal(hf.LlamaConfig(**_GROUPED, **_TOKENS)),
    "llama eager": lambda: _causal(hf.LlamaConfig(**_GROUPED, **_TOKENS), "eager"),
    "gemma2": lambda: _causal(hf.Gemma2Config(**_GROUPED, **_TOKENS), "eager"),
    "neox": lambda: _causal(hf.GPTNeoXConfig(**_WIDE, **_TOKENS, rotary_pct=0.5)),
    "bloom": lambda: _causal(hf.BloomConfig(**_SIZES, **_TOKENS), "eager"),
    "mixtral": lambda: hf.AutoModelForCausalLM.from_config(
        hf.MixtralConfig(**_GROUPED, num_local_experts=4), experts_implementation="eager"
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**_WIDE)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=50,
            d_model=16,
            d_kv=4,
            d_ff=24,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
            eos_token_id=None,
        )
    ),
    "torch": _Encoder,
    "vit": lambda: timm.models.VisionTransformer(
        32, 8, num_classes=50, embed_dim=16, depth=2, num_heads=4
    ),
    "swin": lambda: timm.models.SwinTransformer(
        32, 4, num_classes=50, embed_dim=8, depths=(2, 1), num_heads=(2, 4), window_size=4
    ),
    "resnet": lambda: timm.models.ResNet(
        timm.models.resnet.BasicBlock, (2, 1, 1, 1), 50, channels=(64, 8, 8, 8)
    ),
    "mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=50, width_mult=0.25),
}
_PICTURES = ("vit", "swin", "resnet", "mobilenet")


def model_of(family):
    shape = (3, 32, 32) if family in _PICTURES else None
    return randomised(_BUILDERS[family]().double(), shape).requires_grad_(False)


def input_of(family, samples=1, length=6):
    if family in _PICTURES:
        return torch.randn(samples, 3, 32, 32).double()
    inputs = {"input_ids": torch.randint(1, 50, (samples, length))}
    return inputs | (
        {"decoder_input_ids": torch.tensor([[0, 7]] * samples)} if family == "t5" else {}
    )


def logits(model, inputs):
    output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return getattr(output, "logits", output)

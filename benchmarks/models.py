"""The models and photographs that the benchmarks run on."""

import os
import runpy
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

from tests.support import randomised

PRETRAINED = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}
RANDOM = [
    "resnet152", "densenet121", "googlenet", "vgg11", "alexnet",
    "vit_b_16", "convnext_tiny", "mobilenet_v3_large",
]  # fmt: skip
LANGUAGE = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TOKENS = 32
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick, wiped the salt from "
    "the glass, and wrote in the log which ships had passed, what the wind had done, and how much "
    "oil was left in the"
)
NAMES = [*PRETRAINED, *RANDOM]
SAMPLES = 512


def data_folder() -> Path:
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("KNOWMAT_TEST_DATA", default))
    if not (folder / "imagenet200").is_dir():
        raise SystemExit("Set KNOWMAT_TEST_DATA to a folder with imagenet200/ and cifar10/.")
    return folder


def photographs(count: int, transform=None) -> list[torch.Tensor]:
    """`count` photographs spread over the classes, each a normalised batch of one."""
    transform = transform or timm.data.create_transform(224)
    files = sorted((data_folder() / "imagenet200").glob("*/*.JPEG"))
    files = files[:: len(files) // 5][:count] if count <= 5 else files[:count]
    return [transform(Image.open(file).convert("RGB"))[None] for file in files]


class NextToken(nn.Module):
    """From a text's embeddings to the next token's logits."""

    def __init__(self, lm: nn.Module) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self.lm(inputs_embeds=embeddings, logits_to_keep=1, use_cache=False).logits[:, -1]


def load(name: str, count: int) -> tuple[nn.Module, list[torch.Tensor]]:
    """The model, and `count` inputs for it."""
    torch.manual_seed(0)
    if name in PRETRAINED:
        model = timm.create_model(PRETRAINED[name], pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        inputs = photographs(count, transform)
    elif name in LANGUAGE:
        lm = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE[name], dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(LANGUAGE[name])(TEXT).input_ids
        texts = torch.tensor([ids[first : first + TOKENS] for first in range(count)])
        model, inputs = (
            NextToken(lm).eval(),
            list(lm.get_input_embeddings()(texts).detach().split(1)),
        )
    elif name == "resnet20":
        source = runpy.run_path(str(data_folder() / "resnet20" / "model.py"))
        images = np.load(data_folder() / "cifar10" / "train.npz")["images"][: count * 256]
        pixels = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255
        normalise = torchvision.transforms.Normalize(source["MEAN"], source["STD"])
        model, inputs = source["build"](), list(normalise(pixels).split(256))
    elif name == "mlp":
        hidden = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
        model = randomised(nn.Sequential(*hidden, nn.Linear(512, 10)))
        inputs = list(torch.randn(count, SAMPLES, 784))
    else:
        options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
        model = randomised(torchvision.models.get_model(name, **options), (3, 224, 224))
        inputs = photographs(count)
    return model.requires_grad_(False), inputs

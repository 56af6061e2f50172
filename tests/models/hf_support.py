"""Tiny Hugging Face models with redrawn weights, and a tokenizer for them."""

import pytest
import torch

import knowmat as km
from tests.support import randomised, relative

T = pytest.importorskip("transformers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "film", "##s", "dull", "plot"]
TEXT = "a fine film"
_LAYER = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
_SIZES = {
    "GPT2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": None},
    "Llama": {**_LAYER, "num_hidden_layers": 1, "tie_word_embeddings": True, "eos_token_id": None},
    "Bert": {**_LAYER, "num_hidden_layers": 1},
    "T5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    | {"decoder_start_token_id": 0, "eos_token_id": None},
    "XLM": {"emb_dim": 8, "n_layers": 1, "n_heads": 2, "pad_index": 0, "pad_token_id": 0},
    "XLNet": {"d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8, "pad_token_id": 0},
    "ViT": {**_LAYER, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8},
}
_SIZES["Flaubert"] = _SIZES["XLM"]


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    return T.BertTokenizer(vocab=vocabulary, model_input_names=["input_ids", "attention_mask"])


def tiny(kind, **options):
    family = next(name for name in _SIZES if kind.startswith(name))
    config = getattr(T, f"{family}Config")(vocab_size=len(WORDS), **_SIZES[family] | options)
    return randomised(getattr(T, kind)(config))


def encoded(text=TEXT):
    return tokenizer()(text, return_tensors="pt")


def explained(model, text=TEXT, **options):
    companion = {} if isinstance(model, str) else {"tokenizer": tokenizer()}
    return km.explain(model, text, **companion, **options)


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


def assert_explains(found, own, tolerance=1e-5):
    """`own` is the row of outputs that the model's own library gives."""
    own = own.detach().flatten()
    assert found.target == int(own.argmax())
    assert relative(found.matrix.logits, own[list(found.matrix.classes)]) < tolerance


@torch.no_grad()
def greedy(logits_after, ids, count):
    """The centred logit of each token that is written, with no cache."""
    chosen = []
    for _ in range(count):
        best = centred(logits_after(ids)[0, -1]).max(0)
        chosen.append(best.values)
        ids = torch.cat([ids, best.indices.view(1, 1)], 1)
    return torch.stack(chosen)

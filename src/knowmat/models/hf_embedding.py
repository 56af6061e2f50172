"""A sentence-transformers model, pooled as its own files say."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput
from knowmat.models.hf_modules import Around

_POOLINGS = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "lasttoken": "lasttoken",
}


class TextEmbedder(Around):
    """From one text's tokens to its vector.

    Attributes:
        longest: how many tokens its library keeps of a text, if it says.
        is_lower_case: its library first puts a text into lower case.
        opening: the prompt that its library puts before every text.
    """

    def __init__(self, network: Any, source: str) -> None:
        super().__init__(network)
        settings = _json(source, "sentence_bert_config.json") or {}
        self.longest = settings.get("max_seq_length")
        self.is_lower_case = settings.get("do_lower_case")
        own = _json(source, "config_sentence_transformers.json") or {}
        self.opening = (own.get("prompts") or {}).get(own.get("default_prompt_name")) or ""
        self._width = own.get("truncate_dim")
        self._poolings: list[str] = []
        self.after = nn.Sequential()
        for module in _json(source, "modules.json"):
            kind, folder = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling":
                pooling = _json(source, f"{folder}/config.json")
                if self.opening and not pooling.get("include_prompt", True):
                    raise _unknown(source, "a prompt that its pooling leaves out")
                self._poolings = _poolings(pooling, source)
            elif kind == "Dense":
                self.after.extend(_dense(source, folder))
            elif kind == "Normalize":
                self.after.append(_Normalize())
            elif kind != "Transformer":
                raise _unknown(source, f"a {kind} module")

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden = self.network(input_ids=input_ids).last_hidden_state
        each = {
            "cls": lambda: hidden[:, 0],
            "max": lambda: hidden.amax(1),
            "mean": lambda: hidden.mean(1),
            "lasttoken": lambda: hidden[:, -1],
        }
        pooled = torch.cat([each[name]() for name in self._poolings], 1)
        for layer in self.after:
            pooled = layer.forward(pooled)  # Not as modules, which would hide the model's names.
        return pooled[:, : self._width]


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


class ImageEmbedder(Around):
    def forward(self, pixel_values: Tensor) -> Tensor:
        if (pooled := self.network(pixel_values=pixel_values).get("pooler_output")) is None:
            raise InvalidInput(
                f"{type(self.network).__name__} does not pool an image into one vector. Load it "
                "yourself, and pass knowmat.explain a function of two images."
            )
        return pooled.flatten(1)


def is_sentence_model(source: str) -> bool:
    modules = _json(source, "modules.json") or ()
    return any(module["type"].endswith(".Pooling") for module in modules)


def _file(source: str, name: str) -> str | None:
    from transformers.utils import cached_file

    try:
        return cached_file(source, name)
    except OSError:
        return None


def _json(source: str, name: str) -> Any:
    return (path := _file(source, name)) and json.loads(Path(path).read_bytes())


def _poolings(config: dict[str, Any], source: str) -> list[str]:
    named = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, on in config.items()
        if key.startswith("pooling_mode_") and on
    ]
    names = [_POOLINGS.get(name, name) for name in ([named] if isinstance(named, str) else named)]
    if "pooling_mode" not in config:  # The older form has a flag for each, and a fixed order.
        names.sort(key=lambda name: {"cls": 0, "max": 1, "mean": 2}.get(name, 3))
    if unknown := set(names) - set(_POOLINGS.values()):
        raise _unknown(source, f"the pooling {min(unknown)}")
    return names


def _dense(source: str, folder: str) -> nn.Sequential:
    config = _json(source, f"{folder}/config.json")
    weights = _file(source, f"{folder}/model.safetensors")
    activation = getattr(nn, config["activation_function"].rpartition(".")[2], None)
    if weights is None or activation is None:
        raise _unknown(
            source, "a Dense module with no safetensors file, or an activation of its own"
        )
    layer = nn.Linear(config["in_features"], config["out_features"], config["bias"])
    layer.load_state_dict({k.removeprefix("linear."): v for k, v in load_file(weights).items()})
    return nn.Sequential(layer, activation())


def _unknown(source: str, what: str) -> InvalidInput:
    return InvalidInput(
        f"{source} has {what}, so knowmat cannot pool it as its library does. Load it with that "
        "library, and pass knowmat.explain a function of two texts' tokens."
    )

"""MODEL on the command line: the table of model sources, and a picklable spec of one model."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from knowmat.core.errors import InvalidInput, KnowmatError, first_line, warn
from knowmat.core.outputs import own_model
from knowmat.models import (
    exported,
    hf_models,
    python_file,
    scripted,
    timm_models,
    torchvision_models,
)
from knowmat.models.model import Defaults, LoadedModel, Request, from_module
from knowmat.models.preprocessing import Preprocessing
from knowmat.models.weights import fingerprint, load_weights, redraw

# How each source is written in messages: the pattern of its names, and the function that loads
# one. The first match wins. A source that is written PREFIX:NAME is a hub.
SOURCES = {
    "timm:NAME": (r"^timm:", timm_models.load),
    "torchvision:NAME": (r"^torchvision:", torchvision_models.load),
    "hf:NAME": (r"^hf:", hf_models.load),
    "file.py:factory": (r"\.py(:[^:]*)?$", python_file.load),
    "file.pt2": (r"\.pt2$", exported.load),
    "TorchScript.pt": (r"\.(pt|pth|ts|jit|torchscript)$", scripted.load),
}
HUBS = tuple(usage.removesuffix("NAME") for usage in SOURCES if usage.endswith(":NAME"))


@dataclass(frozen=True)
class ModelSpec:
    """How to load a model, small enough to send to every worker.

    Attributes:
        name: in one of the forms that `SOURCES` lists.
        weights: a checkpoint to load in place of the model's own weights: FILE or FILE:KEY.
        size: (side,), (height, width) or (channels, height, width) of the input.
        mean, std: the normalisation of pixels in [0, 1]: one value, or one for each channel.
        untrained: a seed. The weights are then drawn at random, as a control.
    """

    name: str
    weights: str | None = None
    size: tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    untrained: int | None = None
    # Workers may start in another folder, where relative paths would mean something else.
    folder: str = field(default_factory=os.getcwd, repr=False)

    @classmethod
    def parse(
        cls,
        name: str | os.PathLike[str],
        *,
        weights: str | os.PathLike[str] | None = None,
        size: str | int | Sequence[int] | None = None,
        mean: str | float | Sequence[float] | None = None,
        std: str | float | Sequence[float] | None = None,
    ) -> "ModelSpec":
        """From values or from the text of flags: size "3x32x32", mean "0.49,0.48,0.45"."""
        size_usage = "--size is a side, HxW or CxHxW, such as 224 or 1x28x28"
        spec = cls(
            os.fspath(name),
            weights=None if weights is None else os.fspath(weights),
            size=_numbers(size, size_usage, kind=int, above=0, most=3),
            mean=_numbers(mean, "--mean is a number, or one for each channel", above=-math.inf),
            std=_numbers(std, "--std is a positive number, or one for each channel", above=0),
        )
        if min(spec.mean or [0]) > 1:
            warn(
                "--mean and --std apply to pixels in [0, 1], and this mean is above 1. If it is "
                "for pixels from 0 to 255, divide both by 255.",
                UserWarning,
            )
        return spec

    def path(self, path: str) -> str:
        """Where a path that the user gave leads."""
        return os.path.join(self.folder, os.path.expanduser(path))

    def load(self, device: str | torch.device = "cpu") -> LoadedModel:
        """Build the model. Every process that loads one spec gets the same weights."""
        weights = None if self.weights is None else self.path(self.weights)
        pretrained = weights is None and self.untrained is None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.untrained or 0)
            model = _from_source(Request(self.name, weights, pretrained, self.path, device))
            module = model.module
            assert isinstance(module, nn.Module)
            preprocessing = self.overridden(model.preprocessing)
            choice = ""
            if weights is not None:
                choice = load_weights(getattr(module, "wrapped", module), weights)
            module.eval().requires_grad_(False)
            if self.untrained is not None:
                redraw(module, preprocessing)
        return replace(
            model,
            name=self.name if self.untrained is None else f"{self.name} (untrained)",
            preprocessing=preprocessing,
            fingerprint=fingerprint(module, model.fingerprint),
            module=module.to(device),
            defaults=self.defaults(choice),
        )

    def defaults(self, choice: str = "") -> Defaults:
        """What this spec leaves unsaid. `choice` is what `load_weights` returned."""
        weights = [choice] if choice else []
        if self.name.startswith(HUBS):
            return Defaults(tuple(weights))
        if ".py:" in self.name and self.weights is None:
            weights.append("No --weights: the model runs as its file builds it.")
        images = []
        if self.size is None and not self.name.endswith(".pt2"):
            images.append("No --size: images keep their own.")
        if self.mean is None and self.std is None:
            images.append("No --mean or --std: images are not normalised.")
        return Defaults(tuple(weights), tuple(images))

    def overridden(self, own: Preprocessing) -> Preprocessing:
        """`own`, with the size, mean and std that this spec gives in place of its own."""
        own = replace(own, mean=self.mean or own.mean, std=self.std or own.std)
        if self.size is None:
            return own
        height, width = self.size[-2:] if len(self.size) > 1 else (self.size[0], self.size[0])
        channels = self.size[0] if len(self.size) == 3 else own.channels
        return replace(own, size=(height, width), resize=(height, width), channels=channels)


def as_model(model: Any, device: str | torch.device = "cpu") -> LoadedModel:
    """The model that a name or a spec stands for, or the caller's own, left as it is."""
    if isinstance(model, str | os.PathLike):
        model = ModelSpec.parse(model)
    if isinstance(model, ModelSpec):
        return model.load(device)
    if isinstance(model, LoadedModel):
        return model
    model = own_model(model)
    if not callable(model):
        raise InvalidInput(
            f"A model is a callable or a name such as 'timm:resnet18.a1_in1k', not a "
            f"{type(model).__name__}."
        )
    if not isinstance(model, nn.Module):
        return LoadedModel(getattr(model, "__qualname__", type(model).__name__), model)
    return from_module(type(model).__name__, model, fingerprint(model))


def with_images(own: LoadedModel, given: Any, **images: Any) -> LoadedModel:
    """`own` with the caller's size, mean and std. If `given` is bare, it notes what is unsaid."""
    spec = ModelSpec.parse(own.name, **images)
    defaults = own.defaults if isinstance(given, ModelSpec | LoadedModel) else spec.defaults()
    return replace(own, preprocessing=spec.overridden(own.preprocessing), defaults=defaults)


def _from_source(request: Request) -> LoadedModel:
    name = request.name
    loaders = [load for pattern, load in SOURCES.values() if re.search(pattern, name)]
    if not loaders:
        *others, last = SOURCES
        message = f"{name!r} does not name a model. Write {', '.join(others)} or {last}."
        if name.endswith((".ckpt", ".bin", ".safetensors")):
            message += " A checkpoint goes after --weights."
        elif os.path.isfile(request.path(os.path.join(name, "config.json"))):
            message += f" A Hugging Face folder is written hf:{name}."
        elif name.lower().endswith(".onnx"):
            message = (
                f"{name} is an ONNX model, and knowmat records PyTorch's operations. Convert it: "
                f"pip install onnx2torch, return onnx2torch.convert({name!r}) from a function "
                "build() in net.py, and name net.py:build."
            )
        raise InvalidInput(message)
    try:
        return loaders[0](request)
    except Exception as error:
        if isinstance(error, KnowmatError) or not name.startswith(HUBS):
            raise
        if isinstance(error, ImportError):
            cause = first_line(error).partition(". ")[0]
            raise KnowmatError(f"Cannot load {name}: {cause}. Install what it needs.") from error
        # Each hub's library, and each HTTP client under it, has its own errors for one cause.
        advice = (
            "Check the name and the network connection, or give a local copy (--weights FILE, or "
            "hf:FOLDER)."
        )
        if name.startswith("hf:") and os.path.isdir(request.path(name.removeprefix("hf:"))):
            advice = "The folder must hold what save_pretrained writes, with the tokenizer."
        message = f"Cannot load {name}: {type(error).__name__}: {first_line(error)}. {advice}"
        raise InvalidInput(message) from error


def _numbers(
    value: Any, usage: str, above: float, kind: type = float, most: float = math.inf
) -> Any:
    """A flag's value as a tuple of up to `most` numbers, each finite and greater than `above`."""
    if value is None:
        return None
    parts = re.split(r"[\s,x×]+", value.strip(" ()[]").lower()) if isinstance(value, str) else value
    try:
        numbers = tuple(kind(part) for part in (parts if isinstance(parts, Iterable) else [parts]))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if not 0 < len(numbers) <= most or not all(above < n < math.inf for n in numbers):
        raise InvalidInput(f"{usage}; not {value!r}.")
    return numbers


def is_model_name(text: str) -> bool:
    """Whether the text is meant for a model, even one that will be refused."""
    return text.endswith(".onnx") or any(re.search(p, text) for p, _ in SOURCES.values())

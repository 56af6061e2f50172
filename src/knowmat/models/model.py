"""MODEL on the command line: a picklable spec, and the loaded model with its preprocessing."""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.sample import Content, Sample
from knowmat.models.preprocessing import Preprocessing
from knowmat.models.weights import fingerprint, load_weights, redraw

MAX_TOKENS = 8192
HUBS = ("timm:", "torchvision:", "hf:")


@dataclass(frozen=True)
class Prepared:
    """One sample, ready for `matrix(model.module, x)`.

    Attributes:
        x: a batch of one, on the model's device and in its dtype.
        provenance: "name", and where they apply "label", "tokens" and "columns".
    """

    x: Tensor
    provenance: dict[str, Any]


@dataclass(frozen=True)
class LoadedModel:
    """A model in eval mode, with what it takes to feed it and to name its outputs.

    Attributes:
        module: from x to logits. A text model's x is its input embeddings, (1, tokens, width).
        fingerprint: a hash of the weights, and of the source code of a user's model.
        class_names: one for each output, where known. A language model's are its tokens.
        tokenizer: set for text models only.
    """

    name: str
    module: Callable[[Tensor], Any] = field(repr=False)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: Sequence[str] = field(default=(), repr=False)
    fingerprint: str = ""
    tokenizer: Any = field(default=None, repr=False)

    def prepare(self, sample: Sample) -> Prepared:
        """Read and preprocess one sample. A bad one raises a `KnowmatError` that names it."""
        content = sample.read()
        label = content.label if sample.label is None else sample.label
        about: dict[str, Any] = {"name": sample.name} | ({} if label is None else {"label": label})
        if isinstance(content.data, str):
            x, about["tokens"] = self.embed(content.data, sample.name)
        elif isinstance(content.data, Tensor) and not content.pixels and self.tokenizer is None:
            x = self.preprocessing.untouched(content.data, sample.name, content.raw)
            if content.columns:
                about["columns"] = list(content.columns)
        else:
            x = self.preprocessing.normalise(self._pixels(content, sample.name))
        return Prepared(self.to_device(x), about)

    def pixels(self, sample: Sample) -> Tensor:
        """An image as `on_pixels()` takes it: (1, C, H, W) in [0, 1], resized and cropped."""
        return self.to_device(self._pixels(sample.read(), sample.name))

    def on_pixels(self) -> nn.Module:
        """The model with its normalisation in front, from pixels in [0, 1] to logits."""
        return _OnPixels(self.module, self.preprocessing)

    def embed(self, text: str, name: str = "The text") -> tuple[Tensor, list[str]]:
        """A text's input embeddings, (1, tokens, width), and its tokens as they read."""
        if self.tokenizer is None:
            raise InvalidInput(
                f"{name} is a text, and {self.name} is not a text model. Choose one, such as "
                "hf:distilbert/distilgpt2."
            )
        module: Any = self.module
        limit = min(MAX_TOKENS, module.max_tokens or MAX_TOKENS)
        # No token is longer than this, so an enormous text is refused without being tokenised.
        ids = self.tokenizer(text[: 256 * limit], verbose=False)["input_ids"]
        if len(ids) > limit or len(text) > 256 * limit:
            raise TooLarge(
                f"{name} has more than {limit:,} tokens, the limit for {self.name}. Shorten it."
            )
        if not ids:
            raise InvalidInput(f"{name} has no tokens. Give a text that is not empty.")
        return module.embed(ids), module.spell(self.tokenizer, ids)

    def provenance(self, classes: Iterable[int] | None = None) -> dict[str, Any]:
        """What a stored matrix records of its model, with the names of `classes` (default: all)."""
        names = self.class_names
        known = range(len(names)) if classes is None else [c for c in classes if c < len(names)]
        return {
            "model": self.name,
            "fingerprint": self.fingerprint,
            "preprocessing": self.preprocessing.as_json(),
            "class_names": {str(index): names[index] for index in known},
        }

    def _pixels(self, content: Content, name: str) -> Tensor:
        if self.tokenizer is not None:
            raise InvalidInput(f"{self.name} takes texts, and {name} is not one. Use --text.")
        return self.preprocessing.pixels(content, name)

    def to_device(self, x: Tensor) -> Tensor:
        if isinstance(self.module, nn.Module):
            for parameter in self.module.parameters():
                if parameter.is_floating_point():
                    return x.to(parameter.device, parameter.dtype)
        return x if x.is_floating_point() else x.float()


@dataclass(frozen=True)
class ModelSpec:
    """How to load a model, small enough to send to every worker.

    Attributes:
        name: timm:NAME, torchvision:NAME, hf:NAME, file.py:factory or file.pt2.
        weights: a checkpoint to load in place of the model's own weights.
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
        spec = cls(
            os.fspath(name),
            None if weights is None else os.fspath(weights),
            _numbers(size, int, 0, 3, "--size is a side, HxW or CxHxW, such as 224 or 1x28x28"),
            _numbers(mean, float, -math.inf, None, "--mean is a number, or one for each channel"),
            _numbers(std, float, 0, None, "--std is a positive number, or one for each channel"),
        )
        if min(spec.mean or [0]) > 1:
            warnings.warn(
                "--mean and --std apply to pixels in [0, 1], and this mean is above 1. If it is "
                "for pixels from 0 to 255, divide both by 255.",
                stacklevel=2,
            )
        return spec

    def path(self, path: str) -> str:
        """Where a path that the user gave leads."""
        return os.path.join(self.folder, os.path.expanduser(path))

    def load(self, device: str | torch.device = "cpu") -> LoadedModel:
        """Build the model. Every process that loads one spec gets the same weights."""
        from knowmat.models import hub_models, user_models

        loader = hub_models.load if self.name.startswith(HUBS) else user_models.load
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.untrained or 0)
            model = loader(self)
            module = model.module
            assert isinstance(module, nn.Module)
            preprocessing = self.overridden(model.preprocessing)
            if self.weights is not None:
                load_weights(getattr(module, "wrapped", module), self.path(self.weights))
            module.eval().requires_grad_(False)
            if self.untrained is not None:
                redraw(module, preprocessing)
        return replace(
            model,
            name=self.name if self.untrained is None else f"{self.name} (untrained)",
            preprocessing=preprocessing,
            fingerprint=fingerprint(module, model.fingerprint),
            module=module.to(device),
        )

    def overridden(self, own: Preprocessing) -> Preprocessing:
        own = replace(own, mean=self.mean or own.mean, std=self.std or own.std)
        if self.size is None:
            return own
        height, width = (self.size * 2)[-2:]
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
    if not callable(model):
        raise InvalidInput(
            f"A model is a callable or a name such as 'timm:resnet18.a1_in1k', not a "
            f"{type(model).__name__}."
        )
    if not isinstance(model, nn.Module):
        return LoadedModel(getattr(model, "__qualname__", type(model).__name__), model)
    from knowmat.models.user_models import described

    return described(type(model).__name__, model, fingerprint(model))


class _OnPixels(nn.Module):
    def __init__(self, model: Callable[[Tensor], Any], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model, self.preprocessing = model, preprocessing
        self.training = False

    def forward(self, pixels: Tensor) -> Any:
        return self.model(self.preprocessing.normalise(pixels))


def _numbers(value: Any, kind: type, above: float, most: int | None, usage: str) -> Any:
    if value is None:
        return None
    parts = re.split(r"[\s,x×]+", value.strip(" ()[]").lower()) if isinstance(value, str) else value
    try:
        numbers = tuple(kind(part) for part in (parts if isinstance(parts, Iterable) else [parts]))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if not numbers or numbers[:most] != numbers or not all(above < n < math.inf for n in numbers):
        raise InvalidInput(f"{usage}; not {value!r}.")
    return numbers

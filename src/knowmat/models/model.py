"""What a model source is asked for, and the loaded model that it gives back."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from knowmat.core.class_names import class_names_of
from knowmat.core.classes import Outputs
from knowmat.core.errors import InvalidInput, warn
from knowmat.core.given import Inputs
from knowmat.core.pytorch import flatten_with_paths, map_only
from knowmat.core.records import About, Columns, Origin
from knowmat.core.sample import Content, Sample
from knowmat.models.hf_modules import FromTokens
from knowmat.models.hf_tasks import ONLY_EXPLAINED
from knowmat.models.preprocessing import Preprocessing, resampled
from knowmat.models.tokens import encoded, spelled


@dataclass(frozen=True)
class Request:
    """What the `load` function of each model source is given."""

    name: str  # As the user wrote it, such as "timm:resnet18".
    weights: str | None  # The checkpoint that will be loaded into the result.
    pretrained: bool  # False where the published weights would only be replaced.
    path: Callable[[str], str]  # Where a path that the user gave leads.
    device: str | torch.device = "cpu"  # Where the result will be moved.

    def existing_file(self, name: str) -> Path:
        path = Path(self.path(name))
        if not path.is_file():
            raise InvalidInput(f"There is no model file {path}. Check the path.")
        return path


def unknown_name(hub: str, name: str, known: Iterable[str]) -> InvalidInput:
    close = difflib.get_close_matches(name.partition(".")[0], list(known))
    advice = f"Did you mean {' or '.join(close)}?" if close else f"See {hub}'s list_models()."
    return InvalidInput(f"{hub} has no image classifier named {name!r}. {advice}")


@dataclass(frozen=True)
class Defaults:
    """What the user left unsaid about a model, which may make it another than they mean.

    Attributes:
        weights, images: sentences. The second apply only where the input is an image.
        warns: whether preparing an input warns of them. A run says them itself, once.
    """

    weights: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    warns: bool = True

    def notes(self, images: bool) -> list[str]:
        return [*self.weights, *(self.images if images else ())]


@dataclass(frozen=True)
class Prepared:
    """One sample, ready for `matrix(model.module, x)`.

    Attributes:
        x: a batch of one, on the model's device and in its dtype.
        about: the sample's name and label, and what its entries stand for.
        arguments: set for several inputs, or for integers to look up. `x` is then the first.
    """

    x: Tensor
    about: About
    arguments: Inputs | None = None

    @property
    def inputs(self) -> Inputs:
        return self.x if self.arguments is None else self.arguments


@dataclass(frozen=True)
class LoadedModel:
    """A model in eval mode, with what it takes to feed it and to name its outputs.

    Attributes:
        module: from x to logits. A text model's x is its input embeddings, (1, tokens, width).
        fingerprint: a hash of the weights, and of the source code of a user's model.
        class_names: one for each output, where known. A language model's are its tokens.
        tokenizer: set for text models only.
        task: what a Hugging Face model does, as in `hf_tasks.py`. `module.network` is that model.
        processor: set for speech models only.
        device: where a bare function takes its inputs.
    """

    name: str
    module: Callable[[Tensor], Any] = field(repr=False)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: Sequence[str] = field(default=(), repr=False)
    fingerprint: str = ""
    tokenizer: Any = field(default=None, repr=False)
    task: str = ""
    processor: Any = field(default=None, repr=False)
    device: torch.device | None = None
    defaults: Defaults = Defaults()

    def prepare(self, sample: Sample, several: bool = False) -> Prepared:
        """Read and preprocess one sample. A bad one raises a `KnowmatError` that names it.

        Args:
            several: whether the caller can take a result with `arguments`.
        """
        if self.task in ONLY_EXPLAINED:
            raise InvalidInput(
                f"{self.name} is {ONLY_EXPLAINED[self.task]}, whose outputs differ from input to "
                "input. Use `knowmat explain`, or knowmat.explain, whose matrix can be saved."
            )
        content = sample.read()
        label = content.label if sample.label is None else sample.label
        notes = tuple(self._noted(content)) or None
        about = About(origin=Origin(name=sample.name, label=label, defaults=notes))
        columns = Columns()
        if several and (arguments := content.arguments or self._as_ids(content)):
            return self._with_arguments(arguments, about)
        if several and isinstance(content.data, str) and isinstance(self.module, FromTokens):
            encoding = encoded(self.tokenizer, self.module.network, [content.data], sample.name)
            return self._with_arguments(encoding, about)
        if content.arguments is not None:
            raise InvalidInput(
                f"Sample {sample.name} holds several inputs, which only compute and explain take. "
                "Pass the one that varies, and fix the others in the model."
            )
        if isinstance(content.data, str):
            x, tokens = self.embed(content.data, sample.name)
            columns = Columns(tokens=tuple(tokens))
        elif content.rate is not None and isinstance(content.data, Tensor):
            if self.tokenizer is not None or self.preprocessing.size:
                raise InvalidInput(f"{sample.name} is a sound, which {self.name} does not take.")
            rate = getattr(self.module, "sampling_rate", content.rate)
            x, columns = resampled(content.data, content.rate, rate)[None], Columns(rate=rate)
        elif isinstance(content.data, Tensor) and not content.pixels and self.tokenizer is None:
            x = self.preprocessing.without_preprocessing(content.data, sample.name, content.raw)
            if content.columns:
                columns = Columns(names=tuple(content.columns))
        else:
            x = self.preprocessing.normalise(self._pixels(content, sample.name))
        return Prepared(self.to_device(x), replace(about, columns=columns))

    def pixels(self, sample: Sample) -> Tensor:
        """An image as `on_pixels()` takes it: (1, C, H, W) in [0, 1], resized and cropped."""
        content = sample.read()
        pixels = self.to_device(self._pixels(content, sample.name))
        self._noted(content)
        return pixels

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
        encoding = encoded(self.tokenizer, module.network, [text], name)
        if (x := module.faithful_embeddings(encoding)) is None:
            raise InvalidInput(
                f"For {name}, {self.name} gives other logits from its input embeddings than from "
                "its tokenizer's output. Use `knowmat explain`, or pass that output to "
                "knowmat.matrix."
            )
        return x, spelled(self.tokenizer, encoding["input_ids"][0].tolist())

    def about(self, classes: Iterable[int] | None = None) -> About:
        """What a matrix records of its model, with the names of `classes` if they are given."""
        return About(
            Columns(preprocessing=self.preprocessing.as_json()),
            Outputs() if classes is None else Outputs(names=self.class_names).of_rows(classes),
            origin=Origin(self.name, self.fingerprint),
        )

    def _noted(self, content: Content) -> list[str]:
        notes = self.defaults.notes(content.pixels or isinstance(content.data, Image))
        if notes and self.defaults.warns:
            warn(" ".join(notes), UserWarning)
        return notes

    def _pixels(self, content: Content, name: str) -> Tensor:
        if self.tokenizer is not None:
            raise InvalidInput(f"{self.name} takes texts, and {name} is not one. Use --text.")
        return self.preprocessing.pixels(content, name)

    def _with_arguments(self, arguments: Any, about: About) -> Prepared:
        tree = dict(arguments) if isinstance(arguments, Mapping) else arguments
        placed = map_only(Tensor, self._placed, tree)
        first = next(leaf for _, leaf in flatten_with_paths(placed)[0] if isinstance(leaf, Tensor))
        if hasattr(arguments, "encodings"):  # A tokenizer's output knows its tokens.
            placed = type(arguments)(placed, arguments.encodings)
        return Prepared(first, about, placed)

    def _as_ids(self, content: Content) -> tuple[Tensor] | None:
        """Whole numbers stay whole for a model that starts with an embedding."""
        data, module = content.data, self.module
        if not isinstance(data, Tensor) or data.dtype not in (torch.int32, torch.int64):
            return None
        layers = module.modules() if isinstance(module, nn.Module) else ()
        first = next((m for m in layers if list(m.parameters(recurse=False))), None)
        return (data[None],) if isinstance(first, nn.Embedding | nn.EmbeddingBag) else None

    def _placed(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return self.to_device(x)
        return x.to(self.to_device(torch.zeros(0)).device)

    def to_device(self, x: Tensor) -> Tensor:
        """`x` on the device and in the dtype of the model's parameters, or else its buffers."""
        if isinstance(self.module, nn.Module):
            for tensor in chain(self.module.parameters(), self.module.buffers()):
                if tensor.is_floating_point():
                    return x.to(tensor.device, tensor.dtype)
        on_mps = self.device is not None and self.device.type == "mps"
        if not x.is_floating_point() or (on_mps and x.dtype == torch.float64):
            x = x.float()
        return x.to(self.device)


def from_module(name: str, module: nn.Module, fingerprint: str) -> LoadedModel:
    """A user's module, with its `class_names`. It takes grey pixels if its first layer does."""
    names = class_names_of(module)
    first = next((m for m in module.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)
    grey = isinstance(first, nn.Conv2d) and first.in_channels == 1
    preprocessing = Preprocessing(channels=1 if grey else None)
    return LoadedModel(name, module, preprocessing, class_names=names, fingerprint=fingerprint)


class _OnPixels(nn.Module):
    def __init__(self, model: Callable[[Tensor], Any], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model, self.preprocessing = model, preprocessing
        self.training = False

    def forward(self, pixels: Tensor) -> Any:
        return self.model(self.preprocessing.normalise(pixels))

"""What a model source is asked for, and the loaded model that it gives back."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.sample import Content, Sample
from knowmat.models.preprocessing import Preprocessing

MAX_TOKENS = 8192
_LONGEST_TOKEN = 256  # In characters, so an enormous text is refused without being tokenised.


@dataclass(frozen=True)
class Request:
    """What the `load` function of each model source is given."""

    name: str  # As the user wrote it, such as "timm:resnet18".
    weights: str | None  # The checkpoint that will be loaded into the result.
    pretrained: bool  # False where the published weights would only be replaced.
    path: Callable[[str], str]  # Where a path that the user gave leads.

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
        about: dict[str, Any] = {"name": sample.name}
        if label is not None:
            about["label"] = label
        if isinstance(content.data, str):
            x, about["tokens"] = self.embed(content.data, sample.name)
        elif isinstance(content.data, Tensor) and not content.pixels and self.tokenizer is None:
            x = self.preprocessing.without_preprocessing(content.data, sample.name, content.raw)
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
        ids = self.tokenizer(text[: _LONGEST_TOKEN * limit], verbose=False)["input_ids"]
        if len(ids) > limit or len(text) > _LONGEST_TOKEN * limit:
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
        """`x` on the device and in the dtype of the model's parameters, or else its buffers."""
        if isinstance(self.module, nn.Module):
            for tensor in chain(self.module.parameters(), self.module.buffers()):
                if tensor.is_floating_point():
                    return x.to(tensor.device, tensor.dtype)
        return x if x.is_floating_point() else x.float()


def from_module(name: str, module: nn.Module, fingerprint: str) -> LoadedModel:
    """A user's module, with its `class_names`. It takes grey pixels if its first layer does."""
    names = getattr(module, "class_names", ())
    if isinstance(names, Mapping):
        names = [names.get(i, names.get(str(i), f"class {i}")) for i in range(len(names))]
    names = tuple(map(str, names)) if isinstance(names, Iterable) else ()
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

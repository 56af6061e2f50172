"""One named input, read only when it is needed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL.Image import Image
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.core.hashing import hash_tensor
from knowmat.core.pytorch import flatten_with_paths

Label = int | float | str
"""The true answer as the user wrote it: a class's index or name, or a value to predict."""


@dataclass(frozen=True)
class Content:
    """What a sample holds, before any model's preprocessing.

    Attributes:
        data: a text, an upright RGB picture, or a tensor with no batch axis.
        pixels: whether a tensor is an image, (C, H, W). Any other goes to the model as it is.
        columns: the names of a table row's entries.
        label: the true class, where only reading reveals it.
        raw: whether a tensor is known to need no preprocessing, even if it looks like an image.
            With `pixels`: that its scale is meant.
        rate: set for a sound, whose `data` is (samples,): how many make a second.
        arguments: set for a model's several inputs, as a batch of one. `data` is the first.
    """

    data: str | Image | Tensor
    pixels: bool = False
    columns: tuple[str, ...] | None = None
    label: Label | None = None
    raw: bool = False
    rate: int | None = None
    arguments: tuple[Any, ...] | Mapping[str, Any] | None = None


class Numbers:
    """A `Sample.read` whose content is a vector or a matrix, with no label and no preprocessing.

    A table has many such samples, so they can also be had without a tensor for each.
    """

    __slots__ = ()

    def __call__(self) -> Content:
        raise NotImplementedError

    def numbers(self) -> np.ndarray | None:
        """The content's `data`, not checked for NaN or infinity. None if that takes a full read."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Sample:
    """A picklable pointer to one input.

    Attributes:
        name: unique among the inputs, and the same from run to run.
        read: returns the content, or raises a `KnowmatError` that names the file.
        label: the true class, where it is known without reading.
        file: the file, where it holds this sample alone.
        columns: the header of the table that it is a row of.
        classes: the names that its file gives to the labels 0, 1, 2, ...
        wnid: the label is an index among ImageNet's classes, from the name of a folder.
    """

    name: str
    read: Callable[[], Content]
    label: Label | None = None
    file: Path | None = None
    columns: tuple[str, ...] | None = None
    wnid: bool = False
    classes: tuple[str, ...] = ()

    def numbers(self) -> np.ndarray | None:
        """As in `Numbers`. It never raises."""
        return self.read.numbers() if isinstance(self.read, Numbers) else None

    def digest(self) -> str:
        """A hash of the content. Unlike a modification time, it survives copying."""
        if self.file is not None:
            try:
                return xxhash.xxh3_64_hexdigest(self.file.read_bytes())
            except OSError as error:
                raise unreadable(self.file, error) from None
        content = self.read()
        data = content.data
        if isinstance(data, str):
            return xxhash.xxh3_64_hexdigest(data.encode(errors="surrogatepass"))
        if isinstance(data, Image):
            return xxhash.xxh3_64_hexdigest(repr(data.size).encode() + data.tobytes())
        hasher = xxhash.xxh3_64()
        for _, leaf in flatten_with_paths(content.arguments or data)[0]:
            if isinstance(leaf, Tensor):
                hash_tensor(hasher, leaf)
            else:
                hasher.update(repr(leaf).encode())
        return hasher.hexdigest()


def at_any_scale(samples: Sequence[Sample]) -> list[Sample]:
    """The samples as folders of format 1 took them: float images may run to 255."""
    return [replace(sample, read=partial(_at_any_scale, sample.read)) for sample in samples]


def _at_any_scale(read: Callable[[], Content]) -> Content:
    content = read()
    return replace(content, raw=content.raw or content.pixels)


def settled_labels(given: Sequence[object]) -> list[Label | None]:
    """One column of labels. Whole floats become indices, unless a fraction stands among them."""
    labels = [as_label(value) for value in given]
    if any(isinstance(label, float) and label % 1 for label in labels):
        return [float(label) if isinstance(label, int) else label for label in labels]
    return [int(label) if isinstance(label, float) else label for label in labels]


def as_label(value: object) -> Label | None:
    """`value` as a plain number or text, or None if it is missing or is neither."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return value.strip() or None
    return int(value) if isinstance(value, int) else None


def class_index(label: object) -> int | None:
    """The label, if it can be the index of an output."""
    return label if isinstance(label, int) and label >= 0 else None


def unreadable(path: Path, error: Exception) -> InvalidInput:
    reason = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
    return InvalidInput(f"Cannot read {path}: {reason}. Replace the file, or leave it out.")

"""The `classes` argument: which outputs get a row."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput

Classes = Sequence[int | str | tuple[int | str, ...]] | Tensor | np.ndarray
Names = Sequence[str] | Mapping[int, str]


def class_items(classes: Classes) -> list[Any]:
    """`classes` as a list of indices, names and index tuples, or `InvalidInput`."""
    items = classes.tolist() if isinstance(classes, Tensor | np.ndarray) else classes
    if isinstance(items, int | np.integer):
        raise InvalidInput(
            f"classes={items} is ambiguous. Write [{items}] for that one output, or "
            f"'top{items}' for the largest outputs."
        )
    try:
        if isinstance(items, str):
            raise TypeError
        found = [tuple(map(_entry, i)) if isinstance(i, tuple) else _entry(i) for i in items]
    except TypeError:
        raise InvalidInput(
            f"classes must be a sequence of output indices such as [281, 285], not {classes!r}. "
            "It may also be 'top5' and the like, or hold names or index tuples."
        ) from None
    if not found:
        raise InvalidInput("classes is empty. Name at least one output, or pass None for all.")
    return found


def _entry(item: Any) -> int | str:
    if isinstance(item, bool):
        raise TypeError
    return item if isinstance(item, str) else operator.index(item)


def top_count(classes: Any) -> int | None:
    """The 5 of "top5". None for any other way to choose classes."""
    top = re.fullmatch(r"top-?([1-9]\d*)", classes) if isinstance(classes, str) else None
    return int(top[1]) if top else None


@dataclass(frozen=True)
class Outputs:
    """What is known of a model's outputs, by which they can be chosen.

    Attributes:
        shape: that of one sample's output. Empty if it is not known.
        names: of the outputs, or of the entries along one of their axes.
    """

    shape: tuple[int, ...] = ()
    names: Names = ()

    @staticmethod
    def of(output: Tensor, names: Names) -> "Outputs":
        """A list of names counts if an axis is about as long.

        A tokenizer and its model's logits may differ by any number of added or unused tokens.
        """
        least, most = (0.5, math.inf) if is_vocabulary(names) else (1, 1.1)
        fits = isinstance(names, Mapping) or any(
            least * len(names) <= size < most * len(names) for size in output.shape
        )
        return Outputs(tuple(output.shape), names if fits else ())

    def indices(self, classes: Classes | str) -> list[int]:
        """The flat index of each item. A string is one name."""
        items = [classes] if isinstance(classes, str) else class_items(classes)
        return [item if isinstance(item, int) else self._index(item) for item in items]

    def named(self) -> Mapping[int, str]:
        return _by_index(self.names)

    def of_rows(self, classes: Iterable[int]) -> "Outputs":
        """With the names of these outputs alone."""
        known = self.named()
        return Outputs(self.shape, {i: known[i] for i in classes if i in known})

    def name_of(self, index: int) -> str | None:
        """With its position, as in "B-PER at 3", where the outputs have several axes."""
        sizes = [size for size in self.shape if size > 1]
        if len(sizes) < 2:
            return _by_index(self.names).get(index)
        places = [int(place) for place in np.unravel_index(index, sizes)]
        unnamed = f"output {tuple(places)}"
        if isinstance(self.names, Mapping):
            return self.names.get(index, unnamed)
        # Of equally long axes, a text's classes are the last, and an image's the first.
        is_first = sizes[0] == len(self.names) and (len(sizes) > 2 or sizes[-1] != sizes[0])
        name = _by_index(self.names).get(places.pop(0 if is_first else -1))
        return unnamed if name is None else f"{name} at {', '.join(map(str, places))}"

    def _index(self, item: str | tuple[int | str, ...]) -> int:
        has_positions = sum(size > 1 for size in self.shape) > 1
        is_name = isinstance(item, str) and marked_index(item) is None
        if is_name and has_positions and not isinstance(self.names, Mapping):
            raise InvalidInput(
                f"The model's output has shape {self.shape}, so {item!r} needs a position. Pass "
                f"at=, or a tuple such as (-1, {item!r})."
            )
        if isinstance(item, str):
            return self._named(item)
        places = [self._named(place) if isinstance(place, str) else place for place in item]
        places = [0] * (len(self.shape) - len(places)) + places
        fits = len(places) == len(self.shape) and set(self.shape[: -len(item)]) <= {1}
        if not fits or not all(-n <= p < n for p, n in zip(places, self.shape, strict=True)):
            known = f"has shape {self.shape}" if self.shape else "has no positions here"
            raise InvalidInput(
                f"There is no output {item}: the model's output {known}. Give one index for each "
                "axis but the batch's."
            )
        return int(np.ravel_multi_index(places, self.shape, mode="wrap"))

    def _named(self, name: str) -> int:
        if not len(self.names) and marked_index(name) is None:
            raise InvalidInput(
                f"classes names {name!r}, but the names of this model's outputs are not known. "
                "Give 'top5' and the like, or output indices such as 281,285. Or set "
                "model.class_names to a list of the names, or to a language model's tokenizer; on "
                "the command line, give --names."
            )
        return index_among(name, self.names)


class _Numbered(Mapping[int, str]):
    """A sequence of names as a mapping. A vocabulary's are decoded only when asked for."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def __getitem__(self, index: int) -> str:
        if not 0 <= index < len(self._names):
            raise KeyError(index)
        return self._names[index]

    def __iter__(self) -> Any:
        return iter(range(len(self._names)))

    def __len__(self) -> int:
        return len(self._names)


def _by_index(names: Names) -> Mapping[int, str]:
    return names if isinstance(names, Mapping) else _Numbered(names)


def output_indices(classes: Classes) -> list[int]:
    """`classes` as a list of integers, where neither names nor positions are known."""
    return Outputs().indices(class_items(classes))


def choose(
    classes: Classes | str | None,
    count: int,
    logits: Tensor | None = None,
    outputs: Outputs | None = None,
) -> list[int]:
    """The output indices that `classes` names among `count`; 'topK' needs `logits`."""
    if classes is None or (isinstance(classes, str) and classes == "all"):
        return list(range(count))
    if top := top_count(classes):
        if logits is None:
            raise InvalidInput(
                f"{classes!r} differs from input to input, and the same rows are needed for all. "
                "Give output indices such as [281, 285]."
            )
        return torch.argsort(logits, descending=True, stable=True)[:top].tolist()
    indices = (outputs or Outputs()).indices(classes)
    if outside := [index for index in indices if not 0 <= index < count]:
        raise InvalidInput(
            f"There is no output {outside[0]}: the model has {count}. Use indices 0 to {count - 1}."
        )
    return indices


def named_class(named: int | str, names: Names) -> int:
    """As `index_among`, but digits that are no name of a classifier's class are an index."""
    if not isinstance(named, str):
        return named
    digits = named.strip()
    if not digits.isdecimal() or is_vocabulary(names):
        return index_among(named, names)
    known = _by_index(names)
    holders = [index for index, name in known.items() if digits in name.split()]
    if any(known[index].strip() == digits for index in holders):
        return index_among(named, names)
    if holders and int(digits) not in holders:
        raise InvalidInput(
            f"{digits} could be an index, or stand for the class {known[holders[0]]!r}. Give the "
            f"whole name, or write #{digits} for the index."
        )
    return int(digits)


def index_among(text: str, names: Names) -> int:
    """The output that has this name or token, or else the index in "#281"."""
    index = marked_index(text)
    if is_vocabulary(names):
        vocabulary: Any = names
        return vocabulary.index_of(text) if index is None else index
    known = _by_index(names)
    return _index_of_name(text, known) if index is None or text in known.values() else index


def marked_index(text: object) -> int | None:
    """The 281 of "#281", which is how a command line tells an index from a text."""
    marked = re.fullmatch(r"#([0-9]+)", text) if isinstance(text, str) else None
    return int(marked[1]) if marked else None


def is_vocabulary(names: Names) -> bool:
    """A vocabulary has `index_of`, since it knows its own tokens best."""
    return hasattr(names, "index_of")


def _index_of_name(text: str, known: Mapping[int, str]) -> int:
    """The exact name counts first. Then case, outer spaces and comma-separated synonyms do not."""
    names, wanted = dict(known), text.strip().casefold()
    found = [index for index, name in names.items() if name == text] or [
        index
        for index, name in names.items()
        if wanted in (part.strip().casefold() for part in (name, *name.split(",")))
    ]
    if len(found) == 1:
        return found[0]
    near = found or [index for index, name in names.items() if wanted in name.casefold()]
    mark = "#" if any(name.isdecimal() for name in names.values()) else ""
    hint = "; ".join(f"{mark}{index} ({names[index]})" for index in near[:6])
    raise InvalidInput(
        f"The target {text!r} names {'several classes' if found else 'no class'} of this model. "
        + (f"Give an index, such as {hint}." if near else "Give a class index.")
    )

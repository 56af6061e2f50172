"""The `classes` argument: which outputs get a row."""

import operator
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput

Classes = Sequence[int] | Tensor | np.ndarray


def output_indices(classes: Classes) -> list[int]:
    """`classes` as a list of integers, or `InvalidInput`."""
    items = classes.tolist() if isinstance(classes, Tensor | np.ndarray) else classes
    if isinstance(items, int | np.integer):
        raise InvalidInput(
            f"classes={items} is ambiguous. Write [{items}] for that one output, or "
            f"'top{items}' for the largest outputs."
        )
    try:
        if any(isinstance(item, bool) for item in items):
            raise TypeError
        indices = [operator.index(item) for item in items]
    except TypeError:
        raise InvalidInput(
            f"classes must be a sequence of output indices such as [281, 285], not {classes!r}. "
            "Only `matrix` also takes 'top5' and the like."
        ) from None
    if not indices:
        raise InvalidInput("classes is empty. Name at least one output, or pass None for all.")
    return indices


def choose(classes: Classes | str | None, count: int, logits: Tensor | None = None) -> list[int]:
    """The output indices that `classes` names among `count`; 'topK' needs `logits`."""
    if classes is None or (isinstance(classes, str) and classes == "all"):
        return list(range(count))
    top = re.fullmatch(r"top-?([1-9]\d*)", classes) if isinstance(classes, str) else None
    if top and logits is not None:
        return torch.argsort(logits, descending=True, stable=True)[: int(top[1])].tolist()
    indices = output_indices(classes)  # type: ignore[arg-type]
    if outside := [index for index in indices if not 0 <= index < count]:
        raise InvalidInput(
            f"There is no output {outside[0]}: the model has {count}. Use indices 0 to {count - 1}."
        )
    return indices


def named_class(text: str, names: Sequence[str]) -> int:
    """The index that `text` gives, as a number or as one of a class's comma-separated names."""
    wanted = text.strip().casefold()
    if wanted.isdecimal():
        return int(wanted)
    synonyms = [[name, *(part.strip() for part in name.split(","))] for name in names]
    found = [i for i, own in enumerate(synonyms) if wanted in map(str.casefold, own)]
    if len(found) == 1:
        return found[0]
    near = found or [i for i, name in enumerate(names) if wanted in name.casefold()]
    hint = "; ".join(f"{i} ({names[i]})" for i in near[:6])
    raise InvalidInput(
        f"The target {text!r} names {'several classes' if found else 'no class'} of this model. "
        + (f"Give an index, such as {hint}." if near else "Give a class index.")
    )

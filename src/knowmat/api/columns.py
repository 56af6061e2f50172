"""What each column of a matrix stands for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from knowmat.api.groups import Groups, group_columns
from knowmat.core.given import Key, Part, main_parts
from knowmat.trace.layers import numbered

_AXES_NEEDED = {"token": 3, "pixel": 3, "patch": 4}


def grouped_parts(
    by: Groups, parts: Sequence[Part], x: Tensor, patch: int
) -> tuple[Tensor, list[str]]:
    """(d,) group labels, and the groups' names. A name groups each input that it fits.

    Each looked-up integer stays a group of its own, which a token's type and position join.
    """
    if not isinstance(by, str) or by not in _AXES_NEEDED:
        labels, count = group_columns(by, x, patch)
        return labels, [f"group {number}" for number in range(count)]
    names: list[str] = []
    found: dict[Key, Tensor] = {}
    for part in main_parts(parts):
        own = torch.arange(math.prod(part.shape), device=x.device)
        if part.ids is None and (len(parts) == 1 or len(part.shape) >= _AXES_NEEDED[by]):
            own, count = group_columns(by, own.view(part.shape), patch)
            groups = _names(part, count, by, len(parts) > 1)
        else:
            groups = _names(part, len(own), "column", len(main_parts(parts)) > 1)
        found[part.key] = own + len(names)
        names += groups
    return torch.cat(
        [found[part.key if part.key in found else "input_ids"] for part in parts]
    ), names


def column_names(parts: Sequence[Part], unit: str = "column", keyed: bool = False) -> list[str]:
    """One for each column but the bias column. Several inputs are always `keyed` by their own."""
    several = keyed or len(parts) > 1
    return [name for part in parts for name in _names(part, math.prod(part.shape), unit, several)]


def _names(part: Part, count: int, unit: str, with_key: bool) -> list[str]:
    if part.labels is not None and len(part.labels) == count:
        names = list(numbered(part.labels))
    elif part.labels and count == math.prod(part.shape) and count % len(part.labels) == 0:
        width = count // len(part.labels)  # The coordinates of each token's embedding.
        names = [f"{label}[{i}]" for label in numbered(part.labels) for i in range(width)]
    else:
        names = [f"{unit} {number}" for number in range(count)]
    with_key &= part.labels is None or str(part.key).endswith("input_ids")
    return [f"{part.key}: {name}" for name in names] if with_key else names

"""What each column of a matrix stands for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from knowmat.api.groups import Groups, group_columns
from knowmat.api.named_features import (
    Features,
    Group,
    chosen_features,
    features_by_label,
    found_features,
    repeats,
)
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Key, Part, main_parts
from knowmat.core.records import About, Sums
from knowmat.trace.layers import numbered

_AXES_NEEDED = {"token": 3, "pixel": 3, "patch": 4}


class HasColumns(Protocol):
    """What a matrix tells of its columns."""

    input: Tensor
    baseline: Tensor | None

    @property
    def parts(self) -> list[Part]: ...

    @property
    def about(self) -> About: ...


class HasInputs(Protocol):
    """What a `Stack` tells of its columns."""

    @property
    def first(self) -> HasColumns: ...

    @property
    def places(self) -> Sequence[int]: ...

    @property
    def inputs(self) -> Tensor: ...


def grouped_parts(by: Groups, matrix: HasColumns, patch: int = 16) -> tuple[Tensor, list[str]]:
    """(d,) group labels, and the groups' names. A name groups each input that it fits.

    Each looked-up integer stays a group of its own, which a token's type and position join.
    """
    parts, x = matrix.parts, matrix.input
    if is_by_feature(by):
        rows, baseline = input_rows(parts, x[None]), baseline_rows(matrix.baseline, x)
        features = features_of(by, parts, rows, baseline, matrix.about.columns.one_hot)
        return torch.tensor(features.places, device=x.device), list(numbered(features.names))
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


def is_by_feature(by: Any) -> bool:
    """Whether it groups columns by their names, and not by their places in the input."""
    if isinstance(by, str):
        return by in ("feature", "column")
    return isinstance(by, Mapping | Features) or _are_names(by)


def features_of(
    by: Any,
    parts: Sequence[Part],
    rows: np.ndarray,
    baseline: np.ndarray,
    one_hot: Sums | None = None,
) -> Features:
    """For a `by` that `is_by_feature`, from the values of some inputs and baselines, (n, d).

    `one_hot` is as in `Columns`.
    """
    if isinstance(by, Features):
        return by
    if isinstance(by, str) and by == "column":
        return Features.of(column_names(parts), rows)
    if isinstance(by, Mapping):
        return chosen_features(feature_labels(parts, or_numbers=True), rows, by)
    if not isinstance(by, str):
        whole = parts[0] if len(parts) == 1 else Part(0, (1, rows.shape[1]))
        parts = [replace(whole, labels=tuple(map(str, by)), ids=None)]
    labels = feature_labels(parts)
    if len(parts) == 1 and len(parts[0].shape) > 2:
        return features_by_label(labels)
    if not isinstance(by, str):
        return found_features(labels, rows, baseline, repeats(labels))
    arrays = _sums_of_arrays(parts, labels)
    if one_hot is None:
        return found_features(labels, rows, baseline, arrays)
    return Features.of(labels, rows, arrays + [(name, list(own)) for name, own in one_hot.items()])


def _sums_of_arrays(parts: Sequence[Part], labels: Sequence[str]) -> list[Group]:
    """In an input that is no table, a label's columns are one feature, as a series' steps are."""
    groups = []
    for part in main_parts(parts):
        if part.ids is not None or len(part.shape) > 2 or part.rate:
            spans = (other.columns for other in parts if other is part or other.is_beside(part))
            own = [column for span in spans for column in range(span.start, span.stop)]
            found = repeats([labels[column] for column in own])
            groups += [(name, [own[place] for place in places]) for name, places in found]
    return groups


def shared_features(by: Any, stacks: Iterable[HasInputs]) -> tuple[Features, np.ndarray]:
    """The same features for all these matrices, from all their inputs; and those, (n, d)."""
    rows: list[tuple[Sequence[int], np.ndarray]] = []
    baselines: dict[bytes, np.ndarray] = {}
    for stack in stacks:
        matrix = stack.first
        if not rows:
            parts, one_hot = matrix.parts, matrix.about.columns.one_hot
        check_alike(parts, matrix.parts)
        rows.append((stack.places, input_rows(matrix.parts, stack.inputs)))
        own = baseline_rows(matrix.baseline, matrix.input)
        baselines.setdefault(own.tobytes(), own)
    inputs, baseline = in_order(rows), np.concatenate(list(baselines.values()))
    return features_of(by, parts, inputs, baseline, one_hot if len(inputs) == 1 else None), inputs


def in_order(parts: Sequence[tuple[Sequence[int], np.ndarray]]) -> np.ndarray:
    """From each stack's `places` and an array with an entry for each, one array for all."""
    order = np.argsort(np.concatenate([places for places, _ in parts]), kind="stable")
    return np.concatenate([values for _, values in parts])[order]


def check_alike(parts: Sequence[Part], others: Sequence[Part]) -> None:
    if layout(parts) != layout(others):
        raise InvalidInput(
            "These inputs differ in their shapes or their tokens, so their columns do not line "
            "up. Take one matrix at a time."
        )


def layout(parts: Sequence[Part]) -> list[tuple[Any, ...]]:
    """Equal for matrices whose columns stand for the same things."""
    return [(part.key, part.shape, part.labels) for part in parts]


def input_row(parts: Sequence[Part], x: Tensor) -> np.ndarray:
    """(d,), what the model was given. A looked-up integer is its id."""
    return input_rows(parts, x[None])[0]


def input_rows(parts: Sequence[Part], inputs: Tensor) -> np.ndarray:
    """(n, d), `input_row` of each."""
    rows = inputs.detach().cpu().reshape(len(inputs), -1).double().numpy().copy()
    for part in parts:
        if part.ids is not None:
            rows[:, part.columns] = part.ids
    return rows


def baseline_rows(baseline: Tensor | None, x: Tensor) -> np.ndarray:
    """(m, d). With no baseline, m is 0."""
    if baseline is None:
        return np.empty((0, x.numel()))
    return baseline.detach().cpu().double().numpy().reshape(-1, x.numel())


def feature_labels(parts: Sequence[Part], or_numbers: bool = False) -> list[str]:
    """One for each column. A series' feature has the same label at every step.

    Of several inputs, one that is no table and has no labels is one feature.
    """
    main, found = main_parts(parts), {}
    for part in main:
        size = math.prod(part.shape)
        if part.ids is None and part.labels is not None:
            found[part.key] = spread_labels(part.labels, part.shape)
        elif part.ids is not None or (len(part.shape) <= 2 and not part.rate) or or_numbers:
            found[part.key] = _names(part, size, "column", len(main) > 1)
        elif len(main) > 1:
            found[part.key] = [
                f"input {part.key}" if isinstance(part.key, int) else part.key
            ] * size
        else:
            raise InvalidInput(
                f"The features of this input, of shape {part.shape}, have no names. For a time "
                "series, give them as a list in place of 'feature'."
            )
    return [name for part in parts for name in found.get(part.key) or found["input_ids"]]


def labelled_axes(count: int, shape: Sequence[int]) -> list[int]:
    """Which of the last two axes of (1, steps, features) or the like has `count` entries."""
    return [axis for axis in (1, 2) if len(shape) == 3 and shape[0] == 1 and shape[axis] == count]


def column_names(parts: Sequence[Part], unit: str = "column", keyed: bool = False) -> list[str]:
    """One for each column but the bias column. Several inputs are always `keyed` by their own."""
    several = keyed or len(parts) > 1
    return [name for part in parts for name in _names(part, math.prod(part.shape), unit, several)]


def _names(part: Part, count: int, unit: str, with_key: bool) -> list[str]:
    size = math.prod(part.shape)
    if part.labels is not None and len(part.labels) == count:
        names = list(numbered(part.labels))
    elif part.labels and count == size and labelled_axes(len(part.labels), part.shape) == [2]:
        labels = list(numbered(part.labels))  # A series' features, at each step.
        names = [f"{label}[{step}]" for step in range(part.shape[1]) for label in labels]
    elif part.labels and count == size and count % len(part.labels) == 0:
        width = count // len(part.labels)  # The coordinates of each token's embedding.
        names = [f"{label}[{i}]" for label in numbered(part.labels) for i in range(width)]
    else:
        names = [f"{unit} {number}" for number in range(count)]
    with_key &= part.labels is None or str(part.key).endswith("input_ids")
    return [f"{part.key}: {name}" for name in names] if with_key else names


def spread_labels(labels: Sequence[str], shape: tuple[int, ...]) -> list[str]:
    """From a label for each column, or for each entry along one axis, one for each column."""
    size, axes = math.prod(shape), labelled_axes(len(labels), shape)
    if len(labels) == size:
        return list(map(str, labels))
    if len(axes) == 2:
        raise InvalidInput(
            f"Both axes of this input have {len(labels)} entries, so its labels could name either. "
            f"Give a name for each column, as names * {len(labels)} does for (1, steps, features), "
            "or sum with by='token'."
        )
    if not axes:
        also = f", or {shape[1]:,} or {shape[2]:,} for one axis" if len(shape) == 3 else ""
        raise InvalidInput(
            f"There are {len(labels):,} names for an input of shape {shape}. Give {size:,}, one a "
            f"column{also}."
        )
    names = list(numbered(map(str, labels)))
    return names * shape[1] if axes == [2] else [name for name in names for _ in range(shape[2])]


def _are_names(by: Any) -> bool:
    """Also a `DataFrame`'s columns, and the array that scikit-learn gives."""
    if isinstance(by, Tensor) or not isinstance(by, Iterable) or getattr(by, "ndim", 1) != 1:
        return False
    return isinstance(next(iter(by), None), str)

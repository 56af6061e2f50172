"""A matrix's inputs as pictures show them: a chart for each, and one for all of a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.api.columns import column_names, grouped_parts, input_row, is_by_feature
from knowmat.api.groups import Groups
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Key, Part, main_parts
from knowmat.core.records import Columns, Grouping
from knowmat.inside.heatmap import DepthMaps
from knowmat.report.features import Labels, Summed, asked_features, table_features
from knowmat.report.series import other_axis, series_features, time_axis_of

_LONGEST_TABLE = 1000
_TITLES = {
    "input_values": "sound",
    "input_features": "sound",
    "decoder_input_ids": "decoder tokens",
    "pixel_values": "image",
    "first_input_ids": "first text",
    "second_input_ids": "second text",
    "first_pixel_values": "first image",
    "second_pixel_values": "second image",
}


@dataclass(frozen=True, eq=False)
class Input:
    """What one chart lies over.

    Attributes:
        key: the input whose heat map it shows. None for a table or groups, which have none.
        title: empty if it is the only one.
        x: in a shape that says how to draw it. Tokens are (1, tokens, any width).
        labels: its tokens, or the names of its entries.
        places: (d,), the entry that each column adds to, or -1. None if they are the same.
        rate, length, time_axis: as in `Part`.
        preprocessing, groups: as in `Columns`.
        summed: the features of a table or a time series.
    """

    key: Key | None
    title: str
    x: Tensor
    labels: Sequence[str] | None = None
    places: np.ndarray | None = None
    rate: float | None = None
    length: int | None = None
    time_axis: int | None = None
    preprocessing: Mapping[str, Any] | None = None
    groups: Grouping | None = None
    summed: Summed | None = None

    def share(self, rows: np.ndarray) -> np.ndarray:
        """Its part of some rows' input columns."""
        if self.places is None:
            return rows
        return np.stack([np.bincount(self.places + 1, row, self.x.numel() + 1)[1:] for row in rows])

    def has_heat_map(self, maps: Mapping[Key | None, DepthMaps]) -> bool:
        """Not a table, nor where the first layer mixes all positions: the columns say it all."""
        depths, labels = maps.get(self.key), self.labels
        if depths is None or len(depths.maps) == 1 or self.summed:
            return False
        return labels is None or (not isinstance(labels, str) and depths.lengths == (len(labels),))


def shown_inputs(
    matrix: KnowledgeMatrix,
    labels: Labels | None = None,
    groups: Groups | None = None,
    rate: float | None = None,
) -> list[Input]:
    """The arguments are those of `KnowledgeMatrix.plot`."""
    parts = matrix.parts
    if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
        raise InvalidInput(f"rate is how many entries make a second, such as 16000, not {rate!r}.")
    if is_by_feature(groups):
        summed = asked_features(matrix, labels, groups)
        return [Input(None, "", matrix.input.reshape(1, -1), summed=summed)]
    if groups is not None:
        places, names = grouped_parts(groups, matrix)
        ones, sums = matrix.input.new_ones(1, len(names)), Grouping("labels", (1, len(names)))
        shown = [Input(None, "", ones, names, places.cpu().numpy(), groups=sums)]
    elif len(parts) == 1 and parts[0].ids is None:
        alone = whole_input(matrix.input, matrix.about.columns)
        shown = [replace(alone, rate=rate or alone.rate)]
    else:
        shown = _of_several(matrix, parts, labels, rate)
    if isinstance(labels, Mapping):
        if unknown := [key for key in labels if key not in matrix.columns]:
            known = ", ".join(map(repr, matrix.columns))
            raise InvalidInput(f"labels names the input {unknown[0]!r}. The inputs are {known}.")
        by_key: dict[Key | None, Sequence[str]] = dict(labels.items())
    elif labels is not None and len(shown) > 1:
        raise InvalidInput("With several inputs, labels is a dict from an input's key to a list.")
    else:
        by_key = {} if labels is None else {shown[0].key: labels}
    found = []
    for input in shown:
        own = _bar_labels(input)
        if input.key in by_key:
            input = replace(input, labels=by_key[input.key])
            if not input.groups:
                axis = time_axis_of(matrix, input.key, by_key[input.key], input.x.shape)
                input = replace(input, time_axis=axis or input.time_axis)
        found += _with_features(matrix, input, is_renamed=_bar_labels(input) != own)
    return found


def is_table_row(matrix: KnowledgeMatrix) -> bool:
    """Whether all its columns are drawn as the bars of one chart."""
    parts, columns = matrix.parts, matrix.about.columns
    if columns.groups or any(math.prod(part.shape[:-1]) > 1 for part in parts):
        return False
    if len(parts) > 1:
        return all(map(_is_table, parts))
    return parts[0].ids is None and bool(_bar_labels(whole_input(matrix.input, columns)))


def table_labels(matrix: KnowledgeMatrix) -> list[str]:
    """The label of each column of a matrix that `is_table_row`."""
    return _bar_labels(shown_inputs(matrix)[0])


def whole_input(input: Tensor, columns: Columns) -> Input:
    """All the columns in one chart."""
    part, *others = columns.parts(input.shape)
    own, is_named = columns.labels, columns.names is not None and columns.labels is not None
    time_axis = None if columns.groups else other_axis(columns.names, input.shape)
    return Input(
        None if is_named and not time_axis else part.key,
        "",
        input,
        own if others or own is not None else part.labels,
        rate=part.rate or columns.rate,
        length=part.length,
        time_axis=time_axis or part.time_axis,
        preprocessing=columns.preprocessing,
        groups=None if is_named else columns.groups,
    )


def _with_features(matrix: KnowledgeMatrix, input: Input, is_renamed: bool) -> list[Input]:
    """A time series is shown twice: by feature, and along time."""
    if input.groups or matrix.about.columns.groups or isinstance(input.labels, str):
        return [input]
    if features := series_features(input.labels, input.x.shape, input.time_axis):
        title = f"{input.title}, over time" if input.title else "Over time"
        summed = Summed(features, features.entries(input_row((), input.x)))
        # Nothing lies under its colours: a grey row for each feature would read as its share.
        blank = torch.zeros_like(input.x)
        over_time = replace(input, key=None, title=title, x=blank, labels=None)
        return [replace(input, summed=summed), over_time]
    labels = _bar_labels(input)
    if len(labels) != input.x.numel():
        return [input]
    own = np.arange(len(labels)) if input.places is None else np.flatnonzero(input.places >= 0)
    return [replace(input, summed=table_features(matrix, labels, own, is_renamed))]


def _bar_labels(input: Input) -> list[str]:
    """Empty for what is no table."""
    if input.x.ndim == 3 or input.rate:
        return []
    if input.labels is not None:
        return list(map(str, input.labels))
    is_table = input.x.ndim <= 2 and input.x.numel() <= _LONGEST_TABLE
    return [f"feature {number}" for number in range(input.x.numel())] if is_table else []


def _of_several(
    matrix: KnowledgeMatrix, parts: list[Part], labels: Labels | None, rate: float | None
) -> list[Input]:
    main, flat = main_parts(parts), matrix.input.flatten()
    if isinstance(labels, Mapping):
        main = [
            replace(p, labels=_checked(labels[p.key], p)) if p.key in labels else p for p in main
        ]
    table = [part for part in main if len(main) > 1 and _is_table(part)]
    shown = []
    for part in main:
        if part in table:
            continue
        places, own = np.full(len(flat), -1), np.arange(math.prod(part.shape))
        for other in parts:
            if other.key == part.key or other.is_beside(part):
                places[other.columns] = own
        title = _title(part, main) if len(main) > 1 else ""
        if part.ids is None:
            x, sound = flat[part.columns].view(part.shape), (part.rate or rate, part.length)
            pixels = matrix.about.columns.preprocessing if "pixel_values" in str(part.key) else None
            shown.append(
                Input(part.key, title, x, part.labels, places, *sound, part.time_axis, pixels)
            )
        else:
            names = part.labels or tuple(f" {entry}" for entry in part.ids)
            shown.append(Input(part.key, title, flat[part.columns].view(1, -1, 1), names, places))
    if table:
        columns = np.concatenate([np.arange(len(flat))[part.columns] for part in table])
        places = np.full(len(flat), -1)
        places[columns] = np.arange(len(columns))
        entries = [n for p in table for n in (p.labels or column_names([p], keyed=True))]
        title = "features" if shown else ""
        shown.append(Input(None, title, flat[columns][None], entries, places))
    return shown


def _checked(labels: Sequence[str], part: Part) -> tuple[str, ...]:
    if _is_table(part) and (isinstance(labels, str) or len(labels) != math.prod(part.shape)):
        raise InvalidInput(f"labels[{part.key!r}] must list {math.prod(part.shape):,} names.")
    return tuple(map(str, labels))


def _is_table(part: Part) -> bool:
    is_short = len(part.shape) <= 2 and math.prod(part.shape) <= _LONGEST_TABLE
    return is_short and part.rate is None and not str(part.key).endswith("input_ids")


def _title(part: Part, parts: list[Part]) -> str:
    if part.key == "input_ids":
        has_decoder = any(other.key == "decoder_input_ids" for other in parts)
        return "encoder tokens" if has_decoder else "tokens"
    return f"input {part.key}" if isinstance(part.key, int) else _TITLES.get(part.key, part.key)

"""The heat map as a chart, and the choice between it and the input columns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import TooLarge
from knowmat.core.given import Key, main_parts
from knowmat.inside.heatmap import DepthMaps
from knowmat.report.chart import (
    COLUMNS,
    Chart,
    Panel,
    as_array,
    checked_patch,
    column_charts,
    default_patch,
    patch_sums,
    picture_of,
)
from knowmat.report.outputs import Output, aligned
from knowmat.report.shown import Shown
from knowmat.report.sound import strip_of

HEAT = "Heat map, from the contributions at every depth"
NOT_SAVED = f"{COLUMNS}. For the heat map, save with inside=True or compute with --inside"
_NO_ROOM = f"{COLUMNS}. The heat map needs more memory than there is to spare"


def default_charts(
    matrix: KnowledgeMatrix, chosen: Sequence[Output], inputs: Sequence[Shown], patch: int | None
) -> list[Chart]:
    """Each input's heat map, or its columns where it has none. The heading says which."""
    patch, heading = checked_patch(patch), COLUMNS
    maps: dict[Key, DepthMaps] = {}
    if matrix.inside is None:
        heading = NOT_SAVED if matrix.input.ndim > 2 else COLUMNS
    elif any(shown.key is not None for shown in inputs):
        try:
            maps = _maps_of(matrix, chosen)
        except TooLarge:
            heading = _NO_ROOM
    heat = {
        shown: heat_chart(shown, chosen, maps[shown.key], patch)
        for shown in inputs
        if shown.key is not None and has_heat_map(shown, maps.get(shown.key))
    }
    if others := [shown for shown in inputs if shown not in heat]:
        charts = column_charts(matrix, chosen, others, patch)
        heat |= {s: replace(c, heading=heading) for s, c in zip(others, charts, strict=True)}
    return [heat[shown] for shown in inputs]


def _maps_of(matrix: KnowledgeMatrix, chosen: Sequence[Output]) -> dict[Key, DepthMaps]:
    indices, against = [output.index for output in chosen], chosen[0].against
    if against is None:
        return _maps_by_key(matrix, indices)
    own, last = torch.arange(len(indices)), torch.tensor([len(indices)])
    found = _maps_by_key(matrix, [*indices, against])
    return {key: maps.rows(own).less(maps.rows(last)) for key, maps in found.items()}


def _maps_by_key(matrix: KnowledgeMatrix, classes: list[int]) -> dict[Key, DepthMaps]:
    assert matrix.inside is not None
    keys = [part.key for part in main_parts(matrix.about.columns.given(matrix.input.shape))]
    return dict(zip(keys, matrix.inside.maps(matrix.positions(classes)), strict=True))


def has_heat_map(shown: Shown, depths: DepthMaps | None) -> bool:
    """Not for a table, nor where the first layer mixes all positions: the columns say it all."""
    if depths is None or shown.key is None or len(depths.maps) == 1:
        return False
    labels = shown.labels
    return labels is None or (not isinstance(labels, str) and depths.lengths == (len(labels),))


def heat_chart(
    shown: Shown, chosen: Sequence[Output], depths: DepthMaps, patch: int | None = None
) -> Chart:
    """One panel for each of `chosen`, whose maps are the rows of `depths`."""
    if shown.labels is not None:
        chart = Chart("tokens", "token", (), tuple(map(str, shown.labels)))
    else:
        chart = _map_layout(shown, depths, patch)
    panels = tuple(
        Panel(output.name, f"logit {aligned(output.logit)[0]}", values, output.bias)
        for output, values in zip(chosen, in_cells(chart, as_array(depths.heatmap())), strict=True)
    )
    return replace(chart, panels=panels, heading=HEAT, quantity="heat", title=shown.title)


def in_cells(chart: Chart, maps: np.ndarray) -> np.ndarray:
    """Maps at the input's size, summed over the chart's cells."""
    if chart.kind != "map":
        return maps
    if chart.strip is not None:
        return chart.strip.binned(maps)
    return patch_sums(as_planes(maps), chart.cell)


def as_planes(maps: np.ndarray) -> np.ndarray:
    """(rows, height, width). One axis becomes a strip, and axes before the last two are summed."""
    if maps.ndim == 2:
        return maps[:, None]
    return maps.reshape(len(maps), -1, *maps.shape[-2:]).sum(1)


def _map_layout(shown: Shown, depths: DepthMaps, patch: int | None) -> Chart:
    is_sound = shown.time_axis is not None
    if is_sound or len(depths.lengths) == 1:
        x = as_array(shown.input)
        x = x if is_sound else np.moveaxis(x, depths.axes[0], -1)
        strip = strip_of(x, shown, patch)
        return Chart("map", strip.unit, (), cell=strip.side, strip=strip)
    picture = picture_of(shown)
    if picture is not None and picture.shape[:2] != depths.lengths:
        picture = None
    side = patch or default_patch(depths.lengths[-2:])
    entry = "position" if picture is None else "pixel"
    unit = entry if side == 1 else f"{side} × {side} patch"
    smooth, rate = patch is None and side > 1, shown.rate
    return Chart("map", unit, (), picture=picture, cell=side, smooth=smooth, rate=rate)

"""The `Chart` of an input: its heat map, or its columns summed into a map, tokens or bars."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.core.records import Columns
from knowmat.inside.heatmap import DepthMaps
from knowmat.report.description import Chart, Strip, patch_sums
from knowmat.report.features import Summed
from knowmat.report.frames import Frames
from knowmat.report.inputs import Input, whole_input
from knowmat.report.record import Explanation, Output, as_array
from knowmat.report.series import series_features

_CELLS_A_SIDE = 56
_CELLS_OF_A_STRIP = 400
_WAVE_ROWS = 96


def input_charts(explanation: Explanation, patch: int | None = None) -> list[Chart]:
    """For what is explained, each input's heat map, or its columns where it has none."""
    charts = []
    for input in explanation.inputs:
        chart_of = heat_chart if input.has_heat_map(explanation.maps) else column_chart
        charts.append(chart_of(explanation, input, explanation.explained, patch))
    return charts


def heat_chart(
    explanation: Explanation, input: Input, outputs: Sequence[Output], patch: int | None
) -> Chart:
    depths = explanation.maps_for(outputs, input.key)
    chart = _heat_map(as_array(depths.heatmap()), input, depths, patch)
    heading = "Heat map, from the contributions at every depth"
    return replace(chart, outputs=outputs, heading=heading, quantity="heat", depths=depths)


def column_chart(
    explanation: Explanation, input: Input, outputs: Sequence[Output], patch: int | None
) -> Chart:
    assert explanation.columns is not None
    rows = explanation.rows_for(outputs, as_array(explanation.columns))
    heading = "The matrix's input columns"
    if input.summed and len(input.summed.features.names) < input.x.numel():
        heading += ", summed by feature"
    elif input.key is None and input.time_axis:
        heading += ", summed by step"
    elif explanation.why_no_maps:
        heading += f". {explanation.why_no_maps}"
    return replace(_summed(input.share(rows), input, patch), outputs=outputs, heading=heading)


def displacement_chart(columns: Tensor, x: Tensor, about: Columns) -> Chart:
    """The norms of a difference's columns, (d + 1,). Those of one pixel or token add in squares."""
    squares = as_array(columns) ** 2
    norm = math.sqrt(squares.sum())
    output = Output(0, f"Displacement {norm:.3g}", norm, math.sqrt(squares[-1]))
    input = whole_input(x, about)
    if features := series_features(input.labels, x.shape, input.time_axis):
        input = replace(input, summed=Summed(features))
    chart = _summed(squares[None, :-1], input, None)
    return replace(chart, values=np.sqrt(chart.values), outputs=[output], quantity="difference")


def _heat_map(heat: np.ndarray, input: Input, depths: DepthMaps, patch: int | None) -> Chart:
    if input.labels is not None:
        return _labelled(heat, input, "tokens", "token")
    if input.time_axis is not None:
        return _along_time(heat, input, as_array(input.x), patch)
    if len(depths.lengths) == 1:
        return _along_time(heat, input, np.moveaxis(as_array(input.x), depths.axes[0], -1), patch)
    if len(depths.lengths) > 2 and input.x.ndim > 4:  # An image's third axis is its channels.
        return _by_frame(heat, input, patch)
    picture = _picture(input)
    if picture is not None and picture.shape[:2] != depths.lengths:
        picture = None
    side = patch or _default_patch(depths.lengths[-2:])
    unit, smooth = _unit(side, is_image=picture is not None), patch is None and side > 1
    chart = Chart(input, "map", unit, heat, cell=side, picture=picture, smooth=smooth)
    return replace(chart, values=chart.in_cells(heat))


def _summed(rows: np.ndarray, input: Input, patch: int | None) -> Chart:
    """Flat rows, summed into what suits the input."""
    if input.summed:
        features, entries = input.summed.features, input.summed.entries
        return Chart(
            input, "bars", "feature", features.summed(rows), features.names, entries=entries
        )
    groups, labels = input.groups, input.labels
    by, shape = (groups.by, groups.shape) if groups else (None, tuple(input.x.shape))
    if by == "token" or (not groups and len(shape) == 3 and labels is not None):
        by_token = rows.reshape(len(rows), math.prod(shape[:-1]), -1).sum(2)
        return _labelled(by_token, input, "tokens", "token")
    if not groups and (input.rate or input.time_axis) and len(shape) < 4:
        return _along_time(rows.reshape(-1, *shape), input, as_array(input.x), patch)
    if by in ("pixel", "patch") or (not groups and len(shape) >= 3 and labels is None):
        return _map(rows, input, shape, patch)
    return _labelled(rows, input, "bars", "group" if groups else "feature")


def _labelled(rows: np.ndarray, input: Input, kind: Literal["tokens", "bars"], unit: str) -> Chart:
    labels, count = input.labels, rows.shape[1]
    if labels is None:
        labels = [f" {i}" if kind == "tokens" else f"{unit} {i}" for i in range(count)]
    if isinstance(labels, str) or len(labels) != count:
        raise InvalidInput(f"labels must be a list of {count:,} names, one a {unit}.")
    return Chart(input, kind, unit, rows, tuple(map(str, labels)))


def _map(rows: np.ndarray, input: Input, shape: tuple[int, ...], patch: int | None) -> Chart:
    """Summed over channels and any other leading axis, and then over patches."""
    groups, is_image = input.groups, len(shape) == 4
    if len(shape) == 5 and not groups and min(shape[1:3]) > 1:
        return _by_frame(_frames_first(rows.reshape(-1, *shape[1:])).sum(2), input, patch)
    cell = (groups and groups.patch) or 1
    if _channels_last(shape) and not groups:
        planes = rows.reshape(len(rows), *shape[1:]).sum(3)
    elif len(shape) == 3 and groups:
        planes = rows[:, None]
    else:
        height, width = (math.ceil(side / cell) for side in shape[-2:])
        planes = rows.reshape(len(rows), -1, height, width).sum(1)
    if patch is None:
        side = _default_patch(planes.shape[1:]) if is_image else 1
    else:
        side = max(1, patch // cell)
    unit, values = _unit(cell * side, is_image), patch_sums(planes, side)
    return Chart(input, "map", unit, values, cell=cell * side, picture=_picture(input))


def _by_frame(maps: np.ndarray, input: Input, patch: int | None) -> Chart:
    """`maps` end in (frames, height, width)."""
    shape, picture = maps.shape[-3:], None
    side = patch or _default_patch([2 * length for length in shape[1:]])
    frames = Frames(shape, side)
    if input.x.ndim == 5 and (clip := _frames_first(as_array(input.x))[0])[:, 0].shape == shape:
        tall = np.concatenate(list(clip), 1)[None]  # One image, so that all are stretched alike.
        picture = _picture(replace(input, x=torch.from_numpy(tall)))
    picture = None if picture is None else frames.picture(picture.reshape(*shape, 3))
    unit = _unit(side, is_image=picture is not None)
    chart = Chart(input, "map", unit, maps, cell=side, picture=picture, frames=frames)
    return replace(chart, values=chart.in_cells(maps))


def _frames_first(clips: np.ndarray) -> np.ndarray:
    """(clips, frames, channels, height, width), from that or from channels first."""
    has_frames_first = clips.shape[2] in (1, 3) and clips.shape[1] not in (1, 3)
    return clips if has_frames_first else clips.swapaxes(1, 2)


def _along_time(maps: np.ndarray, input: Input, x: np.ndarray, patch: int | None) -> Chart:
    """`x` is a waveform or a spectrogram. Time is its last axis, unless `input` names another."""
    time_first = input.time_axis == x.ndim - 2
    x = x.swapaxes(-2, -1) if time_first else x
    length = min(input.length or x.shape[-1], x.shape[-1])
    side = patch or math.ceil(length / _CELLS_OF_A_STRIP)
    bands, starts = x.reshape(-1, x.shape[-1])[:, :length], np.arange(0, length, side)
    highest = np.maximum.reduceat(bands, starts, 1)
    if len(bands) > 2:
        image = 1 - (highest[::-1] - highest.min()) / (np.ptp(highest) or 1)
    else:
        lowest, top = np.minimum.reduceat(bands, starts, 1).min(0), np.abs(bands).max() or 1
        levels, half = np.linspace(top, -top, _WAVE_ROWS)[:, None], top / _WAVE_ROWS
        image = 1.0 - ((lowest - half <= levels) & (levels <= highest.max(0) + half))
    unit = "position" if side == 1 else f"{side} positions"
    if input.rate:
        unit = f"{1000 * side / input.rate:.3g} ms"
    strip = Strip(image, length, len(starts) * side / (input.rate or 1), time_first)
    chart = Chart(input, "map", unit, maps, cell=side, strip=strip)
    return replace(chart, values=chart.in_cells(maps))


def _picture(input: Input) -> np.ndarray | None:
    """The input as (height, width, 3) in [0, 1], where it is an image."""
    is_one_crop = input.key == "pixel_values" and input.x.ndim == 5 and input.x.shape[1] == 1
    own = input.x[0] if is_one_crop else input.x
    if own.ndim != 4 or len(own) != 1 or input.groups:
        return None
    x, preprocessing = as_array(own), input.preprocessing
    image = x[0] if _channels_last(x.shape) else x[0].transpose(1, 2, 0)
    if preprocessing and len(preprocessing["mean"]) in (1, image.shape[2]):
        image = image * preprocessing["std"] + preprocessing["mean"]
    if image.shape[2] != 3:
        image = image.mean(2, keepdims=True).repeat(3, 2)
    if image.min() < -0.01 or image.max() > 1.01:
        # Normalised by statistics that we were not told: stretch each channel.
        image = (image - image.min((0, 1))) / np.maximum(np.ptp(image, (0, 1)), 1e-30)
    return image.clip(0, 1)


def _default_patch(shape: Sequence[int]) -> int:
    """Neighbouring pixels of a photograph nearly cancel, and single ones show only noise."""
    return max(1, round(max(shape) / _CELLS_A_SIDE))


def _unit(side: int, is_image: bool) -> str:
    return f"{side} × {side} patch" if side > 1 else "pixel" if is_image else "position"


def _channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] in (1, 3) and shape[1] > 4

"""Rows of a matrix, summed and named for display. Figures, pages and the terminal share it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput
from knowmat.core.records import Columns, Grouping
from knowmat.report.outputs import Output, aligned
from knowmat.report.shown import Shown, shown_alone
from knowmat.report.sound import Strip, strip_of

COLUMNS = "The matrix's input columns"
_CELLS_A_SIDE = 56
_FEW_CELLS = 20


@dataclass(frozen=True)
class Panel:
    """Values to draw: (height, width) for a map, or one for each token or bar."""

    title: str
    caption: str
    values: np.ndarray
    bias: float
    warning: str = ""


@dataclass(frozen=True)
class Chart:
    """Panels over one input.

    Attributes:
        unit: what one value is summed over, such as "pixel".
        labels: the tokens, or the bars' names.
        picture: the input as (height, width, 3) in [0, 1], where it is an image.
        cell: the side, in the picture's pixels, of one entry of a map.
        heading: says what is drawn.
        quantity: what the values are. A heat map's do not sum to the output.
        smooth: whether a map's entries are blended into one another.
        strip: the input, where it runs along time and the map has one row.
        rate: for a spectrogram that is a `picture`, the pixels in a second.
        title: which input it is, where there are several.
    """

    kind: Literal["map", "tokens", "bars"]
    unit: str
    panels: tuple[Panel, ...]
    labels: tuple[str, ...] = ()
    picture: np.ndarray | None = None
    cell: int = 1
    heading: str = ""
    quantity: Literal["contribution", "heat"] = "contribution"
    smooth: bool = False
    strip: Strip | None = None
    rate: float | None = None
    title: str = ""

    @property
    def meaning(self) -> str:
        return f"{self.quantity} per {self.unit}"

    @property
    def limit(self) -> float:
        """The end of the colour scale that the panels share."""
        return colour_limit(np.stack([panel.values for panel in self.panels]), self.kind)


def colour_limit(values: np.ndarray, kind: str) -> float:
    """The end of a colour scale. viewer.js follows the same rule.

    Transformers park large values in a text's first token, and in a few patches of an image's
    background. Those lie beyond the end.
    """
    sizes = np.abs(values)
    if kind == "tokens" and sizes[..., 1:].any():
        sizes = sizes[..., 1:]
    sizes = sizes[sizes > 0]
    if not sizes.size:
        return 1.0
    if kind == "map" and sizes.size > _FEW_CELLS:
        return float(min(sizes.max(), 1.5 * np.quantile(sizes, 0.95, method="lower")))
    return float(sizes.max())


def columns_warning(values: np.ndarray, bias: float) -> str:
    """Says so where the input columns are a poor account of their output."""
    raising, lowering = values[values > 0].sum(), values[values < 0].sum()
    total = raising + lowering
    logit = total + bias
    if abs(total) < 0.1 * (raising - lowering):
        return "These nearly cancel: +{} and {}".format(*aligned(raising, lowering))
    if abs(total) < 0.25 * abs(logit):
        return f"These are only {abs(total / logit):.0%} of the logit's size"
    if total * logit < 0 or abs(total) > 2 * abs(logit):
        return "The bias column cancels these"
    return ""


def column_charts(
    matrix: KnowledgeMatrix, chosen: Sequence[Output], inputs: Sequence[Shown], patch: int | None
) -> list[Chart]:
    """The input columns, in a chart for each of `inputs`. Computes the chosen rows only."""
    extra = [] if chosen[0].against is None else [chosen[0].against]
    rows = as_array(matrix.rows([output.index for output in chosen] + extra))[:, :-1]
    if extra:
        rows = rows[:-1] - rows[-1]
    charts = []
    for shown in inputs:
        pairs = zip(chosen, map(shown.values, rows), strict=True)
        chart = arranged([Panel(o.name, o.caption, own, o.bias) for o, own in pairs], shown, patch)
        if not shown.title:
            warned = (replace(p, warning=columns_warning(p.values, p.bias)) for p in chart.panels)
            chart = replace(chart, panels=tuple(warned))
        charts.append(replace(chart, heading=COLUMNS, title=shown.title))
    return charts


def displacement_chart(columns: Tensor, input: Tensor, about: Columns) -> Chart:
    """The norms of a difference's columns, (d + 1,). Those of one pixel or token add in squares."""
    squares = as_array(columns) ** 2
    total = squares.sum()
    caption = f"{squares[-1] / (total or 1):.0%} of its square is in the bias column"
    panel = Panel(f"Displacement {math.sqrt(total):.3g}", caption, squares[:-1], 0.0)
    chart = arranged([panel], shown_alone(input, about))
    root = replace(panel, values=np.sqrt(chart.panels[0].values), bias=math.sqrt(squares[-1]))
    return replace(chart, panels=(root,))


def arranged(panels: Sequence[Panel], shown: Shown, patch: int | None = None) -> Chart:
    """Sum each panel's flat values into what suits the input: a map, tokens or bars."""
    patch, labels = checked_patch(patch), shown.labels
    groups = shown.groups
    by, shape = (groups.by, groups.shape) if groups else (None, tuple(shown.input.shape))
    if by == "token" or (not groups and len(shape) == 3 and labels is not None):
        tokens = math.prod(shape[:-1])
        summed = [replace(p, values=p.values.reshape(tokens, -1).sum(1)) for p in panels]
        return _labelled(Chart("tokens", "token", tuple(summed)), labels)
    if not groups and shown.rate and len(shape) < 4:
        strip = strip_of(as_array(shown.input), shown, patch)
        summed = [replace(p, values=strip.binned(p.values.reshape(1, *shape))[0]) for p in panels]
        return Chart("map", strip.unit, tuple(summed), cell=strip.side, strip=strip)
    if by in ("pixel", "patch") or (not groups and len(shape) >= 3 and labels is None):
        picture = picture_of(shown)
        chart = _maps(panels, shape, groups, patch)
        return replace(chart, picture=picture, rate=shown.rate)
    return _labelled(Chart("bars", "group" if groups else "feature", tuple(panels)), labels)


def checked_patch(patch: int | None) -> int | None:
    return None if patch is None else whole(patch, "patch", 1)


def default_patch(shape: Sequence[int]) -> int:
    """Neighbouring pixels of a photograph nearly cancel, and single ones show only noise."""
    return max(1, round(max(shape) / _CELLS_A_SIDE))


def patch_sums(planes: np.ndarray, side: int) -> np.ndarray:
    """Sums over squares of the last two axes. The last squares may be cut short."""
    for axis in (-2, -1):
        planes = np.add.reduceat(planes, np.arange(0, planes.shape[axis], side), axis)
    return planes


def _labelled(chart: Chart, labels: Sequence[str] | None) -> Chart:
    count, unit = len(chart.panels[0].values), chart.unit
    if labels is None:
        labels = [f" {i}" if chart.kind == "tokens" else f"{unit} {i}" for i in range(count)]
    if isinstance(labels, str) or len(labels) != count:
        raise InvalidInput(f"labels must be a list of {count:,} names, one a {unit}.")
    return replace(chart, labels=tuple(map(str, labels)))


def _maps(
    panels: Sequence[Panel], shape: tuple[int, ...], groups: Grouping | None, patch: int | None
) -> Chart:
    cell = (groups and groups.patch) or 1
    planes = _planes(np.stack([p.values for p in panels]), shape, cell, summed=bool(groups))
    if patch is None:
        side = default_patch(planes.shape[1:]) if len(shape) == 4 else 1
    else:
        side = max(1, patch // cell)
    planes = patch_sums(planes, side)
    cell *= side
    entry = "pixel" if len(shape) == 4 else "position"
    maps = tuple(replace(panel, values=plane) for panel, plane in zip(panels, planes, strict=True))
    return Chart("map", entry if cell == 1 else f"{cell} × {cell} patch", maps, cell=cell)


def bars(
    chart: Chart, count: int = 20, signed: bool = True, in_order: bool = False
) -> tuple[list[str], np.ndarray]:
    """Names and values, (panels, names), of the `count` largest entries, the rest, and the bias."""
    values = np.stack([panel.values for panel in chart.panels])
    shown = np.argsort(-np.abs(values).max(0), kind="stable")[:count]
    shown = np.sort(shown) if in_order else shown
    names, columns = [chart.labels[i] for i in shown], [values[:, shown]]
    if rest := len(chart.labels) - len(shown):
        others = np.delete(values, shown, 1)
        names.append(f"the other {rest:,}")
        columns.append(others.sum(1) if signed else np.linalg.norm(others, axis=1))
    return [*names, "bias"], np.column_stack([*columns, [panel.bias for panel in chart.panels]])


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def _channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] in (1, 3) and shape[1] > 4


def _planes(values: np.ndarray, shape: tuple[int, ...], cell: int, summed: bool) -> np.ndarray:
    """(panels, height, width), summed over channels and any other leading axis."""
    if _channels_last(shape) and not summed:
        return values.reshape(len(values), *shape[1:]).sum(3)
    if len(shape) == 3 and summed:
        return values[:, None]
    height, width = (math.ceil(side / cell) for side in shape[-2:])
    return values.reshape(len(values), -1, height, width).sum(1)


def picture_of(shown: Shown) -> np.ndarray | None:
    """The input as (height, width, 3) in [0, 1], where it is an image."""
    if shown.input.ndim != 4 or len(shown.input) != 1 or shown.groups:
        return None
    x, preprocessing = as_array(shown.input), shown.preprocessing
    image = x[0] if _channels_last(x.shape) else x[0].transpose(1, 2, 0)
    if preprocessing and len(preprocessing["mean"]) in (1, image.shape[2]):
        image = image * preprocessing["std"] + preprocessing["mean"]
    if image.shape[2] != 3:
        image = image.mean(2, keepdims=True).repeat(3, 2)
    if image.min() < -0.01 or image.max() > 1.01:
        # Normalised by statistics that we were not told: stretch each channel.
        image = (image - image.min((0, 1))) / np.maximum(np.ptp(image, (0, 1)), 1e-30)
    return image.clip(0, 1)

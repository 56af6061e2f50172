"""Figures of a matrix or a displacement: maps, coloured tokens or bars."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from torch import Tensor

from knowmat.api.groups import Groups
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.classes import Classes, Names
from knowmat.core.records import Columns
from knowmat.core.text import visible
from knowmat.report import drawing
from knowmat.report.chart import Chart, Panel, bars, column_charts, displacement_chart
from knowmat.report.drawing import PLAIN, WARNING
from knowmat.report.heat import default_charts
from knowmat.report.outputs import drawn_outputs
from knowmat.report.shown import Labels, shown_inputs

_LINE = 88  # Characters.


def plot_matrix(
    matrix: KnowledgeMatrix,
    classes: Classes | str | None = None,
    *,
    against: int | str | None = None,
    names: Names | None = None,
    labels: Labels | None = None,
    patch: int | None = None,
    columns: bool = False,
    groups: Groups | None = None,
    rate: float | None = None,
) -> Figure:
    """`KnowledgeMatrix.plot`: a panel for each class and input. Only those rows are computed."""
    chosen = drawn_outputs(matrix, classes, against, names)
    charts_of = column_charts if columns else default_charts
    return _draw(charts_of(matrix, chosen, shown_inputs(matrix, labels, groups, rate), patch), True)


def plot_displacement(columns: Tensor, input: Tensor, about: Columns) -> Figure:
    """Where two matrices differ, from the norms of their difference's columns, (d + 1,)."""
    return _draw([displacement_chart(columns, input, about)], signed=False)


def _draw(charts: list[Chart], signed: bool) -> Figure:
    """The charts, one under another."""
    sizes = [_size(chart) for chart in charts]
    width = max(size[0] for size in sizes)
    headings = [
        textwrap.wrap(": ".join(filter(None, [visible(c.title, 40), c.heading])), int(13 * width))
        for c in charts
    ]
    heights = [size[1] + 0.2 * len(lines) for size, lines in zip(sizes, headings, strict=True)]
    is_one_picture = len(charts) == 1 and charts[0].kind == "map" and not _is_wide(charts[0])
    figure = drawing.NotebookFigure(
        (width, sum(heights)), layout="compressed" if is_one_picture else "constrained", dpi=130
    )
    bands: Any = [figure]
    if len(charts) > 1:
        bands = figure.subfigures(len(charts), height_ratios=heights)
    for band, chart, lines in zip(bands, charts, headings, strict=True):
        _draw_chart(band, chart, signed)
        if lines:
            band.suptitle("\n".join(lines), fontsize=10, color="#444444", **PLAIN)
    return figure


def _draw_chart(band: FigureBase, chart: Chart, signed: bool) -> None:
    if chart.kind == "bars":
        _bars(band, chart, "contribution" if signed else "norm of the difference", signed)
        return
    limit = chart.limit
    axes = _maps(band, chart, limit) if chart.kind == "map" else _tokens(band, chart, limit)
    meaning = chart.meaning if signed else f"difference per {chart.unit}"
    largest = max(np.abs(panel.values).max() for panel in chart.panels)
    shrink = 0.9 if chart.kind == "map" and len(axes) == 1 and not _is_wide(chart) else 0.4
    drawing.colour_bar(axes, meaning, limit, largest, signed, shrink=shrink, aspect=28, pad=0.03)


def _is_wide(chart: Chart) -> bool:
    """Whether its panels lie one under another, as those of a text or a sound do."""
    return chart.kind == "tokens" or chart.strip is not None or bool(chart.rate)


def _layout(chart: Chart) -> tuple[int, int]:
    """The rows and columns of its axes. A picture has axes of its own."""
    if _is_wide(chart):
        return len(chart.panels), 1
    count = len(chart.panels) + (0 if chart.picture is None else 1)
    down = math.ceil(count / (4 if chart.kind == "map" else 3))
    return down, math.ceil(count / down)


def _size(chart: Chart) -> tuple[float, float]:
    """In inches."""
    down, across = _layout(chart)
    if chart.kind == "bars":
        return 3.2 * across + 1, down * (0.24 * len(bars(chart)[0]) + 1.3)
    if not _is_wide(chart):
        return 2.7 * across + 0.6, down * (2.6 * drawing.map_ratio(chart) + 0.8) + 0.6
    each = 1.7
    if chart.kind == "tokens":
        each = drawing.LINE_HEIGHT * drawing.TokenLines(chart.labels, _LINE).count + 0.35
    warnings = sum(bool(panel.warning) for panel in chart.panels)
    return _LINE * drawing.CHARACTER + 0.2, down * each + 0.75 + 0.2 * warnings


def _grid(band: FigureBase, chart: Chart, count: int) -> list[Axes]:
    return [band.add_subplot(*_layout(chart), place + 1) for place in range(count)]


def _title(axes: Axes, chart: Chart, panel: Panel, longest: int) -> None:
    """The name, then the caption, then a line for warnings if any panel has one."""
    raised = 11 if any(other.warning for other in chart.panels) else 0
    title = visible(panel.title, longest)
    axes.set_title(title, fontsize=11, weight="bold", pad=17 + raised, **PLAIN)
    above: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
    axes.annotate(panel.caption, (0.5, 1), (0, 5 + raised), ha="center", fontsize=8.5, **above)
    if panel.warning:
        axes.annotate(panel.warning, (0.5, 1), (0, 5), ha="center", **above, **WARNING)


def _maps(band: FigureBase, chart: Chart, limit: float) -> list[Axes]:
    """Returns the axes that hold maps."""
    picture = None if _is_wide(chart) else chart.picture
    grid = _grid(band, chart, len(chart.panels) + (0 if picture is None else 1))
    if picture is not None:
        first = grid.pop(0)
        first.imshow(picture)
        first.set_title("input", fontsize=11, pad=17)
        first.set(xticks=[], yticks=[])
    for axes, panel in zip(grid, chart.panels, strict=True):
        drawing.draw_map(axes, chart, panel.values, limit)
        _title(axes, chart, panel, 28)
    return grid


def _tokens(band: FigureBase, chart: Chart, limit: float) -> list[Axes]:
    lines, grid = drawing.TokenLines(chart.labels, _LINE), _grid(band, chart, len(chart.panels))
    for axes, panel in zip(grid, chart.panels, strict=True):
        lines.draw(axes, panel.values, limit)
        axes.set_title(visible(panel.title, 30), loc="left", fontsize=11, weight="bold", **PLAIN)
        axes.set_title(panel.caption + lines.hidden_note(panel.values), loc="right", fontsize=8.5)
        if panel.warning:
            axes.text(
                1, 0, panel.warning, transform=axes.transAxes, ha="right", va="top", **WARNING
            )
    return grid


def _bars(band: FigureBase, chart: Chart, meaning: str, signed: bool) -> None:
    names, table = bars(chart, signed=signed)
    grid = _grid(band, chart, len(chart.panels))
    for axes, panel, values in zip(grid, chart.panels, table, strict=True):
        drawing.draw_bars(axes, names, values, grey_last=True)
        axes.set_xlabel(meaning, fontsize=9)
        axes.tick_params("y", labelleft=axes.get_subplotspec().is_first_col())  # type: ignore[union-attr]
        _title(axes, chart, panel, 30)
        if axes is not grid[0]:
            axes.sharex(grid[0])
    grid[0].autoscale(axis="x")

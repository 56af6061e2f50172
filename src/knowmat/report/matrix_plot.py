"""Figures of a matrix or a displacement: maps, coloured tokens or bars."""

import math
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from torch import Tensor

from knowmat.core.records import Columns
from knowmat.core.text import visible
from knowmat.report import drawing
from knowmat.report.charts import displacement_chart
from knowmat.report.description import Chart
from knowmat.report.drawing import PLAIN, WARNING

_LINE = 88  # Characters.


def plot_displacement(columns: Tensor, input: Tensor, about: Columns) -> Figure:
    """Where two matrices differ, from the norms of their difference's columns, (d + 1,)."""
    return plot_charts([displacement_chart(columns, input, about)])


def plot_charts(charts: list[Chart]) -> drawing.NotebookFigure:
    """The charts one under another, with a panel for each output."""
    sizes = [_size(chart) for chart in charts]
    width = max(size[0] for size in sizes)
    headings = [textwrap.wrap(_heading(chart), int(13 * width)) for chart in charts]
    heights = [size[1] + 0.2 * len(lines) for size, lines in zip(sizes, headings, strict=True)]
    is_one_picture = len(charts) == 1 and charts[0].kind == "map" and not _is_wide(charts[0])
    figure = drawing.NotebookFigure((width, sum(heights)), layout="constrained", dpi=130)
    place: dict[str, Any] = {}
    if is_one_picture:  # This layout leaves room for only one line of a heading that it places.
        top = 1 - (0.2 * len(headings[0]) + 0.05) / heights[0]
        figure.set_layout_engine("compressed", rect=(0, 0, 1, top))
        place = {"y": 1 - 0.06 / heights[0]}
    bands: Any = [figure]
    if len(charts) > 1:
        bands = figure.subfigures(len(charts), height_ratios=heights)
    for band, chart, lines in zip(bands, charts, headings, strict=True):
        _draw_chart(band, chart)
        if lines:
            band.suptitle("\n".join(lines), fontsize=10, color="#444444", **place, **PLAIN)
    return figure


def _heading(chart: Chart) -> str:
    heading = ": ".join(filter(None, [visible(chart.input.title, 40), chart.title]))
    return f"{heading} · {chart.baseline.fact}" if chart.baseline else heading


def _draw_chart(band: FigureBase, chart: Chart) -> None:
    if chart.is_waterfall:
        _waterfalls(band, chart)
        return
    signed = chart.quantity != "difference"
    if chart.kind == "bars":
        _bars(band, chart, "contribution" if signed else "norm of the difference")
        return
    limit = chart.limit
    axes = _maps(band, chart, limit) if chart.kind == "map" else _tokens(band, chart, limit)
    shrink = 0.9 if chart.kind == "map" and len(axes) == 1 and not _is_wide(chart) else 0.4
    drawing.colour_bar(
        axes, chart.meaning, limit, chart.values, signed, shrink=shrink, aspect=28, pad=0.03
    )


def _is_wide(chart: Chart) -> bool:
    """Whether its panels lie one under another, as those of a text or a sound do."""
    is_sound = chart.kind == "map" and bool(chart.input.rate)
    return chart.kind == "tokens" or chart.strip is not None or is_sound


def _layout(chart: Chart) -> tuple[int, int]:
    """The rows and columns of its axes. A picture has axes of its own."""
    if _is_wide(chart):
        return len(chart.outputs), 1
    count = len(chart.outputs) + (0 if chart.picture is None else 1)
    down = math.ceil(count / (4 if chart.kind == "map" else 3))
    return down, math.ceil(count / down)


def _size(chart: Chart) -> tuple[float, float]:
    """In inches."""
    down, across = _layout(chart)
    if chart.is_waterfall:
        return 3.6 * across + 1.8, down * (0.24 * len(chart.waterfalls[0].steps) + 1.7)
    if chart.kind == "bars":
        return 3.2 * across + 1, down * (0.24 * len(chart.bars.drawn()[0]) + 1.3)
    if not _is_wide(chart):
        return 2.7 * across + 0.6, down * (2.6 * drawing.map_ratio(chart) + 0.8) + 0.6
    each = 1.7
    if chart.kind == "tokens":
        each = drawing.LINE_HEIGHT * drawing.lines_of(chart, _LINE).count + 0.35
    warnings = sum(map(bool, chart.warnings))
    return _LINE * drawing.CHARACTER + 0.2, down * each + 0.75 + 0.2 * warnings


def _grid(band: FigureBase, chart: Chart, count: int) -> list[Axes]:
    return [band.add_subplot(*_layout(chart), place + 1) for place in range(count)]


def _titles(grid: list[Axes], chart: Chart, longest: int) -> None:
    """Over each panel its name, then the caption, then a line for warnings if any panel has one."""
    warnings = chart.warnings
    raised = 11 if any(warnings) else 0
    above: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
    for axes, output, text, warning in zip(
        grid, chart.outputs, chart.captions, warnings, strict=True
    ):
        title = visible(output.name, longest)
        axes.set_title(title, fontsize=11, weight="bold", pad=17 + raised, **PLAIN)
        axes.annotate(text, (0.5, 1), (0, 5 + raised), ha="center", fontsize=8.5, **above)
        if warning:
            axes.annotate(warning, (0.5, 1), (0, 5), ha="center", **above, **WARNING)


def _maps(band: FigureBase, chart: Chart, limit: float) -> list[Axes]:
    """Returns the axes that hold maps."""
    picture = None if _is_wide(chart) else chart.picture
    grid = _grid(band, chart, len(chart.outputs) + (0 if picture is None else 1))
    if picture is not None:
        first = grid.pop(0)
        first.imshow(picture)
        first.set_title("input", fontsize=11, pad=28 if any(chart.warnings) else 17)
        first.set(xticks=[], yticks=[], anchor="S")  # As the colour bar anchors the others.
    for axes, values in zip(grid, chart.values, strict=True):
        drawing.draw_map(axes, chart, values, limit)
    _titles(grid, chart, 28)
    return grid


def _tokens(band: FigureBase, chart: Chart, limit: float) -> list[Axes]:
    lines, grid = drawing.lines_of(chart, _LINE), _grid(band, chart, len(chart.outputs))
    panels = zip(grid, chart.outputs, chart.values, chart.captions, chart.warnings, strict=True)
    for axes, output, values, caption, warning in panels:
        lines.draw(axes, values, limit)
        axes.set_title(visible(output.name, 30), loc="left", fontsize=11, weight="bold", **PLAIN)
        axes.set_title(caption + lines.hidden_note(values), loc="right", fontsize=8.5)
        if warning:
            axes.text(1, 0, warning, transform=axes.transAxes, ha="right", va="top", **WARNING)
    return grid


def _waterfalls(band: FigureBase, chart: Chart) -> None:
    """Each lies around its own output, and equal steps are equally long."""
    grid, falls = _grid(band, chart, len(chart.outputs)), chart.waterfalls
    width = max(high - low for low, high in (fall.span for fall in falls))
    for axes, fall in zip(grid, falls, strict=True):
        drawing.draw_waterfall(axes, fall)
        axes.set_xlim(fall.span[1] - width, fall.span[1])
        axes.tick_params("y", labelleft=axes.get_subplotspec().is_first_col())  # type: ignore[union-attr]
    _titles(grid, chart, 30)


def _bars(band: FigureBase, chart: Chart, meaning: str) -> None:
    names, table = chart.bars.drawn()
    grid = _grid(band, chart, len(chart.outputs))
    for axes, values in zip(grid, table, strict=True):
        drawing.draw_bars(axes, names, values, grey_last=True)
        axes.set_xlabel(meaning, fontsize=9)
        axes.tick_params("y", labelleft=axes.get_subplotspec().is_first_col())  # type: ignore[union-attr]
        if axes is not grid[0]:
            axes.sharex(grid[0])
    _titles(grid, chart, 30)
    grid[0].autoscale(axis="x")

"""Figures of a matrix or a displacement: heat maps, coloured tokens or bars."""

import io
import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.classes import Classes
from knowmat.core.text import visible
from knowmat.report.chart import Chart, Names, Panel, bars, displacement_chart, matrix_chart
from knowmat.report.colours import SCALE, coloured, ink, overlay

_MAX_TOKENS = 400
_LINE = 88  # Characters.
_CHARACTER = 0.602 * 10 / 72  # Inches, in DejaVu Sans Mono at 10 points.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_TOKEN: dict[str, Any] = _PLAIN | {
    "family": "DejaVu Sans Mono",
    "size": 10,
    "va": "center",
    "in_layout": False,
}
_COLOUR_BARS: dict[str, dict[str, Any]] = {
    "map": {"shrink": 0.8, "pad": 0.015, "aspect": 22},
    "tokens": {"location": "bottom", "shrink": 0.45, "aspect": 35},
}


class _Figure(Figure):
    """Shows itself in a notebook. pyplot does not know of it, so a loop leaks no figures."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


def plot_matrix(
    matrix: KnowledgeMatrix,
    classes: Classes | str | None = None,
    *,
    against: int | None = None,
    names: Names | None = None,
    labels: Sequence[str] | None = None,
    patch: int | None = None,
    columns: bool = False,
) -> Figure:
    """One panel for each class. Only those rows are computed.

    Args:
        classes: output indices, or "top5" and the like. By default, the top three.
        against: an output whose row is subtracted from each of the others.
        names: the names of the model's outputs, by index.
        labels: the tokens of a text, or the names of a table's columns.
        patch: the side of the squares that an image's entries are summed over.
    """
    return _draw(matrix_chart(matrix, classes, against, names, labels, patch), signed=True)


def plot_displacement(
    columns: Tensor, input: Tensor, *, provenance: Mapping[str, Any] | None = None
) -> Figure:
    """Where two matrices differ, from the norms of their difference's columns, (d + 1,)."""
    return _draw(displacement_chart(columns, input, provenance or {}), signed=False)


def _draw(chart: Chart, signed: bool) -> Figure:
    figure = _Figure(layout="compressed" if chart.kind == "map" else "constrained", dpi=130)
    meaning = f"contribution per {chart.unit}" if signed else f"difference per {chart.unit}"
    if chart.kind == "bars":
        _bars(figure, chart, "contribution" if signed else "norm of the difference", signed)
        return figure
    limit = chart.limit
    axes = _maps(figure, chart, limit) if chart.kind == "map" else _tokens(figure, chart, limit)
    extend = "neither"
    if any(np.abs(panel.values).max() > limit for panel in chart.panels):
        extend = "both" if signed else "max"
    scale = SCALE if signed else ListedColormap(SCALE(np.linspace(0.5, 1, 128)))
    colours = ScalarMappable(Normalize(-limit if signed else 0, limit), scale)
    bar = figure.colorbar(colours, ax=axes, extend=extend, **_COLOUR_BARS[chart.kind])
    bar.set_label(meaning, fontsize=9)
    bar.ax.tick_params(labelsize=8)
    bar.ax.locator_params(nbins=5)
    return figure


def _grid(figure: Figure, count: int, most: int, size: tuple[float, float]) -> list[Axes]:
    """`count` axes of about `size` inches, in even rows of at most `most`."""
    down = math.ceil(count / most)
    across = math.ceil(count / down)
    figure.set_size_inches(across * size[0] + 1, down * size[1])
    return [figure.add_subplot(down, across, place + 1) for place in range(count)]


def _title(axes: Axes, panel: Panel, longest: int) -> None:
    axes.set_title(visible(panel.title, longest), fontsize=11, weight="bold", pad=17, **_PLAIN)
    axes.annotate(
        panel.caption, (0.5, 1), (0, 5), "axes fraction", "offset points", ha="center", fontsize=8.5
    )


def _maps(figure: Figure, chart: Chart, limit: float) -> list[Axes]:
    height, width = (chart.panels[0].values if chart.picture is None else chart.picture).shape[:2]
    ratio = min(max(height / width, 0.6), 1.6)
    stretch = ratio * width / height if chart.picture is None else 1
    count = len(chart.panels) + (0 if chart.picture is None else 1)
    grid = _grid(figure, count, 4, (2.7, 2.6 * ratio + 0.8))
    for axes, panel in zip(grid[-len(chart.panels) :], chart.panels, strict=True):
        axes.imshow(overlay(chart, panel.values, limit), interpolation="nearest", aspect=stretch)
        _title(axes, panel, 28)
    if chart.picture is not None:
        grid[0].imshow(chart.picture)
        grid[0].set_title("input", fontsize=11, pad=17)
    for axes in grid:
        axes.tick_params(labelsize=8)
        axes.locator_params(integer=True, min_n_ticks=1)
        if chart.unit != "position":
            axes.set(xticks=[], yticks=[])
    return grid


def _tokens(figure: Figure, chart: Chart, limit: float) -> list[Axes]:
    # The last tokens are the ones nearest to what a language model predicts.
    hidden = max(0, len(chart.labels) - _MAX_TOKENS)
    texts = [visible(token, 40) or "·" for token in chart.labels[hidden:]]
    places, line, column = [], 0, 0.0
    for text in texts:
        width = sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text) + 0.4
        if column + width > _LINE:
            line, column = line + 1, 0
        places.append((column, line, width))
        column += width
    count, lines = len(chart.panels), line + 1
    figure.set_size_inches(_LINE * _CHARACTER + 0.2, count * (0.27 * lines + 0.35) + 0.65)
    grid = [figure.add_subplot(count, 1, place + 1) for place in range(count)]
    for axes, panel in zip(grid, chart.panels, strict=True):
        for text, value, (x, y, width) in zip(texts, panel.values[hidden:], places, strict=True):
            colour = tuple(coloured(value, limit))
            axes.add_artist(Rectangle((x, y + 0.06), width - 0.1, 0.88, color=colour, linewidth=0))
            axes.text(x + 0.15, y + 0.52, text, color=ink(value, limit), **_TOKEN)
        caption = panel.caption
        if hidden:
            caption += f"; {hidden:,} earlier tokens give {panel.values[:hidden].sum():.3g}"
        axes.set_title(visible(panel.title, 30), loc="left", fontsize=11, weight="bold", **_PLAIN)
        axes.set_title(caption, loc="right", fontsize=8.5)
        axes.set(xlim=(0, _LINE), ylim=(lines, 0))
        axes.set_axis_off()
    return grid


def _bars(figure: Figure, chart: Chart, meaning: str, signed: bool) -> None:
    names, table = bars(chart, signed=signed)
    labels = [visible(name, 28) for name in names]
    grid = _grid(figure, len(chart.panels), 3, (3.2, 0.24 * len(labels) + 1.2))
    for axes, panel, values in zip(grid, chart.panels, table, strict=True):
        colours = [*map(tuple, coloured(np.sign(values[:-1]), 1.4)), (0.55, 0.55, 0.55)]
        axes.barh(range(len(values)), values, color=colours)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(labels)), labels, fontsize=9, **_PLAIN)
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.set_xlabel(meaning, fontsize=9)
        axes.tick_params("x", labelsize=8)
        axes.tick_params("y", length=0, labelleft=axes.get_subplotspec().is_first_col())  # type: ignore[union-attr]
        axes.spines[["top", "right", "left"]].set_visible(False)
        _title(axes, panel, 30)
        if axes is not grid[0]:
            axes.sharex(grid[0])
    grid[0].autoscale(axis="x")

"""The pieces that figures are made of, each drawn on the axes that it is given."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure, SubFigure

from knowmat.core.errors import warn
from knowmat.core.text import visible
from knowmat.core.tokens import named_apart
from knowmat.report.colours import GREY, SCALE, bar_colours, coloured, overlay
from knowmat.report.description import Chart, Waterfall
from knowmat.report.names import shortened
from knowmat.report.record import aligned
from knowmat.report.token_lines import TokenLines, without_placeholders

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # Users' text stays text.
WARNING: dict[str, Any] = {"color": "#9a4a00", "fontsize": 8.5}
TITLE: dict[str, Any] = PLAIN | {"fontsize": 10, "weight": "bold"}
BAR_AT_LEFT: dict[str, Any] = {"shrink": 0.25, "aspect": 28, "anchor": (0, 1), "pad": 0.03}
CHARACTER = 0.602 * 10 / 72  # Inches, in DejaVu Sans Mono at 10 points.
LINE_HEIGHT = 0.27
GRID_TOKENS = 70
_NO_GLYPH = re.compile(r"Glyph (\d+) .*missing from")


class NotebookFigure(Figure):
    """Shows itself in a notebook. pyplot does not know of it, so a loop leaks no figures."""

    def savefig(self, *args: Any, **options: Any) -> None:
        """Matplotlib warns of each letter that it lacks, and gives no advice."""
        with warnings.catch_warnings(record=True) as seen:
            warnings.filterwarnings("always", _NO_GLYPH.pattern)
            super().savefig(*args, **options)
        found = [(own, _NO_GLYPH.match(str(own.message))) for own in seen]
        for own in (own for own, glyph in found if not glyph):
            warnings.warn_explicit(own.message, own.category, own.filename, own.lineno)
        if letters := "".join(dict.fromkeys(chr(int(glyph[1])) for _, glyph in found if glyph)):
            warn(
                f"The figure's fonts lack {letters[:12]!r}, which show as boxes. Save a page "
                "(.html) instead. Or install a font that has them, such as Noto Sans CJK, and add "
                'its name to matplotlib.rcParams["font.family"].'
            )

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


def lines_of(chart: Chart, length: int) -> TokenLines:
    return TokenLines(chart.labels, length, np.abs(chart.values).max(0))


def map_ratio(chart: Chart) -> float:
    """Height over width, of the room that a map is given."""
    if chart.strip is not None:
        return 0.16
    height, width = (chart.values[0] if chart.picture is None else chart.picture).shape[:2]
    return 0.25 if height == 1 < width else min(max(height / width, 0.6), 1.6)


def draw_map(axes: Axes, chart: Chart, values: np.ndarray, limit: float) -> None:
    """Over its picture. A map with none has axes that count the input's positions."""
    if chart.strip is not None:
        draw_strip(axes, chart, overlay(chart, values, limit))
        return
    if chart.picture is not None and chart.input.rate:
        height, width = chart.picture.shape[:2]
        extent = 0, width / chart.input.rate, 0, height
        axes.imshow(overlay(chart, values, limit), origin="lower", aspect="auto", extent=extent)
        axes.set_xlabel("seconds", fontsize=9)
        axes.tick_params(labelsize=8)
        return
    if chart.picture is not None:
        axes.imshow(overlay(chart, values, limit), interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        _name_frames(axes, chart)
        return
    height, width = (side * chart.cell for side in values.shape)
    axes.imshow(
        coloured(values, limit),
        interpolation="nearest",
        aspect=map_ratio(chart) * width / height,
        extent=(-0.5, width - 0.5, height - 0.5, -0.5),
    )
    axes.tick_params(labelsize=8)
    axes.locator_params(integer=True, min_n_ticks=1, nbins=5)
    if len(values) == 1:
        axes.set_yticks([])
    _name_frames(axes, chart)


def _name_frames(axes: Axes, chart: Chart) -> None:
    if chart.frames is not None:
        axes.set(xticks=[], yticks=[])
        box = {"facecolor": "white", "alpha": 0.7, "pad": 1, "linewidth": 0}
        for tile, name in enumerate(chart.frames.names):
            top, left = chart.frames.corner(tile)
            axes.text(left, top, name.partition(" ")[2], fontsize=7, va="top", bbox=box)


def draw_table(band: SubFigure, header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    """Its first column is text, and stands last. It needs `table_height`."""
    for row, cells in enumerate([header, *lines]):
        y, x = 1 - (row + 1) / (len(lines) + 1.5), 0.008
        for cell, title in zip(cells[1:], header[1:], strict=True):
            x += 0.0075 * max(len(title), 5 if len(header) == 2 else 12) + 0.01
            band.text(x, y, cell, ha="right", **(TITLE if row == 0 else PLAIN | {"fontsize": 9.5}))
        band.text(x + 0.02, y, cells[0], **(TITLE if row == 0 else PLAIN | {"fontsize": 9.5}))


def table_height(lines: Sequence[object]) -> float:
    return 0.22 * (len(lines) + 1.5)


def draw_strip(
    axes: Axes, chart: Chart, colours: np.ndarray, down: Sequence[float] = (0, 1)
) -> None:
    """Grey or RGB values along time. `down` is where their bottom and their top lie."""
    assert chart.strip is not None
    extent = 0, chart.strip.end, down[0], down[1]
    axes.imshow(colours, "gray", aspect="auto", interpolation="nearest", extent=extent)
    axes.set_xlabel("seconds" if chart.input.rate else "position", fontsize=9, labelpad=1)
    axes.set_yticks([])
    axes.tick_params(labelsize=8)


def draw_grid(axes: Axes, chart: Chart, values: np.ndarray, limit: float, heat: np.ndarray) -> str:
    """Rows over a sound, or over the tokens with the most `heat`. Says if that is not all."""
    if chart.strip is not None:
        draw_strip(axes, chart, coloured(values, limit), (len(values) - 0.5, -0.5))
        return ""
    labels = named_apart(chart.labels) if chart.kind == "tokens" else chart.labels
    own = without_placeholders(labels, heat)
    shown = sorted(sorted(own, key=lambda number: -heat[number])[:GRID_TOKENS])
    axes.imshow(coloured(values[:, shown], limit), aspect="auto", interpolation="nearest")
    tokens = [visible(own[i].strip(" "), 12) or "·" for i in shown]
    is_crowded = chart.input.title or len(tokens) * max(map(len, tokens)) > 130
    axes.set_xticks(
        range(len(tokens)), tokens, fontsize=9, rotation=90 if is_crowded else 0, **PLAIN
    )
    return "" if len(shown) == len(own) else f" (the {len(shown)} hottest of {len(heat):,} tokens)"


def heading(band: SubFigure, title: str, facts: str) -> None:
    band.text(0.008, 0.52, title, fontsize=14, weight="bold", **PLAIN)
    band.text(0.008, 0.17, visible(facts, 170), fontsize=9.5, color="#444444", **PLAIN)


def draw_bars(
    axes: Axes, names: Sequence[str], values: np.ndarray, grey_last: bool = False
) -> None:
    colours = list(map(tuple, bar_colours(values)))
    if grey_last:
        colours[-1] = GREY
    axes.barh(range(len(values)), values, color=colours)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), shortened(names, 28), fontsize=9, **PLAIN)
    axes.set_ylim(len(names) - 0.4, -0.6)
    _bare(axes)


def draw_waterfall(axes: Axes, fall: Waterfall) -> None:
    """From the top down: the start, a bar for each step, and the end. Each has its number."""
    levels, count = fall.levels, len(fall.steps)
    rows, ends = np.arange(1, count + 1), levels[[0, -1]]
    axes.barh(rows, fall.steps, 0.7, levels[:-1], color=list(map(tuple, bar_colours(fall.steps))))
    axes.vlines(
        levels, np.arange(count + 1), np.arange(1, count + 2), GREY, linewidth=0.7, zorder=0
    )
    axes.plot(ends, [0, count + 1], "o", color="black", markersize=5)
    for level in ends:
        axes.axvline(level, color=GREY, linestyle=":", linewidth=0.7, zorder=0)
    names = [fall.start_name, *shortened(fall.names, 28), fall.end_name]
    axes.set_yticks(range(count + 2), names, fontsize=9, **PLAIN)
    axes.set(xlim=fall.span, ylim=(count + 1.6, -0.6))
    _bare(axes)
    (start, end), steps = aligned(*ends), aligned(*fall.steps)
    signed = (
        f"+{text}" if step > 0 else text for text, step in zip(steps, fall.steps, strict=True)
    )
    value_column(axes, [start, *signed, end], 9)
    for side in (axes, axes.child_axes[0]):
        for row in (0, -1):
            side.get_yticklabels()[row].set_fontweight("bold")


def _bare(axes: Axes) -> None:
    axes.tick_params("x", labelsize=8)
    axes.locator_params("x", nbins=5)
    axes.tick_params("y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def value_column(axes: Axes, numbers: Sequence[str], size: float = 8) -> None:
    """At the right of the bars."""
    column = axes.secondary_yaxis("right")
    column.set_ticks(range(len(numbers)), numbers, fontsize=size, ha="right")
    column.tick_params(length=0, pad=0.625 * size * max(map(len, numbers)) + 3)
    column.spines["right"].set_visible(False)


def colour_bar(
    axes: Sequence[Axes],
    meaning: str,
    limit: float,
    values: np.ndarray,
    signed: bool = True,
    **place: Any,
) -> None:
    """Under `axes`. Its ends are pointed if any of `values` lies beyond them."""
    extend = "neither" if np.abs(values).max() <= limit else "both" if signed else "max"
    scale = SCALE if signed else ListedColormap(SCALE(np.linspace(0.5, 1, 128)))
    colours = ScalarMappable(Normalize(-limit if signed else 0, limit), scale)
    bar = axes[0].figure.colorbar(
        colours, ax=axes, extend=extend, orientation="horizontal", format="{x:.2g}", **place
    )
    bar.set_label(meaning, fontsize=9)
    bar.ax.tick_params(labelsize=8)
    bar.ax.locator_params(nbins=4)

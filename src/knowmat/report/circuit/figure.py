"""A circuit's graph, beside its curve."""

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from matplotlib.ticker import PercentFormatter

from knowmat.causal.circuits.curve import Curve
from knowmat.core.errors import TooLarge
from knowmat.core.text import visible
from knowmat.report.circuit.graph import (
    MOST_DRAWN,
    Drawable,
    first_size,
    heading,
    nodes_of,
    tested_on,
    verdict,
)
from knowmat.report.circuit.layout import BOX_HEIGHT, CHARACTER, Layout, Point, layout_of
from knowmat.report.colours import bar_colours, coloured, ink
from knowmat.report.drawing import PLAIN, TITLE, NotebookFigure

LEGEND = (
    "Red raises the output and blue lowers it. Wider edges have larger effects. A head's query "
    "enters at its left, its key in the middle, and its value at the right."
)
_DPI, _TOP, _BOTTOM, _CURVE = 100, 72, 44, 360  # In pixels.
_LEAST_WIDTH, _LEAST_HEIGHT = 900, 300


def circuit_figure(circuit: Drawable, size: int | None) -> Figure:
    size = first_size(circuit) if size is None else size
    check_figure_size(size)
    nodes, edges = nodes_of(circuit), circuit.largest(size)
    layout = layout_of(nodes, edges)
    left = CHARACTER * max(len(label) for _, label in layout.rows) + 24
    beside = 0 if circuit.curve is None else _CURVE
    width = max(left + layout.width + beside + 12, _LEAST_WIDTH)
    height = max(layout.height, _LEAST_HEIGHT) + _TOP + _BOTTOM
    figure = NotebookFigure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-left, width - left), ylim=(height - _TOP, -_TOP))
    axes.set_axis_off()
    axes.text(12 - left, 20 - _TOP, f"A circuit in {visible(circuit.model, 80)}", **TITLE)
    for line, text in enumerate((heading(circuit), verdict(circuit, size))):
        axes.text(12 - left, 40 + 18 * line - _TOP, text, fontsize=9, **PLAIN)
    note = (
        LEGEND.replace(". A head", ".\nA head")
        if edges["port"].any()
        else LEGEND.partition(" A head")[0]
    )
    axes.text(12 - left, height - _TOP - 8, note, fontsize=8, color="#555", **PLAIN)
    _draw_edges(axes, layout, edges["effect"].to_numpy(), left)
    limit = node_limit([nodes[name].effect for name in layout.boxes], circuit.effect)
    for name, (x, y, own) in layout.boxes.items():
        node, corner = nodes[name], (x - own / 2, y - BOX_HEIGHT / 2)
        style: dict[str, Any] = {
            "facecolor": tuple(coloured(np.array(node.effect), limit)),
            "edgecolor": "#555",
        }
        axes.add_patch(
            FancyBboxPatch(
                corner, own, BOX_HEIGHT, "round,pad=0,rounding_size=4", lw=0.6, zorder=3, **style
            )
        )
        label: dict[str, Any] = {
            "ha": "center",
            "va": "center",
            "family": "DejaVu Sans Mono",
            "fontsize": 8,
        }
        axes.text(x, y, node.label, color=ink(node.effect, limit), zorder=4, **label, **PLAIN)
    if circuit.curve is not None:
        place = (1 - (_CURVE - 70) / width, 1 - (_TOP + 250) / height, 270 / width, 220 / height)
        _draw_curve(figure.add_axes(place), circuit.curve, size)
    return figure


def check_figure_size(size: int) -> None:
    if size > MOST_DRAWN:
        raise TooLarge(
            f"A figure holds at most {MOST_DRAWN} edges, not {size:,}. Save more as .dot."
        )


def node_limit(effects: list[float], whole: float) -> float:
    """The end of the nodes' scale. The input and the output hold all of the effect, and pass it."""
    return max((abs(effect) for effect in effects if effect != whole), default=abs(whole)) or 1


def line_widths(effects: np.ndarray) -> np.ndarray:
    """In pixels."""
    return 0.5 + 5 * np.abs(effects) / (np.abs(effects).max(initial=0) or 1)


def _draw_edges(axes: Axes, layout: Layout, effects: np.ndarray, left: float) -> None:
    for y, label in layout.rows:
        axes.text(12 - left, y, label, va="center", color="#555", fontsize=8, **PLAIN)
    lines = zip(layout.paths, line_widths(effects), bar_colours(effects), strict=True)
    for points, width, colour in reversed(list(lines)):
        style = {"lw": width * 72 / _DPI, "edgecolor": tuple(colour), "alpha": 0.7}
        axes.add_patch(PathPatch(_curved(points), fill=False, **style))


def _curved(points: list[Point]) -> Path:
    corners, codes = [points[0]], [Path.MOVETO]
    for (x, y), end in pairwise(points):
        corners += [(x, (y + end[1]) / 2), (end[0], (y + end[1]) / 2), end]
        codes += [Path.CURVE4] * 3
    return Path(corners, codes)


def _draw_curve(axes: Axes, curve: Curve, size: int) -> None:
    axes.axhline(1, color="#999", lw=0.8, ls="--")
    axes.plot(curve.kept.index, curve.kept, "o-", color="black", ms=3, lw=1)
    if size in curve.kept.index:
        axes.plot(size, curve.kept[size], "o", color="#1b7837", ms=8)
    axes.set(xscale="log")
    axes.set_xlabel("largest edges that are kept", fontsize=8)
    axes.set_title(f"Effect kept, on {tested_on(curve)}", fontsize=9, loc="left")
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)

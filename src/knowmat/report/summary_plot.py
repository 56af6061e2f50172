"""A `Summary` as a figure: a dot for each row and feature, coloured by the feature's value."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from knowmat.report import drawing
from knowmat.report.colours import GREY
from knowmat.report.drawing import PLAIN, WARNING
from knowmat.report.names import shortened
from knowmat.report.record import aligned
from knowmat.report.summary import Summary, Swarm

_MOST_FEATURES = 15
_MOST_ACROSS = 3
_CATEGORY: dict[str, Any] = PLAIN | {
    "ha": "center",
    "va": "center",
    "fontsize": 7.5,
    "in_layout": False,
}
_BINS = 120
_LETTERS = 72  # Of a category's name, across a panel.
_HEIGHT = 0.36  # Half a swarm's, in lines.
# Not red and blue, which in every other picture say whether an output is raised.
_VALUES = colormaps["viridis"]
# Okabe and Ito's colours, for the commonest categories. Rarer ones are grey.
_CATEGORIES = np.array(
    [(213, 94, 0), (0, 114, 178), (190, 90, 150), (0, 140, 100), (190, 130, 0), (0, 0, 0)]
) / 255  # fmt: skip


def plot_summary(summary: Summary) -> Figure:
    shown, count = summary.order[:_MOST_FEATURES], len(summary.swarms)
    down = math.ceil(count / _MOST_ACROSS)
    across = math.ceil(count / down)
    width = 4.2 * across + 3.8
    rest = len(summary.features.names) - len(shown)
    facts = f"A dot for each of {summary.facts}"
    if rest:
        facts += f". {rest:,} smaller feature{'s are' if rest > 1 else ' is'} left out"
    heading = textwrap.wrap(facts, int(12 * width))
    notes = [line for text in summary.warnings for line in textwrap.wrap(text, int(14 * width))]
    height = down * (0.42 * len(shown) + 1.1) + 0.2 * (len(heading) + len(notes))
    figure = drawing.NotebookFigure((width, height), layout="constrained", dpi=130)
    figure.suptitle("\n".join(heading), fontsize=10, color="#444444", **PLAIN)
    if notes:
        figure.supxlabel("\n".join(notes), **PLAIN, **WARNING)
    drawn = np.concatenate([swarm.contributions[:, shown] for swarm in summary.swarms])
    low, high = min(drawn.min(), 0), max(drawn.max(), 0)
    margin = 0.04 * ((high - low) or 1)
    grid = [figure.add_subplot(down, across, place + 1) for place in range(count)]
    for place, (axes, swarm) in enumerate(zip(grid, summary.swarms, strict=True)):
        axes.set(xlim=(low - margin, high + margin), ylim=(len(shown) - 0.4, -0.7))
        _panel(axes, summary, swarm, shown)
        axes.tick_params("y", labelleft=place % across == 0)
    if not all(summary.features.categories[feature] for feature in shown):
        colours = ScalarMappable(cmap=_VALUES)
        shrink = 0.6 if len(shown) > 5 else 0.9
        bar = figure.colorbar(colours, ax=grid, shrink=shrink, aspect=35, fraction=0.04, pad=0.02)
        bar.set_ticks([0, 1], labels=["low", "high"], fontsize=8)
        bar.set_label("feature's value", fontsize=9, labelpad=-12 if len(shown) > 5 else 0)
    return figure


def _panel(axes: Axes, summary: Summary, swarm: Swarm, shown: np.ndarray) -> None:
    low, high = axes.get_xlim()
    size = float(np.clip(250 / math.sqrt(len(swarm.rows)), 4, 22))
    # Neither the first rows nor the last may cover the others.
    shuffled = np.random.default_rng(0).permutation(len(swarm.rows))
    for line, feature in enumerate(shown.tolist()):
        along = swarm.contributions[shuffled, feature]
        every, rows = summary.values[:, feature], swarm.rows[shuffled]
        height = _HEIGHT
        if categories := summary.features.categories[feature]:
            colours = _by_category(axes, line, along, every.astype(int), rows, categories)
            height *= 0.55  # Leaves room for their names.
        else:
            colours = _VALUES(_scaled(every)[rows])
        down = line + height * _offsets((along - low) / (high - low))
        axes.scatter(along, down, size, colours, linewidths=0, rasterized=len(along) > 500)
        axes.axhline(line, color="#e4e4e4", linewidth=0.6, zorder=0)
    axes.axvline(0, color="black", linewidth=0.8, zorder=0)
    names = shortened((summary.features.names[feature] for feature in shown), 28)
    axes.set_yticks(range(len(shown)), names, fontsize=9, **PLAIN)
    axes.tick_params("x", labelsize=8)
    axes.tick_params("y", length=0)
    axes.locator_params("x", nbins=6)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("contribution: to the right, it raises the output", fontsize=9)
    axes.set_title(summary.title_of(swarm, 30), fontsize=11, weight="bold", **PLAIN)
    drawing.value_column(axes, aligned(*swarm.sizes[shown]))
    axes.text(1.005, 1, "mean\nsize", transform=axes.transAxes, fontsize=8, color="#444444")


def _scaled(values: np.ndarray) -> np.ndarray:
    """In [0, 1]. A few outliers do not set the scale."""
    low, high = np.quantile(values, [0.05, 0.95])
    if low == high:
        low, high = values.min(), values.max()
    return np.clip((values - low) / (high - low), 0, 1) if low < high else np.full(len(values), 0.5)


def _offsets(places: np.ndarray) -> np.ndarray:
    """In [−1, 1]: dots at about the same place, in [0, 1], are piled to either side."""
    bins = (places * _BINS).astype(int)
    order = np.argsort(bins, kind="stable")
    ranks = np.empty(len(bins), int)
    ranks[order] = np.arange(len(bins)) - np.searchsorted(bins[order], bins[order])
    layers = (ranks + 1) // 2
    return layers * (-1.0) ** ranks / max(layers.max(), 4)


def _by_category(
    axes: Axes,
    line: int,
    along: np.ndarray,
    every: np.ndarray,
    rows: np.ndarray,
    categories: tuple[str, ...],
) -> np.ndarray:
    """The dots' colours. Names the commonest categories at their dots, above and below in turn."""
    common = np.argsort(-np.bincount(every, minlength=len(categories)), kind="stable")
    palette = np.tile(GREY, (len(categories), 1))
    palette[common[: len(_CATEGORIES)]] = _CATEGORIES[: len(categories)]
    codes, (low, high) = every[rows], axes.get_xlim()
    middles = {
        code: float(np.median(along[codes == code]))
        for code in common[: len(_CATEGORIES)].tolist()
        if (codes == code).any()
    }
    in_order = sorted(middles, key=middles.__getitem__)
    for own, down in ((in_order[::2], -0.34), (in_order[1::2], 0.36)):
        names = shortened((categories[code] for code in own), 14)
        widths = np.array([len(name) + 1 for name in names]) * (high - low) / _LETTERS
        places = _side_by_side(np.array([middles[code] for code in own]), widths, low, high)
        for code, name, place in zip(own, names, places, strict=True):
            axes.text(place, line + down, name, color=tuple(palette[code]), **_CATEGORY)
    return palette[codes]


def _side_by_side(wanted: np.ndarray, widths: np.ndarray, low: float, high: float) -> np.ndarray:
    """The middles of some texts: near the rising places that are wanted, with no overlap."""
    before = np.cumsum(widths) - widths / 2
    starts = wanted - before  # Where the first would start, if all were packed around this one.
    starts = (np.maximum.accumulate(starts) + np.minimum.accumulate(starts[::-1])[::-1]) / 2
    return starts.clip(low, high - widths.sum()) + before

"""An input before and after a change, as a figure or as text."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from knowmat.report.colours import SCALE
from knowmat.report.terminal import table
from knowmat.report.view import visible

_MAX_LINES = 20


def plot_change(before: Tensor, after: Tensor, captions: Sequence[str]) -> Figure:
    """Two pictures, (1, channels, height, width) in [0, 1], and each pixel's largest change."""
    first, second = (p[0].permute(1, 2, 0).float().cpu().numpy() for p in (before, after))
    change = second - first
    change = np.take_along_axis(change, np.abs(change).argmax(2)[..., None], 2)[..., 0]
    limit = float(np.abs(change).max()) or 1
    figure = Figure(figsize=(10, 3.6), layout="compressed", dpi=130)
    grid = figure.subplots(1, 3, subplot_kw={"xticks": [], "yticks": []})
    for axes, picture, caption in zip(grid, (first, second), captions, strict=False):
        shown = picture if picture.shape[2] == 3 else picture.mean(2)
        axes.imshow(shown.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(visible(caption, 40), fontsize=11, parse_math=False, usetex=False)
    image = grid[2].imshow(change, cmap=SCALE, vmin=-limit, vmax=limit, interpolation="nearest")
    grid[2].set_title("change", fontsize=11)
    figure.colorbar(image, ax=grid[2], label="largest among a pixel's channels")
    return figure


def plot_entries(before: Tensor, after: Tensor, names: Sequence[str]) -> Figure:
    """Bars for the entries that changed most. Each has its own units, and so its own scale."""
    labels, old, new = _changed(before, after, names)
    figure = Figure(figsize=(10, 0.26 * len(labels) + 1.2), layout="constrained", dpi=130)
    grid = figure.subplots(1, 3, sharex=True, sharey=True, subplot_kw={"xticks": []})
    scale = np.abs([old, new, new - old]).max(0)
    grid[0].set_xlim(-1.6, 1.6)
    panels = {"before": old, "after": new, "change": new - old}
    for axes, (title, values) in zip(grid, panels.items(), strict=True):
        colours = SCALE(0.5 + 0.35 * np.sign(values))
        bars = axes.barh(range(len(labels)), values / scale, color=colours)
        axes.bar_label(bars, [f"{value:.5g}" for value in values], padding=3, fontsize=9)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=11)
    grid[0].set_yticks(range(len(labels)), labels, parse_math=False, usetex=False)
    grid[0].invert_yaxis()
    return figure


def entries_text(before: Tensor, after: Tensor, names: Sequence[str]) -> str:
    """A line for each of the entries that changed most."""
    lines = [
        [label, f"{old:.5g}", f"{new:.5g}", f"{new - old:+.5g}"]
        for label, old, new in zip(*_changed(before, after, names), strict=True)
    ]
    return table(["entry", "before", "after", "change"], lines, left={0}) if lines else ""


def _changed(
    before: Tensor, after: Tensor, names: Sequence[str]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    old, new = (values.cpu().double().flatten().numpy() for values in (before, after))
    order = np.argsort(-np.abs(new - old), kind="stable")[:_MAX_LINES]
    order = order[new[order] != old[order]]
    return [visible(names[i], 30) if names else str(i) for i in order], old[order], new[order]

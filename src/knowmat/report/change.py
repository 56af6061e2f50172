"""An input beside its counterfactual, as JSON values, text or a figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from knowmat.analysis.counterfactual import Counterfactual
from knowmat.core.text import printable, visible
from knowmat.report.colours import SCALE
from knowmat.report.names import shortened
from knowmat.report.record import aligned
from knowmat.report.terminal import table

_MAX_LINES = 20


def change_record(
    found: Counterfactual, x: Tensor, before: Tensor, names: Sequence[str]
) -> dict[str, Any]:
    """A counterfactual as JSON values. `before` are the logits at x, and `names` their classes'."""
    top = int(found.logits.argmax())
    fields = ("source", "target", "flipped", "region_ok", "l1", "linf")
    return {field: getattr(found, field) for field in fields} | {
        "predicted": top,
        "changed": int((found.input != x).count_nonzero()),
        "values": x.numel(),
        "classes": [
            {"class": c, "name": _name(c, names), "before": before[c], "after": found.logits[c]}
            for c in dict.fromkeys((found.source, found.target, top))
        ],
    }


def change_text(record: dict[str, Any]) -> str:
    """The verdict, the size of the change, and the logits, from `change_record`."""
    classes = record["classes"]
    source, target, *third = (entry["name"] for entry in classes)
    verdict = f"Flipped: {target} is now above {source}."
    if not record["flipped"]:
        verdict = f"Not flipped: {target} stays below {source}. This is the best attempt."
    if third:
        verdict += f" The top class is {third[0]}."
    size = (
        f"{record['changed']:,} of {record['values']:,} values changed: ℓ1 {record['l1']:.4g}, "
        f"ℓ∞ {record['linf']:.4g}."
    )
    if record["region_ok"] is not None:
        size += f" It {'stays in' if record['region_ok'] else 'leaves'} the activation region."
    lines = [
        [str(c["class"]), visible(c["name"], 50), *aligned(float(c["before"]), float(c["after"]))]
        for c in classes
    ]
    logits = table(["class", "name", "before", "after"], lines, left={1})
    return f"{printable(verdict)}\n{size}\n\n{logits}"


def _name(index: int, names: Sequence[str]) -> str:
    return names[index].split(",")[0] if index < len(names) else f"class {index}"


def plot_change(x: Tensor, found: Counterfactual, names: Sequence[str]) -> Figure:
    """Two pictures, (1, channels, height, width) in [0, 1], and each pixel's largest change."""
    top = int(found.logits.argmax())
    captions = f"before: {_name(found.source, names)}", f"after: {_name(top, names)}"
    first, second = (p[0].permute(1, 2, 0).float().cpu().numpy() for p in (x, found.input))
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
    return table(["entry", "before", "after", "change"], lines, left={0})


def _changed(
    before: Tensor, after: Tensor, names: Sequence[str]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    old, new = (values.cpu().double().flatten().numpy() for values in (before, after))
    order = np.argsort(-np.abs(new - old), kind="stable")[:_MAX_LINES]
    order = order[new[order] != old[order]]
    return shortened((names[i] if names else str(i) for i in order), 30), old[order], new[order]

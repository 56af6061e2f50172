"""A study's report: one HTML page, with its figures as SVG, that loads nothing and runs nothing."""

import io
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from knowmat.report.blocks import Block, Dots, Points, Quantity, Table, is_published, text
from knowmat.report.pages import TEMPLATES, image_url
from knowmat.stats import Estimate

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_MARKERS = "os^Dv"
_STYLE: Any = {
    "font.size": 9,
    "text.usetex": False,
    "svg.hashsalt": "knowmat",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}
_LONGEST_LABEL = 60


def study_html(lead: str, blocks: Sequence[Block], record: Mapping[str, Any]) -> str:
    """The page for these blocks. `record` is what the study's summary.json holds."""
    return TEMPLATES.get_template("study.html").render(lead=lead, blocks=blocks, **record)


def _setting(value: Any) -> str:
    return text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _svg(block: Dots | Points) -> bytes:
    """The figure, with its letters as outlines so that it needs no font."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        handles = _dots(axes, block) if isinstance(block, Dots) else _points(axes, block)
        height = _height(block)
        if len(handles) > 1:
            labels = [_label(name) for name in handles]
            across = max(1, min(4, 100 // (8 + max(map(len, labels)))))
            figure.legend(
                handles.values(), labels, loc="outside lower center", ncols=across, frameon=False
            )
            height += 0.2 * math.ceil(len(labels) / across)
        figure.set_size_inches(8, height)
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _height(block: Dots | Points) -> float:
    if isinstance(block, Points):
        return 3.6
    most = max(map(len, block.values.values()), default=1)
    return 0.9 + len(block.values) * (0.2 + 0.06 * most)


def _dots(axes: Axes, block: Dots) -> dict[str, Any]:
    rows = list(block.values.values())
    names = list(dict.fromkeys(name for row in rows for name in row))
    handles = {}
    seen: list[float] = []
    for i, name in enumerate(names):
        value, whiskers = _unpack([row.get(name) for row in rows])
        height = np.arange(len(rows)) + 0.6 * ((i + 0.5) / len(names) - 0.5)
        handles[name] = axes.errorbar(value, height, xerr=whiskers, ls="", **_series_style(name, i))
        seen.extend(value)
    if block.reference is not None:
        axes.axvline(block.reference, color="#777777", lw=0.8, ls="--")
    if block.log:
        _logarithmic(axes, "x", seen)
    axes.set_yticks(range(len(rows)), [_label(name) for name in block.values])
    axes.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    axes.set_xlabel(_label(block.axis, 120))
    axes.grid(axis="x")
    for edge in range(1, len(rows), 2):
        axes.axhspan(edge - 0.5, edge + 0.5, color="#f6f6f6", zorder=0, lw=0)
    return handles


def _points(axes: Axes, block: Points) -> dict[str, Any]:
    across = [x for xs, _ in block.series.values() for x in xs]
    labels = list(dict.fromkeys(x for x in across if isinstance(x, str)))
    handles = {}
    seen: list[float] = []
    for i, (name, (xs, ys)) in enumerate(block.series.items()):
        value, whiskers = _unpack(ys)
        style: dict[str, Any] = {"lw": 1.2} if block.joined else {"ls": "", "alpha": 0.7, "ms": 4}
        positions = [labels.index(x) if isinstance(x, str) else x for x in xs]
        handles[name] = axes.errorbar(
            positions, value, yerr=whiskers, **_series_style(name, i) | style
        )
        seen.extend(value)
    if labels:
        axes.set_xticks(range(len(labels)), map(_label, labels), rotation=25, ha="right")
    elif block.log_x:
        _logarithmic(axes, "x", across)
    elif all(isinstance(x, int) for x in across):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if block.log_y:
        _logarithmic(axes, "y", seen)
    axes.set(xlabel=_label(block.x, 120), ylabel=_label(block.y))
    axes.grid()
    return handles


def _unpack(values: Sequence[Quantity]) -> tuple[np.ndarray, np.ndarray]:
    """The (n,) values, NaN where there is none, and the (2, n) lengths of their whiskers."""
    triples = [(v.value, v.low, v.high) if isinstance(v, Estimate) else (v, v, v) for v in values]
    value, low, high = np.array(triples, float).reshape(-1, 3).T
    return value, np.nan_to_num([value - low, high - value]).clip(0)


def _series_style(name: str, i: int) -> dict[str, Any]:
    style = {"color": _COLOURS[i % len(_COLOURS)], "marker": _MARKERS[i % len(_MARKERS)], "ms": 5}
    return style | {"color": "black", "mfc": "none"} if is_published(name) else style


def _logarithmic(axes: Axes, axis: str, values: Sequence[Any]) -> None:
    """A logarithmic axis, with a linear stretch that keeps exact zeros in the picture."""
    sizes = [abs(value) for value in values if value and math.isfinite(value)]
    scale = getattr(axes, f"set_{axis}scale")
    if sizes and any(value <= 0 for value in values):
        scale("symlog", linthresh=10.0 ** math.floor(math.log10(min(sizes))))
    elif sizes:
        scale("log")


def _label(name: str, longest: int = _LONGEST_LABEL) -> str:
    shown = text(name)
    if len(shown) > longest:
        shown = f"{shown[: longest // 2]}…{shown[1 - longest // 2 :]}"
    return shown.replace("$", r"\$")  # Matplotlib would read what lies between two as mathematics.


TEMPLATES.filters |= {
    "text": text,
    "setting": _setting,
    "picture": lambda block: image_url(_svg(block), "svg+xml"),
}
TEMPLATES.tests |= {"table": lambda block: isinstance(block, Table), "published": is_published}

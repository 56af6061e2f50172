"""What a study shows: tables and two kinds of figure, as plain data that the report draws."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from knowmat.core.text import printable
from knowmat.stats import Estimate

Quantity = Estimate | float | None
Cell = Quantity | str | bool


@dataclass(frozen=True)
class Table:
    """Rows of cells under `columns`. It appears in the report and in the terminal."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""


@dataclass(frozen=True)
class Dots:
    """A dot, with its interval, for each `values[row][series]`, along one labelled axis."""

    title: str
    axis: str
    values: Mapping[str, Mapping[str, Quantity]]
    note: str = ""
    log: bool = False
    reference: float | None = None


@dataclass(frozen=True)
class Points:
    """`series[name] = (xs, ys)`, scattered or `joined`. An x may be a label, a y an estimate."""

    title: str
    x: str
    y: str
    series: Mapping[str, tuple[Sequence[float] | Sequence[str], Sequence[Quantity]]]
    note: str = ""
    log_x: bool = False
    log_y: bool = False
    joined: bool = False


Block = Table | Dots | Points


def is_published(name: Cell) -> bool:
    """Whether a row, column or series holds the paper's values. The report sets those apart."""
    return isinstance(name, str) and re.match(r"paper($|[:,' ])", name) is not None


def text(cell: Cell) -> str:
    """A cell as people read it: three or four significant digits, an interval in brackets."""
    if isinstance(cell, Estimate):
        interval = "" if math.isnan(cell.low) else f" [{text(cell.low)}, {text(cell.high)}]"
        return text(cell.value) + interval
    if isinstance(cell, bool | np.bool_):
        return "yes" if cell else "no"
    if isinstance(cell, Integral):
        return f"{cell:,}"
    if cell is None or (isinstance(cell, Real) and math.isnan(cell)):
        return "–"
    if not isinstance(cell, Real):
        return printable(cell, keep="")
    size = abs(float(cell))
    if 1000 <= size < 1e6:
        return f"{cell:,.0f}"
    if 0 < size < 1e-3 or size >= 1e6:
        return f"{cell:.1e}"
    return f"{cell:.4g}" if size >= 0.99 else f"{cell:.3g}"

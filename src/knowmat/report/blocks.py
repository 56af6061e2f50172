"""What a study shows: tables and two kinds of figure, as plain data that the report draws."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real

import numpy as np

from knowmat.core.text import printable
from knowmat.stats import Estimate

Quantity = Estimate | float | None
Cell = Quantity | str | bool

UNDECIDED = "undecided"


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


def is_above(a: Estimate, b: Estimate | float) -> bool | None:
    """Whether a lies above b or below it. None where their intervals overlap, or are missing."""
    low, high = (b.low, b.high) if isinstance(b, Estimate) else (b, b)
    if a.low > high:
        return True
    return False if a.high < low else None


def verdict(answer: bool | None) -> Cell:
    """The cell for an answer that the intervals may have left open."""
    return UNDECIDED if answer is None else answer


def computed(blocks: Sequence[Block]) -> list[Block]:
    """The blocks without the rows, columns, tables and figures that hold no measurement."""
    kept: list[Block] = []
    for block in blocks:
        if isinstance(block, Table):
            rows = [row for row in block.rows if _holds_any(block.columns[1:], row[1:])]
            used = [
                i for i in range(len(block.columns)) if not all(_is_missing(r[i]) for r in rows)
            ]
            if any(not is_published(row[0]) for row in rows):
                rows = [[row[i] for i in used] for row in rows]
                kept.append(replace(block, columns=[block.columns[i] for i in used], rows=rows))
        elif isinstance(block, Dots):
            values = {k: row for k, row in block.values.items() if _holds_any(row, row.values())}
            kept += [replace(block, values=values)] if values else []
        else:
            kept.append(block)
    return kept


def _holds_any(names: Iterable[str], cells: Iterable[Cell]) -> bool:
    pairs = zip(names, cells, strict=True)
    return any(not is_published(name) and not _is_missing(cell) for name, cell in pairs)


def _is_missing(cell: Cell) -> bool:
    value = cell.value if isinstance(cell, Estimate) else cell
    return value is None or (isinstance(value, Real) and math.isnan(value))


def text(cell: Cell) -> str:
    """A cell as people read it: three or four significant digits, an interval in brackets."""
    if isinstance(cell, Estimate):
        interval = "" if math.isnan(cell.low) else f" [{text(cell.low)}, {text(cell.high)}]"
        return text(cell.value) + interval
    if isinstance(cell, bool | np.bool_):
        return "yes" if cell else "no"
    if isinstance(cell, Integral):
        return f"{cell:,}"
    if _is_missing(cell):
        return "–"
    if not isinstance(cell, Real):
        return printable(cell, keep="")
    size = abs(float(cell))
    if 1000 <= size < 1e6:
        return f"{cell:,.0f}"
    if 0 < size < 1e-3 or size >= 1e6:
        return f"{cell:.1e}"
    return f"{cell:.4g}" if size >= 0.99 else f"{cell:.3g}"

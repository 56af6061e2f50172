"""Telling a table's header from its title and from its data."""

import re
from collections import Counter
from itertools import pairwise
from math import isclose

from knowmat.core.errors import InvalidInput, warn
from knowmat.inputs.tables.cells import MISSING, looks_numeric, readings, trimmed
from knowmat.inputs.tables.columns import IDS, LABELS

Head = list[tuple[int, list[str]]]
"""A table's first rows, each with its line number."""


def find_header(head: Head, stated: bool | None) -> tuple[list[str] | None, int, int]:
    """The header if there is one, the line where the data start, and the table's width.

    `stated` is the user's word on whether there is one.
    """
    widths = Counter(len(cells) for _, cells in head if any(map(looks_numeric, cells)))
    if not widths:
        return None, 0, 0
    width = max(widths, key=lambda n: (widths[n], n))
    used = sum(any(i < len(row) and row[i] for _, row in head) for i in range(width))
    filled = [[cell for cell in cells if cell] for _, cells in head]
    # Titles are narrower than the table. A header may lack one name: that of an index column.
    wide = [n for n, cells in enumerate(filled) if len(cells) >= max(used - 1, min(used, 2))]
    top = wide[0] if wide else 0
    if top + 1 in wide and len(filled[top]) < used and _is_header(filled[top + 1], []):
        top += 1
    if stated is False or not _is_header(filled[top], filled[top + 1 :]):
        while top and all(map(readings, filled[top - 1])):
            top -= 1  # A short row of data, which must be reported and not passed over.
        # Unquoted decimal commas make rows up to twice as wide as their header.
        if stated is None and top and 2 * len(filled[top - 1]) >= width:
            top -= 1
        elif not stated:
            return None, head[top][0], width
    line, cells = head[top]
    return [cells[0].removeprefix("# "), *cells[1:]], line + 1, max(width, len(cells))


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    numbers = sum(map(looks_numeric, cells))
    if not numbers or 2 * (numbers + sum(cell in MISSING for cell in cells)) < len(cells):
        return True
    return any(cell.lower() in IDS + LABELS for cell in cells) or _counts_columns(cells, below)


def _counts_columns(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row is the header 0, 1, 2, ... that pandas writes for unnamed columns."""
    if len(cells) < 2 or cells != [str(i) for i in range(len(cells))] or not below:
        return False
    return len(cells) > 8 or all(re.search("[.,]", "".join(row)) for row in below)


def repeats_header(header: list[str], cells: list[str], place: str) -> bool:
    """Whether a row is the header again, as where files were joined end to end."""
    if "".join(trimmed(cells[:1])) not in header:
        return False
    cells = trimmed(cells)
    if cells != header and sorted(cells) == sorted(header) and not all(map(readings, cells)):
        raise InvalidInput(
            f"{place} repeats the header in another order. Columns go to the model by position, "
            "so put those of the rows below it in the first header's order."
        )
    return cells == header


def doubt_numeric_header(place: str, rows: list[list[str]]) -> None:
    """Ask about a first row that reads like an axis: wavelengths, years, times."""
    axis = [i for i, cell in enumerate(rows[0]) if readings(cell)]
    whole = [row for row in rows if all(i < len(row) and readings(row[i]) for i in axis)]
    first, *below = ([min(readings(row[i]).values()) for i in axis] for row in whole)
    if len(first) < 2 or not below or not _is_ordered(first):
        return
    sizes = [abs(value) for row in below for value in row]
    apart = min(map(abs, first)) > 10 * max(sizes) > 0
    far_below = 100 * max(map(abs, first)) < min(sizes)
    years = _is_years(first) and not any(map(_is_years, below))
    even = len(first) >= 4 and _is_even(first) and not any(map(_is_even, below))
    ordered = len(first) >= 8 and not any(map(_is_ordered, below))
    message = (
        f"{place} holds numbers in order ({', '.join(filter(None, rows[0][:4]))}), unlike the rows "
        "below, so it may be a header. Say which with --header or --no-header (header= in Python)."
    )
    if (len(first) >= 3 and apart) or years or ordered:
        raise InvalidInput(message)
    if even or apart or far_below:
        warn(f"{message} It is read as a sample.")


def _is_ordered(row: list[float]) -> bool:
    return all(a < b for a, b in pairwise(row)) or all(a > b for a, b in pairwise(row))


def _is_even(row: list[float]) -> bool:
    return all(isclose(b - a, row[1] - row[0], rel_tol=1e-6) for a, b in pairwise(row))


def _is_years(row: list[float]) -> bool:
    return _is_even(row) and all(value % 1 == 0 and 1900 <= value <= 2100 for value in row)

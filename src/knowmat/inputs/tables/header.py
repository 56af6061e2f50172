"""Telling a table's header from its title and from its data."""

import re
from collections import Counter
from itertools import pairwise
from math import isclose

from knowmat.core.errors import InvalidInput, warn
from knowmat.inputs.tables.cells import is_value, looks_numeric, plain, readings, trimmed
from knowmat.inputs.tables.columns import IDS, LABELS

Row = tuple[int, list[str]]
"""A line number and the cells there."""

MARK = re.compile(r"^\s*#+\s")

_SAY_WHICH = "Say which with --header or --no-header (header= in Python)."


def is_marked(cells: list[str]) -> bool:
    """Whether a row starts as a comment does. So may an id, and the header that NumPy writes."""
    return bool(cells) and (bool(MARK.match(cells[0])) or cells == ["#"])


def names_a_role(cells: list[str]) -> bool:
    """Whether a cell is the usual heading of an id or a label."""
    return any(MARK.sub("", cell).lower() in (*IDS, *LABELS) for cell in cells)


def find_header(head: list[Row], stated: bool | None) -> tuple[list[str] | None, int, int]:
    """The header if there is one, the line where the data start, and the table's width.

    `stated` is the user's word on whether there is one.
    """
    header, first, width = _find([row for row in head if not is_marked(row[1])], stated)
    if header and len(header) == width and not stated:
        return header, first, width
    width = width or _width(head)
    return _find([row for row in head if not is_marked(row[1]) or len(row[1]) == width], stated)


def _width(head: list[Row]) -> int:
    widths = Counter(len(cells) for _, cells in head if any(map(looks_numeric, cells)))
    return max(widths, key=lambda n: (widths[n], n), default=0)


def _find(head: list[Row], stated: bool | None) -> tuple[list[str] | None, int, int]:
    if not (width := _width(head)):
        return None, 0, 0
    used = sum(any(i < len(row) and row[i] for _, row in head) for i in range(width))
    filled = [[cell for cell in cells if cell] for _, cells in head]
    # Titles are narrower than the table. A header may lack one name: that of an index column.
    wide = [n for n, cells in enumerate(filled) if len(cells) >= max(used - 1, min(used, 2))]
    top = wide[0] if wide else 0
    if top + 1 in wide and len(filled[top]) < used and _is_header(filled[top + 1 :]):
        top += 1
    if stated is False or not _is_header(filled[top:]):
        while top and all(map(readings, filled[top - 1])):
            top -= 1  # A short row of data, which must be reported and not passed over.
        is_header = stated or (stated is None and _is_from_pandas([c for _, c in head[top:]]))
        # Unquoted decimal commas make rows up to twice as wide as their header.
        if stated is None and not is_header and top and 2 * len(filled[top - 1]) >= width:
            top -= 1
        elif not is_header:
            return None, head[top][0], width
    line, cells = head[top]
    # NumPy marks only the line. Where other names start with # too, it means "number of".
    first = cells[0] if any(map(MARK.match, cells[1:])) else MARK.sub("", cells[0])
    return [first, *cells[1:]], line + 1, max(width, len(cells))


def _is_header(rows: list[list[str]]) -> bool:
    """Whether the first row's words show that it names the columns of the others."""
    cells, *below = rows
    if not any(map(looks_numeric, cells)):
        return not all(map(is_value, cells))
    alike = bool(below) and list(map(is_value, cells)) == list(map(is_value, below[0]))
    # "target" and "y" may also be classes, in a table with no header.
    classes = {cell.lower() for row in below if row != cells for cell in row}
    words = {*IDS, *LABELS} - classes - ({"y"} if alike else set())
    return any(cell.lower() in words for cell in cells) or (_is_wordy(cells) and not alike)


def _is_wordy(cells: list[str]) -> bool:
    return 2 * sum(map(is_value, cells)) < sum(map(bool, cells))


def _is_fraction(cell: str) -> bool:
    return bool(re.search("[.,]", cell) and readings(cell))


def _is_from_pandas(rows: list[list[str]]) -> bool:
    """Whether the first row has no name for an index, or counts where a sample hardly would."""
    cells, *below = rows
    numbers = list(filter(looks_numeric, cells))
    count = len(numbers) if numbers == [str(i) for i in range(len(numbers))] else 0
    # Above fractions, the empty cell may as well be a missing value.
    has_index = not cells[0] and all(
        row[0] and (_may_count(numbers) or not _is_fraction(row[0])) for row in below
    )
    fractions = all(any(map(_is_fraction, row)) for row in below)
    return bool(below) and (has_index or count > 8 or (count > 1 and fractions))


def _may_count(numbers: list[str]) -> bool:
    """Whether they go up by one from 0 or 1, perhaps anew, as pandas heads joined tables."""
    pairs = [pair for pair in pairwise(numbers) if pair != ("0", "1")]
    starts, steps = sum(cell in ("0", "1") for _, cell in pairs), _steps(numbers)
    counts = numbers[:1] in (["0"], ["1"]) and 1 + steps + starts == len(numbers)
    return numbers == ["0", "0"] or (counts and steps >= max(starts, 1))


def _steps(numbers: list[str]) -> int:
    return sum(a.isdecimal() and b == str(int(a[:9]) + 1) for a, b in pairwise(numbers))


def repeats_header(header: list[str], cells: list[str], place: str) -> bool:
    """Whether a row is the header again, as where files were joined end to end."""
    if plain(cells[0]) not in header:
        return False
    cells = trimmed(cells)
    if cells != header and sorted(cells) == sorted(header) and not all(map(readings, cells)):
        raise InvalidInput(
            f"{place} repeats the header in another order. Columns go to the model by position, "
            "so put those of the rows below it in the first header's order."
        )
    return cells == header


def doubt_first_row(place: str, rows: list[list[str]]) -> None:
    """Ask about a first row that may be a header: a count, wavelengths, years or times."""
    if len(rows) > 1 and (_is_wordy(rows[0]) or _may_be_numbered(rows)):
        raise InvalidInput(
            f"{place} ({', '.join(filter(None, rows[0][:4]))[:60]}) may be a header or a sample. "
            f"{_SAY_WHICH}"
        )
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
        f"below, so it may be a header. {_SAY_WHICH}"
    )
    if (len(first) >= 3 and apart) or years or ordered:
        raise InvalidInput(message)
    if even or apart or far_below:
        warn(f"{message} It is read as a sample.")


def _may_be_numbered(rows: list[list[str]]) -> bool:
    """Whether the first row counts, or has other rising whole numbers over fractions alone."""
    first, *below = (list(filter(looks_numeric, row)) for row in rows)
    if len(first) < 2:
        return first == ["0"] and max(map(len, below)) < 2
    if _may_count(first):  # But 1,2,3 above 4,5,6 is one of its kind.
        return first[0] == "0" or not all(_steps(row) == len(first) - 1 for row in below)
    whole = all(re.fullmatch("[0-9]{1,3}", cell) for cell in first)
    fractions = len(below) > 2 and all(_is_fraction(cell) for row in below for cell in row)
    return whole and fractions and all(int(a) < int(b) for a, b in pairwise(first))


def _is_ordered(row: list[float]) -> bool:
    return all(a < b for a, b in pairwise(row)) or all(a > b for a, b in pairwise(row))


def _is_even(row: list[float]) -> bool:
    return all(isclose(b - a, row[1] - row[0], rel_tol=1e-6) for a, b in pairwise(row))


def _is_years(row: list[float]) -> bool:
    return _is_even(row) and all(value % 1 == 0 and 1900 <= value <= 2100 for value in row)

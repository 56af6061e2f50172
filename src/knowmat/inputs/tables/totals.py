"""Rows that sum up a table, and are not samples."""

import math
import re
from collections.abc import Callable, Sequence

from knowmat.core.errors import warn
from knowmat.inputs.tables.cells import readings

_WORD = re.compile(
    r"((grand|sub)[ -]?)?(totals?|sum|mean|average|avg|median|std|count)( [^a-z]*)?:?",
    re.IGNORECASE,
)
_ROUNDING = 1e-4
SUMMED_COLUMNS = 8


def summary_rows(
    marks: Sequence[Sequence[str]],
    columns: Sequence[Sequence[object]],
    number: Callable[..., float | None],
    place: Callable[[int], str],
) -> set[int]:
    """The positions of the rows to leave out. A warning names them.

    Args:
        marks: columns where a summary would be announced: the ids, or the first.
        columns: a few of the features. `number` reads one of their cells.
        place: names a row, by its position.
    """
    count = len(columns[0])
    found: set[int] = set()
    for cells in marks:
        named = [row for row, cell in enumerate(cells) if _WORD.fullmatch(cell)]
        others = [cell for cell in cells if cell and not _WORD.fullmatch(cell)] if named else []
        if others and all(map(readings, others[:100])):
            found.update(named)
            continue
        # Among names or classes, "Total" or "average" may be one of them.
        start = 0
        for row in named:
            closing = row >= count - len(named) and "total" in cells[row].lower()
            above = [r for r in range(start, row) if r not in found]
            if (closing and others) or _sums_up(columns, number, row, above):
                found.add(row)
                start = row + 1 if row < count - len(named) else 0
    last, above = count - 1, [row for row in range(count - 1) if row not in found]
    if last not in found and _sums_up(columns, number, last, above, mean=False):
        odd = any(readings(cells[0]) and not readings(cells[last]) for cells in marks)
        if odd or len(above) * len(columns) >= 8:  # Among fewer numbers, it may be chance.
            found.add(last)
        elif len(columns) > 1:
            warn(f"{place(last)} is the sum of the rows above. If it is no sample, delete it.")
    if found:
        more = f", as are {len(found) - 1:,} more" if len(found) > 1 else ""
        warn(
            f"{place(min(found))} is a total or another summary, and is left out{more}. If it is "
            "a sample, rename it or move it up."
        )
    return found


def _sums_up(
    columns: Sequence[Sequence[object]],
    number: Callable[..., float | None],
    row: int,
    above: Sequence[int],
    mean: bool = True,
) -> bool:
    """Whether each number in the row is the sum, or else the mean, of several above it."""
    checked = False
    for cells in columns:
        if (total := number(cells[row])) is None:
            continue
        terms = [term for r in above if (term := number(cells[r]))]
        options = [sum(terms), sum(terms) / max(len(above), 1)] if mean else [sum(terms)]
        if not any(
            math.isclose(total, o, rel_tol=_ROUNDING, abs_tol=0.005 * mean) for o in options
        ):
            return False
        checked |= len(terms) > 1
    return checked

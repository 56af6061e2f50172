"""Rows that sum up a table, and are not samples. Their name and their numbers must both say so."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from knowmat.core.errors import warn

SUMMED_COLUMNS = 8

_BEYOND_NUMBERS = re.compile(r"[^0-9eE.,+ -]")
_TOTAL = re.compile(
    r"\b(grand |sub[ -]?|sous[ -]?)?(tota(ls?|le|ux|al)|sums?|summ[ae]|somm[ae]|s[uo]ma"
    r"|(zwischen|gesamt)summe|(ins)?gesamt|razem|celkem|toplam|итого|всего)\b:?|^(all|overall|Σ)$"
    r"|[合小总總総][计計]|합계",
    re.IGNORECASE,
)
_STATISTICS: dict[str, tuple[Callable[[np.ndarray], Any], ...]] = {
    "mean|average|avg|mittelwert|durchschnitt|moyenne|m[eé]dia|promedio|среднее|平均": (np.mean,),
    "median": (np.median,),
    r"std|sd|stdev|std\.? dev|standard deviation": (np.std, partial(np.std, ddof=1)),
    "count": (len,),
    "min|minimum": (np.min,),
    "max|maximum": (np.max,),
}
_STATISTIC = re.compile(
    rf"(?:(?:grand|sub)[ -]?)?(?:{'|'.join(f'({words})' for words in _STATISTICS)})\b[^a-z]*",
    re.IGNORECASE,
)


def summary_rows(
    marks: Sequence[Sequence[str]],
    labels: Sequence[str],
    columns: Sequence[Sequence[Any]],
    number: Callable[[Any], float | None],
    place: Callable[[int], str],
) -> set[int]:
    """The positions of the rows to leave out. Warnings name them, and those that look like them.

    Args:
        marks: columns where a summary would be named: all but the features, and the first.
        labels: the label column, where "average" may be a class.
        columns: a few of the features. `number` reads one of their cells.
        place: names a row, by its position.
    """
    classes = {cell for cell, n in Counter(labels).items() if n > 1}
    names = {
        row: cell
        for cells in marks
        if _BEYOND_NUMBERS.search("".join(cells))
        for row, cell in enumerate(cells)
        if (_TOTAL.search(cell) or _STATISTIC.fullmatch(cell))
        and (cell not in classes or "total" in cell.lower())
    }
    column = cache(lambda i: np.array([number(cell) for cell in columns[i]], float))
    last = len(columns[0]) - 1
    is_sample, start = np.ones(last + 1, bool), 0

    def fits(row: int, span: slice, name: str) -> bool:
        """Whether the row is what its name says of the samples in `span`. No name says "sum"."""
        named = _STATISTIC.fullmatch(name)
        statistics = list(_STATISTICS.values())[(named.lastindex or 1) - 1] if named else (np.sum,)
        enough, shown = 1 if _TOTAL.fullmatch(name) else 2, False
        for i, cells in enumerate(columns):
            if (value := number(cells[row])) is None:
                continue
            terms = column(i)[span][is_sample[span] & np.isfinite(column(i)[span])]
            if len(terms) < enough:
                return False
            summed = 1 if named else len(terms)
            if any(_rounds_to(float(of(terms)), value, terms, summed) for of in statistics):
                shown |= bool(name or np.count_nonzero(terms) > 1)
            elif named or not name or not _rounds_to(terms.mean(), value, terms):
                return False  # A row of totals may have the mean of a rate among its sums.
        return shown

    for row, name in sorted(names.items()):
        # Max is also a name, and small whole numbers are often the largest so far.
        is_amid_samples = 0 < row < last and not {row - 1, row + 1} & names.keys()
        if is_amid_samples and name.lower() in ("min", "max"):
            continue
        spans = [slice(start, row), slice(0, row)] if row else [slice(1, None)]
        # A workbook that no spreadsheet has opened holds no values for its formulas.
        bare = _TOTAL.search(name) and all(number(cells[row]) is None for cells in columns)
        if (bare and row == last) or any(fits(row, span, name) for span in spans):
            is_sample[row], start = False, row + 1
    if found := np.flatnonzero(~is_sample).tolist():
        warn(
            f"{place(found[0])}{and_more(found)} is a total or another summary, and is left out. "
            "If it is a sample, rename it."
        )
    advice = "It is read as a sample. If it is no sample, delete it."
    if kept := sorted(row for row in names if is_sample[row] and names[row] not in classes):
        warn(
            f"{place(kept[0])}{and_more(kept)} is named as a summary, {names[kept[0]][:40]!r}, "
            f"but its numbers do not show that. {advice}"
        )
    elif is_sample[last] and len(columns) > 1 and fits(last, slice(0, last), ""):
        warn(f"{place(last)} is the sum of the rows above. {advice}")
    return set(found)


def and_more(rows: Sequence[int]) -> str:
    """For a message that names the first of these."""
    return f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""


def _rounds_to(exact: float, value: float, terms: np.ndarray, summed: int = 1) -> bool:
    """Whether they differ only by a spreadsheet's rounding, of the value and of the terms."""
    place = min(map(_last_place, [value, *terms[:20]]))
    drift = min(place / 2 * summed, 0.03 * abs(exact)) if place < 1 else 0
    return abs(value - exact) <= _last_place(value) / 2 + drift + 1e-6 * abs(exact) + 1e-12


def _last_place(value: float) -> float:
    return 10.0 ** -len(np.format_float_positional(value, trim="-").partition(".")[2])

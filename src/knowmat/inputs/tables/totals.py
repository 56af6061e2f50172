"""Rows that sum up a table, and are not samples. Their name and their numbers must both say so."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from knowmat.core.errors import warn

SUMMED_COLUMNS = 8
Statistic = Callable[[np.ndarray], Any]

_TOTAL = re.compile(
    r"\b((sub|sous)?tota(ls?|le|ux|al)|sums?|summ[ae]|somm[ae]|s[uo]ma|(zwischen|gesamt)summe"
    r"|(ins)?gesamt|razem|celkem|toplam|итого|всего)\b|^(all|overall|Σ)$"
    r"|[合小总總総][计計]|합계",
    re.IGNORECASE,
)
_STATISTICS: dict[str, tuple[Statistic, ...]] = {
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
    """The positions of the rows to leave out. A warning names them.

    Args:
        marks: columns where a summary would be named: all but the features, and the first.
        labels: the label column, where "average" may be a class.
        columns: a few of the features. `number` reads one of their cells.
        place: names a row, by its position.
    """
    classes = {cell for cell, n in Counter(labels).items() if n > 1 and "total" not in cell.lower()}
    names = {
        row: cell
        for cells in marks
        for row, cell in enumerate(cells)
        if (_TOTAL.search(cell) or _STATISTIC.fullmatch(cell)) and cell not in classes
    }
    column = cache(lambda i: np.array([number(cell) for cell in columns[i]], float))
    count = len(columns[0])
    is_sample, start = np.ones(count, bool), 0

    def fits(row: int, span: slice, name: str) -> bool:
        """Whether the row is what its name says of the samples in `span`."""
        pairs = (
            (column(i)[row], column(i)[span][is_sample[span]])
            for i in range(len(columns))
            if number(columns[i][row]) is not None
        )
        return _sums_up(pairs, name)

    for row, name in sorted(names.items()):
        spans = [slice(start, row), slice(0, row)] if row else [slice(1, None)]
        # A workbook that no spreadsheet has opened holds no values for its formulas.
        bare = _TOTAL.search(name) and all(number(cells[row]) is None for cells in columns)
        if (bare and row == count - 1) or any(fits(row, span, name) for span in spans):
            is_sample[row], start = False, row + 1
    found, last = np.flatnonzero(~is_sample).tolist(), count - 1
    if found:
        more = f", as are {len(found) - 1:,} more" if len(found) > 1 else ""
        warn(
            f"{place(found[0])} is a total or another summary, and is left out{more}. If it is a "
            "sample, rename it."
        )
    kept = "It is read as a sample. If it is no sample, delete it."
    if (
        is_sample[last]
        and "total" in names.get(last, "").lower()
        and names[last] not in labels[:-1]
    ):
        warn(f"{place(last)} is named {names[last][:40]!r}, but is no sum of those above. {kept}")
    elif is_sample[last] and len(columns) > 1 and fits(last, slice(0, last), ""):
        warn(f"{place(last)} is the sum of the rows above. {kept}")
    return set(found)


def _sums_up(pairs: Iterable[tuple[float, np.ndarray]], name: str) -> bool:
    """Whether each number is the named statistic of its terms. With no name, that is the sum."""
    statistics: tuple[Statistic, ...] = (np.sum,)
    if named := _STATISTIC.fullmatch(name):
        statistics = list(_STATISTICS.values())[(named.lastindex or 1) - 1]
    shown = False
    for value, terms in pairs:
        terms = terms[np.isfinite(terms)]
        if len(terms) < (2 if named else 1):
            return False
        if any(_rounds_to(float(statistic(terms)), value, terms) for statistic in statistics):
            # Under a vaguer name, a row that matches one term may only repeat it.
            enough = 1 if "total" in name.lower() else 2
            shown |= (len(terms) if name else int(np.count_nonzero(terms))) >= enough
        elif named or not name or not _rounds_to(terms.mean(), value, terms):
            return False  # A row of totals may have the mean of a rate among its sums.
    return shown


def _rounds_to(exact: float, value: float, terms: np.ndarray) -> bool:
    """Whether they differ only by a spreadsheet's rounding, of the value and of the terms."""
    slack = _last_place(value) / 2
    if (place := min(map(_last_place, terms[:20]))) < 1:
        slack = min(slack, max(5 * place, 0.05, 1e-4 * abs(exact))) + place / 2 * len(terms) ** 0.5
    return abs(value - exact) <= max(min(slack, 0.03 * abs(exact)), 1e-6 * abs(exact), 1e-12)


def _last_place(value: float) -> float:
    return 10.0 ** -len(np.format_float_positional(value, trim="-").partition(".")[2])

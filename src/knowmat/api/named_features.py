"""`Features`: which columns make up each feature of a table or a time series, and its value."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from knowmat.api.one_hot import is_one_hot, one_hot_groups
from knowmat.core.errors import InvalidInput
from knowmat.trace.layers import numbered

Group = tuple[str, list[int]]
"""A feature's name, and its columns."""

Chosen = Mapping[str, Sequence[str | int]]
"""From a feature's name to its columns, by name or by position."""

NO_CATEGORY = "(other)"  # A row of zeros: the category that was dropped, or an unknown one.


@dataclass(frozen=True, eq=False)
class Features:
    """In the order of their first columns. Each column is in one of them.

    Attributes:
        categories: for a one-hot feature, what each of its columns stands for, and last
            `NO_CATEGORY`. Empty for any other.
    """

    names: tuple[str, ...]
    columns: tuple[list[int], ...]
    categories: tuple[tuple[str, ...], ...]

    @staticmethod
    def of(labels: Sequence[str], rows: np.ndarray, groups: Iterable[Group] = ()) -> "Features":
        """These groups, and each other column alone. `rows`, (n, d), show which are one-hot."""
        found = list(groups)
        taken = {column for _, own in found for column in own}
        alone = [(label, [i]) for i, label in enumerate(labels) if i not in taken]
        found = sorted(found + alone, key=lambda group: min(group[1]))
        categories = (
            _categories(name, [labels[i] for i in own])
            if len(own) > 1 and is_one_hot(rows[:, own])
            else ()
            for name, own in found
        )
        # A sum is numbered if it has a column's name. Columns keep theirs, even if they repeat.
        sums = [name for name, own in found if len(own) > 1]
        apart = iter(list(numbered([*{label for label, _ in alone}, *sums]))[-len(sums) :])
        names = (next(apart) if len(own) > 1 else name for name, own in found)
        return Features(tuple(names), tuple(own for _, own in found), tuple(categories))

    @cached_property
    def places(self) -> np.ndarray:
        """(d,), the feature of each column."""
        places = np.empty(sum(map(len, self.columns)), np.int64)
        for number, own in enumerate(self.columns):
            places[own] = number
        return places

    def summed(self, rows: np.ndarray) -> np.ndarray:
        """From (..., d) to (..., features)."""
        starts = np.cumsum([0, *map(len, self.columns[:-1])])
        return np.add.reduceat(rows[..., np.concatenate(self.columns)], starts, -1)

    def values(self, rows: np.ndarray) -> np.ndarray:
        """(n, features): its column's value, its category's number, or the mean of its columns."""
        values = self.summed(rows) / list(map(len, self.columns))
        for number, own in enumerate(self.columns):
            if self.categories[number]:
                ones = rows[:, own]
                values[:, number] = np.where(ones.any(1), ones.argmax(1), len(own))
        return values

    def entries(self, row: np.ndarray) -> tuple[str, ...]:
        """Each feature's value in one input, (d,), as text."""
        return tuple(map(partial(_entry, row), self.columns, self.categories))


def found_features(
    labels: Sequence[str], rows: np.ndarray, baseline: np.ndarray, groups: Sequence[Group] = ()
) -> Features:
    """These groups, and among the other columns those that encode one category."""
    return Features.of(labels, rows, [*groups, *found_one_hot(labels, rows, baseline, groups)])


def found_one_hot(
    labels: Sequence[str], rows: np.ndarray, baseline: np.ndarray, groups: Sequence[Group] = ()
) -> list[Group]:
    """Among the columns that have a label of their own, and are in none of `groups`."""
    taken = {i for _, own in (*groups, *repeats(labels)) for i in own}
    return one_hot_groups(["" if i in taken else n for i, n in enumerate(labels)], rows, baseline)


def repeats(labels: Sequence[str]) -> list[Group]:
    """The columns of each label that several have."""
    return [(label, own) for label, own in _by_label(labels).items() if label and len(own) > 1]


def features_by_label(labels: Sequence[str]) -> Features:
    """Sums of the columns with the same label, such as a time series' steps."""
    groups = _by_label(labels)
    return Features(tuple(groups), tuple(groups.values()), ((),) * len(groups))


def chosen_features(labels: Sequence[str], rows: np.ndarray, chosen: Chosen) -> Features:
    """Those that the user names. Every other column stays apart."""
    by_label = _by_label(labels)
    groups: list[Group] = []
    owners: dict[int, str] = {}
    for name, given in chosen.items():
        is_listed = isinstance(given, Iterable) and not isinstance(given, str)
        own = [i for item in given for i in _columns(item, by_label, labels)] if is_listed else []
        if not own:
            raise InvalidInput(
                f"The feature {name!r} needs a list of columns, by name or by position, not "
                f"{given!r}. Write it as in {{'colour': ['red', 'green']}}."
            )
        for column in own:
            if column in owners:
                raise InvalidInput(
                    f"The column {labels[column]!r} is listed under {owners[column]!r} and again "
                    f"under {name!r}, so it would count twice. List it once."
                )
            owners[column] = name
        groups.append((str(name), own))
    return Features.of(labels, rows, groups)


def _by_label(labels: Sequence[str]) -> Mapping[str, list[int]]:
    found = defaultdict(list)
    for column, label in enumerate(labels):
        found[label].append(column)
    return found


def _columns(item: Any, by_label: Mapping[str, list[int]], labels: Sequence[str]) -> list[int]:
    if isinstance(item, str) and item in by_label:
        return by_label[item]
    if (
        isinstance(item, int | np.integer)
        and not isinstance(item, bool)
        and 0 <= item < len(labels)
    ):
        return [int(item)]
    near = difflib.get_close_matches(str(item), list(by_label), n=3, cutoff=0)
    raise InvalidInput(
        f"There is no column {item!r}. Give a position from 0 to {len(labels) - 1}, or a name; the "
        f"nearest are {near}."
    )


def _categories(name: str, labels: list[str]) -> tuple[str, ...]:
    """Each label less the feature's name. Equal labels leave only their places to tell by."""
    if len(set(labels)) == 1:
        return *(f"#{number}" for number in range(1, len(labels) + 1)), NO_CATEGORY
    prefix = re.compile(rf"^(?:.*?__)??{re.escape(name)}[_=]")
    return *numbered(prefix.sub("", label) for label in labels), NO_CATEGORY


def _entry(row: np.ndarray, columns: list[int], categories: tuple[str, ...]) -> str:
    own = row[columns]
    if categories and is_one_hot(own[None]):
        return categories[own.argmax() if own.any() else -1]
    return _text(own[0]) if len(own) == 1 else f"mean {_text(own.mean(), 3)}"


def _text(value: float, digits: int = 4) -> str:
    text = f"{value:.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:z.{digits}g}"
    return text.replace("-", "−")

"""Which of a table's columns encode one category, from their names and their values."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

_SEPARATOR = re.compile(r"_+|(?<![<>!=])=")
# What people call the encoder in a ColumnTransformer, which puts that name before each column's.
_ENCODER = re.compile(r"(?:^|_)(?:cat|categor\w*|one_?hot\w*|ohe|dumm\w*)__", re.IGNORECASE)
# After one of these words comes a question with a yes or a no, and not a category.
_FLAG = re.compile(r"(?:^|[_ ])(?:is|was|has|have|had|can|did|owns|uses|flag)$", re.IGNORECASE)
_MOST_ROWS = 5000
_MOST_ENTRIES = 5_000_000
_CHANCE = 0.05
_FEWEST_ROWS = 5
_ROUNDING = 1e-4


def one_hot_groups(
    labels: Sequence[str], rows: np.ndarray, baseline: np.ndarray
) -> list[tuple[str, list[int]]]:
    """The name and the columns of each feature that takes two or more.

    Args:
        rows, baseline: (n, d) and (m, d). A baseline may also hold means of rows.
    """
    if len(baseline) == 1 and np.ptp(baseline) == 0:  # A number says nothing of the table.
        baseline = baseline[:0]
    if not may_have_groups(labels):
        return []
    return list(_groups(labels, rows, _not_among(baseline, rows), range(len(labels)), 0))


def may_have_groups(labels: Sequence[str], row: np.ndarray | None = None) -> bool:
    """Whether a table with these labels, and this among its rows, could have any."""
    columns = range(len(labels)) if row is None else np.flatnonzero(_is_binary(row)).tolist()
    return any(_by_prefix(labels, columns, 0))


def rows_to_read(width: int) -> int:
    """How many rows of a long table stand for all."""
    return max(1, min(_MOST_ROWS, _MOST_ENTRIES // width))


def is_one_hot(rows: np.ndarray) -> bool:
    """Whether each row is zeros, with at most one 1."""
    return bool(_is_binary(rows).all() and (rows.sum(1) <= 1).all())


def _not_among(baseline: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A background is often drawn from the table, whose rows must not count twice."""
    unmatched, kept = Counter(row.tobytes() for row in rows.astype(np.float32)), []
    for key in (row.tobytes() for row in baseline.astype(np.float32)):
        kept.append(unmatched[key] <= 0)
        unmatched[key] -= 1
    return baseline[np.array(kept, bool)]


def _groups(
    labels: Sequence[str],
    rows: np.ndarray,
    baseline: np.ndarray,
    columns: Sequence[int],
    start: int,
) -> Iterator[tuple[str, list[int]]]:
    """Among columns whose names agree up to `start`. The shortest prefix that fits is taken."""
    for named in _by_prefix(labels, columns, start):
        given = baseline[:, named]
        fits = _is_binary(rows[:, named]).all(0) & ((given >= 0) & (given <= 1)).all(0)
        own = np.compress(fits, named).tolist()
        if len(own) < 2:
            continue
        prefix = _shared_prefix([labels[column] for column in own])
        name = prefix[:-1].rstrip("_").rpartition("__")[2]
        if prefix.endswith("__") or _FLAG.search(name):
            evidence = "against"
        else:
            evidence = _evidence(rows[:, own], baseline[:, own])
        if evidence == "against":
            yield from _groups(labels, rows, baseline, named, _next_word(labels[named[0]], start))
            continue
        categories = [labels[column][len(prefix) :] for column in own]
        is_whole = len(own) == sum(labels[column].startswith(prefix) for column in named)
        is_table = len(rows) + len(baseline) >= _FEWEST_ROWS
        if evidence == "for" or (is_whole and _names_suffice(prefix, categories, is_table)):
            yield name, own


def _by_prefix(labels: Sequence[str], columns: Sequence[int], start: int) -> list[list[int]]:
    """The sets of two or more columns that also share their next word."""
    found = defaultdict(list)
    for column in columns:
        if "=" not in labels[column][:start] and (end := _next_word(labels[column], start)):
            found[labels[column][:end]].append(column)
    return [own for own in found.values() if len(own) > 1]


def _next_word(label: str, start: int) -> int:
    """Where the word after the one at `start` begins, or 0."""
    separator = _SEPARATOR.search(label, start + 1)
    return separator.end() if separator else 0


def _shared_prefix(labels: list[str]) -> str:
    """With its separator: the first "=", or else the last "_"."""
    first, last = min(labels), max(labels)
    shared = first[: next((i for i, c in enumerate(first) if c != last[i]), None)]
    separators = list(_SEPARATOR.finditer(shared))
    return shared[: next((s for s in separators if s[0] == "="), separators[-1]).end()]


def _evidence(rows: np.ndarray, baseline: np.ndarray) -> Literal["for", "against", "none"]:
    """What the values say of one category, as against independent flags."""
    is_row = _is_binary(baseline).all(1)
    rows, means = np.concatenate([rows, baseline[is_row]]), baseline[~is_row].sum(1)
    ones, shares = rows.sum(1), rows.mean(0)
    if ones.max() > 1 or (means > 1 + _ROUNDING).any():
        return "against"
    if (ones == 1).all() and (means > 1 - _ROUNDING).all():
        is_varied = len(rows) >= _FEWEST_ROWS and shares.max() < 1
        return "for" if is_varied or len(means) else "none"
    if shares.max() == 1:
        return "none"
    # A category was dropped. How likely is it that independent flags would never have met?
    at_most_one = np.prod(1 - shares) * (1 + (shares / (1 - shares)).sum())
    return "for" if at_most_one ** len(rows) < _CHANCE else "none"


def _names_suffice(prefix: str, categories: list[str], is_table: bool) -> bool:
    """For values that say nothing either way."""
    if prefix.endswith("="):
        return True
    words = [category.split("_") for category in categories]
    if any(len({own[end] for own in words}) < len(words) for end in (0, -1)):
        return False  # They may be two features, such as home_type and home_owner.
    return is_table and bool(_ENCODER.search(prefix))


def _is_binary(values: np.ndarray) -> np.ndarray:
    return (values == 0) | (values == 1)

"""Which columns a picture sums into one feature, and what it says of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from knowmat.api.columns import baseline_rows, column_names, features_of, input_row, spread_labels
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.named_features import Features, found_features
from knowmat.core.given import Key, Part
from knowmat.core.records import About, Columns

Labels = Sequence[str] | Mapping[Key, Sequence[str]]


@dataclass(frozen=True, eq=False)
class Summed:
    """The features of one input.

    Attributes:
        entries: each one's value, as text.
        members: the names of the columns of each that has several, but for a series' steps.
    """

    features: Features
    entries: tuple[str, ...] = ()
    members: Mapping[str, list[str]] = field(default_factory=dict)


def apart(matrix: KnowledgeMatrix) -> KnowledgeMatrix:
    """To be shown with no columns of a table summed."""
    return matrix.replaced(about=matrix.about | About(Columns(one_hot={})))


def table_features(
    matrix: KnowledgeMatrix, labels: Sequence[str], own: np.ndarray, is_renamed: bool
) -> Summed:
    """Of the table in the columns `own`. What is known of it holds only for its own labels."""
    row, known = input_row(matrix.parts, matrix.input)[own], matrix.about.columns.one_hot
    if known is None or is_renamed:
        baseline = baseline_rows(matrix.baseline, matrix.input)[:, own]
        features = found_features(labels, row[None], baseline)
    else:
        sums = ((name, np.flatnonzero(np.isin(own, at)).tolist()) for name, at in known.items())
        features = Features.of(labels, row[None], (group for group in sums if group[1]))
    return Summed(features, features.entries(row), _members(features, labels))


def asked_features(matrix: KnowledgeMatrix, labels: Labels | None, by: Any) -> Summed:
    """Of all the columns, for a `by` that goes by their names."""
    parts, columns = matrix.parts, matrix.about.columns
    if isinstance(labels, Mapping):
        parts = [replace(p, labels=tuple(labels[p.key])) if p.key in labels else p for p in parts]
    elif labels is not None:
        shape = tuple(matrix.input.shape) if len(parts) == 1 else (1, matrix.input.numel())
        spread_labels(labels, shape)
        parts = [Part(0, shape, labels=tuple(map(str, labels)))]
    row, baseline = (
        input_row(matrix.parts, matrix.input),
        baseline_rows(matrix.baseline, matrix.input),
    )
    is_renamed = [p.labels for p in parts] != [p.labels for p in matrix.parts]
    features = features_of(by, parts, row[None], baseline, None if is_renamed else columns.one_hot)
    entries = () if columns.groups else features.entries(row)
    return Summed(features, entries, _members(features, column_names(parts)))


def _members(features: Features, labels: Sequence[str]) -> dict[str, list[str]]:
    pairs = zip(features.names, features.columns, strict=True)
    return {name: [labels[column] for column in own] for name, own in pairs if len(own) > 1}

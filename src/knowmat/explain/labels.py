"""The caller's names for a matrix's columns, as a record that its tables and files keep."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import InvalidInput
from knowmat.core.records import Columns
from knowmat.report.features import Labels
from knowmat.report.inputs import shown_inputs


def listed(labels: Any) -> Labels | None:
    """With a list for each collection of names, such as a `DataFrame`'s columns or an array."""
    if isinstance(labels, Mapping):
        return {key: _listed(own) for key, own in labels.items()}
    return None if labels is None else _listed(labels)


def _listed(labels: Any) -> Sequence[str]:
    if isinstance(labels, str | Set) or not isinstance(labels, Iterable):
        raise InvalidInput(f"labels must be a list of names, not a {type(labels).__name__}.")
    return list(map(str, labels.tolist() if hasattr(labels, "tolist") else labels))


def labelled(matrix: KnowledgeMatrix, labels: Labels | None, rate: int | None) -> Columns:
    """The matrix's columns with the caller's labels and rate, for its tables and files."""
    shown, columns = shown_inputs(matrix, labels, rate=rate), matrix.about.columns
    inputs = list(columns.inputs)
    if rate is not None:
        inputs = [replace(part, rate=rate) if part.ids is None else part for part in inputs]
        columns = columns if inputs else replace(columns, rate=rate)
    series = {own.key: own.time_axis for own in shown if own.summed and own.time_axis}
    by_key: Mapping[Any, Sequence[str]] = {}
    if isinstance(labels, Mapping) and inputs:
        by_key = labels
    elif labels is not None:
        flat = tuple(map(str, shown[0].labels or ()))
        if matrix.input.ndim <= 2 and len(flat) != matrix.shape[1] - 1:
            raise InvalidInput(f"labels must list {matrix.shape[1] - 1:,} names, one a column.")
        by_key = {part.key: flat[part.columns] if len(inputs) > 1 else flat for part in inputs}
        if len(inputs) < 2 and all(part.ids is None for part in inputs):
            is_text = matrix.input.ndim == 3 and shown[0].summed is None
            columns = replace(columns, tokens=flat) if is_text else replace(columns, names=flat)
    named = (
        replace(p, labels=tuple(map(str, by_key[p.key])), time_axis=series.get(p.key, p.time_axis))
        if p.key in by_key
        else p
        for p in inputs
    )
    return replace(columns, inputs=tuple(named))

"""From a store of a table's rows to their `Summary`. A large store is sampled."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from knowmat.api.columns import baseline_rows, input_row, layout
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.named_features import Features, found_features
from knowmat.api.one_hot import may_have_groups
from knowmat.core.classes import Outputs, top_count
from knowmat.core.errors import InvalidInput, StoreError
from knowmat.explain.outputs import MAX_ROWS, outputs
from knowmat.report.inputs import table_labels, with_shared_features
from knowmat.report.record import Output, as_array
from knowmat.report.summary import Summary, Swarm
from knowmat.runs.baseline import sampled

MOST_ROWS = 5000
_MOST_ENTRIES = 5_000_000  # Of the inputs that are held.
_ROWS_FOR_CLASSES = 200
_CLASSES = 3


class TableRows:
    """Matrices that are rows of one table, as `first` is. `apart` sums none of their columns."""

    def __init__(
        self, matrices: Mapping[str, KnowledgeMatrix], first: KnowledgeMatrix, apart: bool
    ) -> None:
        self._matrices, self._first, self._apart = matrices, first, apart
        self._labels = table_labels(self._first)
        self._most = max(1, min(MOST_ROWS, _MOST_ENTRIES // len(self._labels)))
        self._inputs: dict[str, np.ndarray | None] = {}

    @cached_property
    def features(self) -> Features:
        """From all the matrices, whichever of them are shown."""
        first, labels = self._first, self._labels
        rows = input_row(first.parts, first.input)[None]
        if self._apart:
            return Features.of(labels, rows)
        if may_have_groups(labels, rows[0]):
            for name in sampled(list(self._matrices), self._most):
                if name not in self._inputs:
                    with suppress(StoreError):  # A damaged file does not keep others from showing.
                        self._read(name)
            rows = np.stack([row for row in self._inputs.values() if row is not None] or [rows[0]])
        return found_features(labels, rows, baseline_rows(first.baseline, first.input))

    def shown(self, matrix: KnowledgeMatrix) -> KnowledgeMatrix:
        is_alike = layout(matrix.parts) == layout(self._first.parts)
        return with_shared_features(matrix, self.features) if is_alike else matrix

    def summary(
        self, names: Sequence[str], classes: list[Any] | str | None, against: int | str | None
    ) -> Summary | None:
        """None if these inputs turn out to have different columns."""
        sample = sampled(names, self._most)
        chosen = self._outputs(sample, classes, against)
        inputs: list[np.ndarray] = []
        found: list[dict[int, np.ndarray]] = [{} for _ in chosen]
        for name in sample:
            matrix, row = self._read(name)
            if row is None:
                return None
            for place, columns in _contributions(matrix, chosen):
                found[place][len(inputs)] = columns
            inputs.append(row)
        swarms = [
            Swarm(output, np.array(list(own)), self.features.summed(np.stack(list(own.values()))))
            for output, own in zip(chosen, found, strict=True)
            if own
        ]
        values = self.features.values(np.stack(inputs))
        return Summary(self.features, values, swarms, len(names)) if swarms else None

    def _read(self, name: str) -> tuple[KnowledgeMatrix, np.ndarray | None]:
        """With its input, unless it has other columns than the first."""
        matrix = self._matrices[name]
        is_alike = layout(matrix.parts) == layout(self._first.parts)
        self._inputs[name] = input_row(matrix.parts, matrix.input) if is_alike else None
        return matrix, self._inputs[name]

    def _outputs(
        self, sample: Sequence[str], classes: list[Any] | str | None, against: int | str | None
    ) -> list[Output]:
        """Those that are named; or for "top3" and the like, those that rank first most often."""
        known: dict[int, Output] = {}
        votes: Counter[int] = Counter()
        names: dict[int, str] = {}
        for name in sampled(sample, _ROWS_FOR_CLASSES):
            matrix = self._matrices[name]
            ranked = outputs(matrix, f"top{MAX_ROWS}")
            known |= {output.index: output for output in ranked}
            names |= matrix.about.outputs.named()
            votes[ranked[0].index] += 1
        named = Outputs(self._first.about.outputs.shape, names)
        foil = None if against is None else named.indices([against])[0]
        if isinstance(classes, list):
            wanted = named.indices(classes)
        else:
            count = top_count(classes) or (MAX_ROWS if classes else _CLASSES if foil is None else 1)
            others = [index for index in known if index != foil] or list(known)
            wanted = sorted(sorted(others, key=lambda index: -votes[index])[:count])
        found = {index: known.get(index) or self._output(sample, index) for index in wanted}
        if foil is None:
            return list(found.values())
        return [o.less(known.get(foil) or self._output(sample, foil)) for o in found.values()]

    def _output(self, sample: Sequence[str], index: int) -> Output:
        for name in sample:
            if index in (matrix := self._matrices[name]).classes:
                return outputs(matrix, [index])[0]
        raise InvalidInput(f"No input has a row for class {index}. Compute with other --classes.")


def _contributions(
    matrix: KnowledgeMatrix, chosen: list[Output]
) -> Iterator[tuple[int, np.ndarray]]:
    """The input columns of each of `chosen` that it has rows for, with its place among those."""
    foil = chosen[0].against
    held = [place for place, output in enumerate(chosen) if output.index in matrix.classes]
    if held and (foil is None or foil in matrix.classes):
        classes = [chosen[place].index for place in held] + ([] if foil is None else [foil])
        rows = as_array(matrix.rows(classes))[:, :-1]
        yield from zip(held, rows if foil is None else rows[:-1] - rows[-1], strict=True)

"""From a store of a table's rows to their `Summary`. A large store is sampled."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from knowmat.api.columns import input_row, layout
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.named_features import Features
from knowmat.api.one_hot import rows_to_read
from knowmat.core.classes import Outputs, top_count
from knowmat.core.errors import InvalidInput
from knowmat.core.sampling import sampled
from knowmat.explain.outputs import MAX_ROWS, outputs
from knowmat.report.inputs import table_labels
from knowmat.report.record import Output, as_array
from knowmat.report.summary import Summary, Swarm

_ROWS_FOR_CLASSES = 200
_CLASSES = 3


class TableRows:
    """Matrices that are rows of one table, as `first` is. All are summed as it is."""

    def __init__(self, matrices: Mapping[str, KnowledgeMatrix], first: KnowledgeMatrix) -> None:
        self._matrices, self._first = matrices, first

    def summary(
        self, names: Sequence[str], classes: list[Any] | str | None, against: int | str | None
    ) -> Summary | None:
        """None if these inputs turn out to have different columns."""
        first, labels = self._first, table_labels(self._first)
        sample = sampled(names, rows_to_read(len(labels)))
        chosen = self._outputs(sample, classes, against)
        inputs: list[np.ndarray] = []
        found: list[dict[int, np.ndarray]] = [{} for _ in chosen]
        for name in sample:
            matrix = self._matrices[name]
            if layout(matrix.parts) != layout(first.parts):
                return None
            for place, columns in _contributions(matrix, chosen):
                found[place][len(inputs)] = columns
            inputs.append(input_row(matrix.parts, matrix.input))
        rows, one_hot = np.stack(inputs), first.about.columns.one_hot or {}
        features = Features.of(labels, rows, ((name, list(own)) for name, own in one_hot.items()))
        swarms = [
            Swarm(output, np.array(list(own)), features.summed(np.stack(list(own.values()))))
            for output, own in zip(chosen, found, strict=True)
            if own
        ]
        return Summary(features, features.values(rows), swarms, len(names)) if swarms else None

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

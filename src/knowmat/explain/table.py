"""What the rest of a table tells of one row: which of its columns encode a category."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from knowmat.api.columns import baseline_rows, features_of, input_row, is_by_feature
from knowmat.api.groups import Groups
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.named_features import found_one_hot
from knowmat.api.one_hot import may_have_groups, rows_to_read
from knowmat.core.attempts import Failure, attempt
from knowmat.core.given import leaves_by_key
from knowmat.core.records import About, Columns
from knowmat.core.sample import Sample
from knowmat.core.sampling import sampled
from knowmat.models import LoadedModel
from knowmat.report.inputs import is_table_row, table_labels


@dataclass(frozen=True)
class Table:
    """All the samples that an input was chosen among, and all that its background was."""

    model: LoadedModel
    samples: Sequence[Sample]
    background: Sequence[Sample]

    def with_one_hot(self, matrix: KnowledgeMatrix) -> KnowledgeMatrix:
        """The matrix, knowing what the other rows show."""
        if max(len(self.samples), len(self.background)) < 2 or not is_table_row(matrix):
            return matrix
        labels = table_labels(matrix)
        if not may_have_groups(labels, input_row(matrix.parts, matrix.input)):
            return matrix
        one_hot = dict(found_one_hot(labels, *self._values(matrix)))
        return matrix.replaced(about=matrix.about | About(Columns(one_hot=one_hot)))

    def settled(self, matrix: KnowledgeMatrix, groups: Groups | None) -> Groups | None:
        """A name for each column may stand for categories too, which all the rows must bear out."""
        if isinstance(groups, str) or not is_by_feature(groups) or not is_table_row(matrix):
            return groups
        return features_of(groups, matrix.parts, *self._values(matrix))

    def _values(self, matrix: KnowledgeMatrix) -> tuple[np.ndarray, np.ndarray]:
        """The table's rows and the baseline's, each (rows, d)."""
        own, rows = input_row(matrix.parts, matrix.input), self._rows(matrix, self.samples)
        if not any(np.array_equal(own, row) for row in rows):
            rows.append(own)
        if background := self._rows(matrix, self.background):
            return np.stack(rows), np.stack(background)
        return np.stack(rows), baseline_rows(matrix.baseline, matrix.input)

    def _rows(self, matrix: KnowledgeMatrix, samples: Sequence[Sample]) -> list[np.ndarray]:
        width, read = matrix.input.numel(), partial(self._row, [p.key for p in matrix.parts])
        rows = (attempt(read, sample) for sample in sampled(samples, rows_to_read(width)))
        return [row for row in rows if not isinstance(row, Failure) and len(row) == width]

    def _row(self, keys: Sequence[int | str], sample: Sample) -> np.ndarray:
        leaves = leaves_by_key(self.model.prepare(sample, several=True).inputs)[0]
        return np.concatenate([input_row((), leaves[key]) for key in keys])

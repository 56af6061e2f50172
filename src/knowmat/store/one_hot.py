"""Which columns of a store's table encode a category, by its rows together."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from knowmat.api.columns import baseline_rows, input_row
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.named_features import found_one_hot
from knowmat.api.one_hot import may_have_groups, rows_to_read
from knowmat.core.errors import StoreError
from knowmat.core.records import Sums
from knowmat.core.sampling import sampled
from knowmat.store.matrix_file import provenance_of
from knowmat.store.tensor_file import TensorFile


def stored_one_hot(
    matrix: KnowledgeMatrix,
    places: Sequence[tuple[str, int]],
    open_file: Callable[[str], TensorFile],
) -> Sums | None:
    """From the inputs that have the header of `matrix`. None if that header rules out any.

    Args:
        places: the file of each of the store's matrices, and its number there.
    """
    labels, own = list(matrix.about.columns.names or ()), input_row((), matrix.input)
    if len(labels) != len(own) or not may_have_groups(labels):
        return None
    if not may_have_groups(labels, own):
        return {}
    rows = []
    for name, number in sorted(sampled(places, rows_to_read(len(own)))):
        with suppress(StoreError):  # A damaged file does not keep others from opening.
            file = open_file(name)
            if provenance_of(file, number).get("columns") == labels:
                rows.append(input_row((), file.read(f"{number}.input")))
    baseline = baseline_rows(matrix.baseline, matrix.input)
    return dict(found_one_hot(labels, np.stack(rows or [own]), baseline))

"""Class regions in matrix space, and the centroids that their convexity makes meaningful."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.analysis.baselines import MeasuredFrom
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.memory import allocate

Matrices = KnowledgeMatrix | Tensor | np.ndarray
_BLOCK = 1 << 22


@leaves_as_found
def class_region(matrix: Matrices) -> Any:
    """The class whose region holds a matrix: the one whose row has the strictly largest sum.

    Args:
        matrix: a `KnowledgeMatrix`, any (C, d + 1) array, or a batch (N, C, d + 1).

    Returns:
        An output index, or None where two rows tie. For a batch, (N,) indices with -1 for a tie.
    """
    if isinstance(matrix, KnowledgeMatrix):
        row = int(_strict_argmax(matrix.logits))
        return None if row < 0 else matrix.classes[row]
    array = _array(matrix)
    sums = torch.cat([block.cpu().double().sum(1) for block in _blocks(array.flatten(0, -2))])
    rows = _strict_argmax(sums.reshape(array.shape[:-1]))
    if rows.ndim:
        return rows
    return None if rows < 0 else int(rows)


class Centroids(Mapping[int, Tensor]):
    """Mean matrices, one a label, updated as matrices stream in: label -> (C, d + 1), float64.

    Regions are convex, so the centroid of matrices from one region lies in that region.
    """

    __eq__ = object.__eq__  # A mapping's own would compare tensors with `==`.
    __hash__ = object.__hash__

    @leaves_as_found
    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}
        self._counts: dict[int, int] = {}
        self._form: dict[str, Any] = {}
        self._baseline: MeasuredFrom | None = None

    @property
    def counts(self) -> dict[int, int]:
        """How many matrices each label has had."""
        return {label: self._counts[label] for label in self}

    @leaves_as_found
    def add(self, matrix: Matrices, label: int | Iterable[int] | None = None) -> None:
        """Add one matrix, or a batch with one label each. The default label is the class region."""
        matrix, form = self._comparable(matrix)
        labels = _labels(matrix, label)
        batch = matrix.dense() if isinstance(matrix, KnowledgeMatrix) else matrix
        like = torch.empty(0, dtype=torch.float64)
        advice = "Each label keeps a whole matrix; choose fewer rows, or sum columns with grouped."
        new = set(labels) - set(self._sums)
        self._sums |= {key: allocate(form["shape"], like, advice).zero_() for key in new}
        self._form |= form
        if self._baseline is None and isinstance(matrix, KnowledgeMatrix):
            self._baseline = MeasuredFrom.of(matrix)
        for key, one in zip(labels, batch.reshape(-1, *form["shape"]), strict=True):
            for total, part in zip(_blocks(self._sums[key]), _blocks(one), strict=True):
                total += part.cpu()
            self._counts[key] = self._counts.get(key, 0) + 1

    @leaves_as_found
    def distances(self, matrix: Matrices) -> Tensor:
        """Frobenius distances to the centroids, in the order of the labels: (K,), or (N, K)."""
        if not self._sums:
            raise InvalidInput("There are no centroids yet. Add matrices first, with add().")
        matrix, _ = self._comparable(matrix)
        if isinstance(matrix, KnowledgeMatrix):
            return self._distances(matrix.blocks())
        if matrix.ndim == 2:
            return self._distances([matrix])
        return torch.stack([self._distances([one]) for one in matrix])

    @leaves_as_found
    def predict(self, matrix: Matrices) -> Any:
        """The label of the nearest centroid: an int, or (N,) for a batch."""
        nearest = self.distances(matrix).argmin(-1)
        labels = torch.tensor(list(self))[nearest]
        return labels if labels.ndim else int(labels)

    def __getitem__(self, label: int) -> Tensor:
        label = int(label) if isinstance(label, Tensor) else label
        return self._sums[label] / self._counts[label]

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._sums))

    def __len__(self) -> int:
        return len(self._sums)

    def __repr__(self) -> str:
        return f"<Centroids of {sum(self._counts.values())} matrices under {len(self)} labels>"

    def _distances(self, rows: Iterable[Tensor]) -> Tensor:
        squares, first = torch.zeros(len(self), dtype=torch.float64), 0
        for block in (part.cpu() for tall in rows for part in _blocks(tall)):
            for position, label in enumerate(self):
                mean = self._sums[label][first : first + len(block)] / self._counts[label]
                squares[position] += mean.sub_(block).square_().sum()
            first += len(block)
        return squares.sqrt()

    def _comparable(self, matrix: Matrices) -> tuple[KnowledgeMatrix | Tensor, dict[str, Any]]:
        form: dict[str, Any]
        if isinstance(matrix, KnowledgeMatrix):
            form = {"shape": matrix.shape, "classes": matrix.classes, "rule": matrix.rule}
        else:
            matrix = _array(matrix)
            form = {"shape": tuple(matrix.shape[-2:])}
        has_shape = form["shape"] == self._form.get("shape")
        if self._baseline is not None and isinstance(matrix, KnowledgeMatrix) and has_shape:
            MeasuredFrom.of(matrix).check(self._baseline, ("This matrix is", "the centroids"))
        for key, value in form.items():
            if value != (own := self._form.get(key, value)):
                raise InvalidInput(
                    f"This matrix has {key} {value!r:.60}, and the centroids have {own!r:.60}. "
                    "Compute all matrices with one input size, one list of classes and one rule."
                )
        return matrix, form


def _blocks(matrix: Tensor) -> tuple[Tensor, ...]:
    """Rows in blocks that are small enough to convert to float64."""
    return matrix.split(max(1, _BLOCK // matrix.shape[1]))


def _strict_argmax(sums: Tensor) -> Tensor:
    largest, rows = sums.max(-1)
    return torch.where((sums == largest[..., None]).sum(-1) == 1, rows, -1)


def _array(matrix: Any) -> Tensor:
    if not isinstance(matrix, Tensor | np.ndarray):
        raise InvalidInput(
            f"Expected a KnowledgeMatrix, a tensor or an array, not a {type(matrix).__name__}. "
            "Pass matrices one at a time, or stacked."
        )
    array = matrix.detach() if isinstance(matrix, Tensor) else torch.tensor(matrix.copy())
    if array.ndim not in (2, 3) or not array.numel() or array.is_complex():
        raise InvalidInput(
            f"Expected a real matrix (C, d + 1) or a batch (N, C, d + 1), not shape "
            f"{tuple(array.shape)}. km.matrices returns such a batch."
        )
    if not torch.stack(array.aminmax()).isfinite().all():
        raise InvalidInput("The matrix holds NaN or infinity. Check where it came from.")
    return array


def _labels(matrix: KnowledgeMatrix | Tensor, label: Any) -> list[int]:
    given = class_region(matrix) if label is None else label
    given = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    items = list(given) if isinstance(given, Iterable) else [given]
    if label is None and (None in items or -1 in items):
        raise InvalidInput("A matrix lies on the boundary between two regions. Give its label.")
    count = len(matrix) if isinstance(matrix, Tensor) and matrix.ndim == 3 else 1
    try:
        labels = [operator.index(item) for item in items]
    except TypeError:
        labels = []
    if len(labels) != count:
        raise InvalidInput(f"Give one integer label a matrix, {count} in all, not {label!r:.60}.")
    return labels

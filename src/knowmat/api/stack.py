"""Matrices that differ only in their numbers, names and labels, taken all at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from knowmat.api.columns import HasColumns, grouped_parts
from knowmat.api.groups import Groups
from knowmat.core.given import integer_columns
from knowmat.core.pytorch import widest


class Matrix(HasColumns, Protocol):
    """The part of `KnowledgeMatrix` that a stack and its users read."""

    classes: tuple[int, ...]

    @property
    def has_background(self) -> bool: ...

    def positions(self, classes: Any) -> Tensor: ...

    def rows_at(self, index: Tensor) -> Tensor: ...

    def grouped(self, by: Groups) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Stack:
    """One matrix stays lazy, so it may be of any size. Several are in memory.

    Attributes:
        first: stands for all in everything but their numbers, names and labels.
        places: that of each among the matrices of all the stacks.
        inputs: (n, ...), the `input` of each.
        held: J and c of each, (n, C, d) and (n, C), if there are several.
    """

    first: Matrix
    places: Sequence[int]
    inputs: Tensor
    held: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def of(matrix: Matrix, place: int) -> "Stack":
        return Stack(matrix, [place], matrix.input[None])

    def rows(self, classes: Sequence[int] | None = None, by: Groups | None = None) -> Tensor:
        """`rows(classes)` of each, or those rows of `grouped(by)`, along a first axis."""
        first = self.first
        index = first.positions(classes)
        if self.held is None:
            return (first.rows_at(index) if by is None else first.grouped(by)[index])[None]
        slopes, biases = self.held
        entries = slopes[:, index].mul_(self._x(slopes)[:, None])
        if by is not None:
            labels, names = grouped_parts(by, first)
            sums = entries.new_zeros(*entries.shape[:2], len(names), dtype=widest(entries))
            entries = sums.index_add_(2, labels, entries.to(sums)).to(entries)
        return torch.cat([entries, biases[:, index, None]], 2)

    def _x(self, like: Tensor) -> Tensor:
        """`KnowledgeMatrix.x` of each."""
        first, x = self.first, self.inputs.reshape(len(self.inputs), -1).to(like)
        if first.baseline is None:
            return x
        if first.has_background:
            return torch.ones_like(x)
        change = x - first.baseline.flatten().to(x)
        return change.masked_fill_(integer_columns(first.parts, x[0]), 1)

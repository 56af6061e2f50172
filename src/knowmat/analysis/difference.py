"""The slope columns of Mb − Ma, reached through products and never held whole."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.pytorch import widest

_BLOCK_BYTES = 1 << 28
_TILE_NUMBERS = 1 << 19


@dataclass(frozen=True, eq=False)
class Squares:
    """Sums of squares, in float64.

    Attributes:
        columns: (d,), of each slope column of the difference.
        size: of all the slope columns of Ma, roughly. It says what rounding can explain.
        interval: 95% limits for `columns.sum()`, or None if that is exact.
    """

    columns: Tensor
    size: float
    interval: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class Difference:
    """Jb·diag(y) − Ja·diag(x), of shape (C, d)."""

    a: KnowledgeMatrix
    b: KnowledgeMatrix

    @property
    def block(self) -> int:
        """How many rows to compute at a time. The kernels do best on multiples of 64."""
        fitting = max(1, _BLOCK_BYTES // (self.a.shape[1] * self.a.bias.element_size()))
        return fitting // 64 * 64 or fitting

    def pull(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """u @ difference, (R, d), and the norm of each row of u @ Ja·diag(x)."""
        first, second = _pulled(self.a, u), _pulled(self.b, u)
        return _subtract(second, first), _norms(first)

    def push(self, v: Tensor) -> Tensor:
        """v @ difference.T: (R, d) -> (R, C), in float64 on the CPU."""
        first, second = (m.slope.push(v.to(m.bias) * m.x) for m in (self.a, self.b))
        return second.cpu().double() - first.cpu().double()

    def zeros(self) -> Tensor:
        """An empty sum for `add_squares`, (d,)."""
        return self.a.bias.new_zeros(self.a.shape[1] - 1, dtype=widest(self.a.bias))

    def exact(self) -> Squares:
        columns, size = self.zeros(), 0.0
        heads = self.a.slope.head(), self.b.slope.head()
        if heads[0] is None or heads[1] is None:
            parts = self._by_rows()
        else:
            parts = self._by_angles(heads[0], heads[1])
        for part, norms in parts:
            add_squares(columns, part)
            size += float(norms.square().sum())
            del part
        return Squares(columns, size)

    def _by_rows(self) -> Iterator[tuple[Tensor, Tensor]]:
        for index in torch.arange(self.a.shape[0]).split(self.block):
            first, second = (m.rows_at(index)[:, :-1] for m in (self.a, self.b))
            yield _subtract(second, first), _norms(first)
            del first, second

    def _by_angles(self, head_a: Tensor, head_b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The difference in an orthonormal basis that costs one row for each column of a head.

        Principal vectors p, q of the heads' spans meet only in pairs, at an angle θ. A pair holds
        two rows of the difference: qᵀMb − cos θ·pᵀMa along q, and sin θ·pᵀMa across it.
        """
        p, q, cosines, sines = principal_vectors(head_a, head_b)
        nothing = torch.zeros(0)
        for first in range(0, max(len(p), len(q)), self.block):
            rows = slice(first, first + self.block)
            left, cos, sin = _pulled(self.a, p[rows]), cosines[rows, None], sines[rows, None]
            # Vectors beyond the last pair are at right angles to the whole of the other span.
            pairs, apart = len(cos), sin.nonzero()[:, 0]
            yield left[pairs:], _norms(left)
            for some in apart.split(16):
                part = left[some]
                left[some] = part * cos[some].to(left)
                yield part.mul_(sin[some].to(left)), nothing
            right = _pulled(self.b, q[rows])
            yield right[pairs:], nothing
            yield _subtract(right[:pairs], left[:pairs]), nothing
            del left, right


def principal_vectors(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Orthonormal rows p and q that span two sets of columns, with p·qᵀ diagonal.

    Returns p, q, and the cosines and sines of the angles of the pairs, in float64 on the CPU.
    """
    first, second = first.cpu().double(), second.cpu().double()
    p = torch.linalg.qr(first).Q.T
    if first.equal(second):
        return p, p.clone(), p.new_ones(len(p)), p.new_zeros(len(p))
    q = torch.linalg.qr(second).Q.T
    left, cosines, right = torch.linalg.svd(p @ q.T)
    p, q, pairs = left.T @ p, right @ q, len(cosines)
    across = p[:pairs] - cosines[:, None] * q[:pairs]
    sines = across.norm(dim=1)
    near = int((cosines > 1 - 1e-6).sum())
    if near and sines[:near].max() > 1e-11:
        # Cosines cannot tell small angles apart; sines can (Knyazev and Argentati, 2002).
        turn, sines[:near], _ = torch.linalg.svd(across[:near], full_matrices=False)
        p[:near], q[:near] = turn.T @ p[:near], turn.T @ q[:near]
        cosines[:near] = (1 - sines[:near].square()).sqrt()
    shared = sines < 1e-13
    return p, q, cosines.masked_fill(shared, 1), sines.masked_fill(shared, 0)


def add_squares(total: Tensor, rows: Tensor) -> None:
    """Add each column's sum of squares to `total`, widening only a few rows at a time."""
    for part in rows.split(max(1, _TILE_NUMBERS // rows.shape[1])):
        part = part.to(total)
        if len(part) > 16:
            total += part.square().sum(0)
            continue
        # PyTorch sums down a few long rows fifteen times more slowly than this.
        for row in part:
            total.addcmul_(row, row)


def _pulled(matrix: KnowledgeMatrix, u: Tensor) -> Tensor:
    if not len(u):
        return matrix.logits.new_empty(0, matrix.shape[1] - 1)
    return matrix.slope.pull(u.to(matrix.bias)).mul_(matrix.x)


def _subtract(second: Tensor, first: Tensor) -> Tensor:
    return second.to(first.device, torch.promote_types(first.dtype, second.dtype)).sub_(first)


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).cpu().double()

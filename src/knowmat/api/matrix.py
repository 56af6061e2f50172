"""`KnowledgeMatrix`: the lazy C × (d+1) matrix [J·diag(x) | c]."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from knowmat.api.groups import Groups, group_columns
from knowmat.api.slope import Held, Slope
from knowmat.core.classes import Classes, output_indices
from knowmat.core.errors import InvalidInput
from knowmat.core.memory import allocate
from knowmat.core.pytorch import widest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BLOCK_BYTES = 1 << 28
_WAYS_OUT = (
    "Choose rows with classes=[...] or classes='top5', sum columns with M.grouped(...), use the "
    "products M @ v and u @ M, or stream the matrix to disk with M.save(path)."
)


class KnowledgeMatrix:
    """A model's knowledge matrix at one input. Made by `matrix`, `load` and `open_store`.

    Attributes:
        input: x, in the shape that the model took. Columns follow `input.flatten()`.
        logits: (C,), the model's own outputs for `classes`. Each row sums to its logit.
        bias: (C,), the last column.
        classes: the output index of each row.
        rule: "chord" or "tangent".
        provenance: where the matrix came from, as JSON values. Saved with it.
    """

    # Makes `ndarray @ M` call `__rmatmul__`; NumPy would otherwise build the whole matrix.
    __array_priority__ = 1000

    def __init__(
        self,
        slope: Slope,
        input: Tensor,
        logits: Tensor,
        bias: Tensor,
        classes: Sequence[int],
        rule: str,
        not_germ: str | None = None,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        self._slope = slope
        self._not_germ = not_germ
        self.input = input
        self.logits = logits
        self.bias = bias
        self.classes = tuple(classes)
        self.rule = rule
        self.provenance = dict(provenance or {})

    @property
    def shape(self) -> tuple[int, int]:
        """(C, d + 1)."""
        return len(self.classes), self.input.numel() + 1

    @property
    def residual(self) -> float | None:
        """Largest row-sum error so far, relative to the largest logit; None before any row."""
        return self._slope.residual

    @property
    def is_germ(self) -> bool:
        """Whether J is the Jacobian at x. If not, `repr` says why."""
        return self._not_germ is None

    def dense(self) -> Tensor:
        """The whole matrix, (C, d + 1)."""
        return rows_at(self, torch.arange(self.shape[0]))

    def rows(self, classes: Classes) -> Tensor:
        """The rows of these output indices, (len(classes), d + 1)."""
        return rows_at(self, row_positions(self, classes))

    def effective(self) -> Tensor:
        """[J | c], (C, d + 1): the matrix before its columns are scaled by the input."""
        return rows_at(self, torch.arange(self.shape[0]), effective=True)

    def centered(self) -> Tensor:
        """The matrix less its mean row, (C, d + 1)."""
        matrix = self.dense()
        return matrix.sub_(matrix.mean(0))

    def grouped(self, by: Groups, *, patch: int = 16) -> Tensor:
        """Sums of columns, (C, G + 1), with the bias column last, so rows keep their sums.

        Args:
            by: "pixel" (over channels), "patch" (squares of side `patch`, row by row), "token"
                (over the last axis), or integer labels 0..G-1 that broadcast against the input.
        """
        labels, count = group_columns(by, self.input, patch)
        out = allocate((self.shape[0], count + 1), self.bias, "Choose fewer classes or groups.")
        out[:, -1] = self.bias
        head, x = self._slope.head(), flat_input(self)
        sums = out[:, :-1] if head is None else out.new_empty(head.shape[1], count)
        first = 0
        for block in self._slope.body():
            for part in block.split(16):
                total = part.new_zeros(len(part), count, dtype=widest(part))
                total.index_add_(1, labels, (part * x).to(total.dtype))
                sums[first : first + len(part)] = total
                first += len(part)
        if head is not None:
            out[:, :-1] = head @ sums
        return out

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the matrix to one file, atomically. `knowmat.load` reads it with no model."""
        from knowmat.store.matrix_file import save

        save(self, path)

    def plot(
        self,
        classes: Classes | str | None = None,
        *,
        against: int | None = None,
        names: Sequence[str] | Mapping[int, str] | None = None,
        labels: Sequence[str] | None = None,
        patch: int | None = None,
    ) -> "Figure":
        """Draw chosen rows as heat maps, tokens or bars; by default those of the top logits.

        Args:
            against: a class whose row is subtracted from each.
            names: the names of the classes.
            labels: the tokens of a text, or the names of a table's columns.
            patch: the side of the squares that an image is summed over.
        """
        from knowmat.report.plot import plot_matrix

        return plot_matrix(self, classes, against=against, names=names, labels=labels, patch=patch)

    def __matmul__(self, other: Any) -> Any:
        v = self._operand(other, "M @ v", 0, self.shape[1])
        columns = v.reshape(len(v), -1).T
        out = self._slope.push(columns[:, :-1] * flat_input(self)) + columns[:, -1:] * self.bias
        return _like(other, out.T.reshape(-1, *v.shape[1:]))

    def __rmatmul__(self, other: Any) -> Any:
        u = self._operand(other, "u @ M", -1, self.shape[0])
        rows = u.reshape(-1, u.shape[-1])
        out = torch.cat(
            [self._slope.pull(rows).mul_(flat_input(self)), rows @ self.bias[:, None]], 1
        )
        return _like(other, out.reshape(*u.shape[:-1], -1))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dense().cpu().numpy(), dtype)

    def __repr__(self) -> str:
        germ = "the germ" if self.is_germ else f"not the germ: {self._not_germ}"
        residual = "" if self.residual is None else f", residual {self.residual:.1e}"
        rows, columns = self.shape
        return f"<KnowledgeMatrix {rows} × {columns}, rule={self.rule!r}{residual}, {germ}>"

    def _repr_html_(self) -> str:
        from knowmat.report.notebook import matrix_html

        return matrix_html(self)

    def _operand(self, other: Any, product: str, axis: int, size: int) -> Tensor:
        tensor = other.detach() if isinstance(other, Tensor) else torch.tensor(np.array(other))
        if tensor.ndim not in (1, 2) or tensor.shape[axis] != size or not tensor.numel():
            raise InvalidInput(
                f"{product} with M of shape {self.shape} needs a vector of {size} numbers or a "
                f"matrix of such vectors, not shape {tuple(tensor.shape)}. The last column of M "
                "is the bias column."
            )
        if tensor.is_complex() or not tensor.isfinite().all():
            raise InvalidInput(f"{product} needs real, finite numbers; check the operand.")
        return tensor.to(self.bias)


def _like(operand: Any, result: Tensor) -> Any:
    return result if isinstance(operand, Tensor) else result.cpu().numpy()


# The internal interface: what knowmat's other packages may ask of a matrix, beyond what users can.


def slope_of(matrix: KnowledgeMatrix) -> Slope:
    return matrix._slope


def why_not_germ(matrix: KnowledgeMatrix) -> str | None:
    return matrix._not_germ


def flat_input(matrix: KnowledgeMatrix) -> Tensor:
    """x as a vector, in the matrix's dtype."""
    return matrix.input.flatten().to(matrix.bias.dtype)


def rows_at(matrix: KnowledgeMatrix, index: Tensor, effective: bool = False) -> Tensor:
    """The rows in these positions, of M or of [J | c]."""
    out = allocate((len(index), matrix.shape[1]), matrix.bias, _WAYS_OUT)
    index = index.to(out.device)
    matrix._slope.rows(index, out[:, :-1], None if effective else flat_input(matrix))
    out[:, -1] = matrix.bias[index]
    return out


def row_blocks(matrix: KnowledgeMatrix, effective: bool = False) -> Iterator[Tensor]:
    """The matrix from top to bottom, in blocks of bounded size."""
    step = max(1, _BLOCK_BYTES // (matrix.shape[1] * matrix.bias.element_size()))
    for index in torch.arange(matrix.shape[0]).split(step):
        yield rows_at(matrix, index, effective)


def row_positions(matrix: KnowledgeMatrix, classes: Classes) -> Tensor:
    """Which row each of these outputs has."""
    position = {output: row for row, output in enumerate(matrix.classes)}
    wanted = output_indices(classes)
    if missing := [output for output in wanted if output not in position]:
        held = ", ".join(map(str, matrix.classes[:8])) + (", ..." if len(position) > 8 else "")
        raise InvalidInput(
            f"This matrix has no row for output {missing[0]}; it holds {len(position)} rows, "
            f"for outputs {held}. Choose among M.classes, or compute it with other classes."
        )
    return torch.tensor([position[output] for output in wanted])


def hold_in_memory(matrix: KnowledgeMatrix) -> None:
    """Compute every row now, and let go of the model."""
    if not isinstance(matrix._slope, Held):
        matrix._slope = Held(matrix.effective()[:, :-1], matrix.residual)

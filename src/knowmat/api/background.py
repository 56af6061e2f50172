"""The slope block of a matrix that is the mean over a background of baselines."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.api.batch import Batch
from knowmat.contract.traced import Traced
from knowmat.core.errors import InvalidInput
from knowmat.core.memory import allocate
from knowmat.inside.mean import averaged
from knowmat.trace.result import Trace

_BLOCK_BYTES = 1 << 26
_FEW_ROWS = 32


@dataclass(frozen=True, eq=False)
class Background:
    """The baselines after the first. They are recorded anew for each use, so none is kept.

    Attributes:
        together: the mean rows of some outputs, in batches, where the input allows that. It also
            takes the back end and `max_memory`.
    """

    others: Callable[[], Iterator[Trace]]
    together: Callable[[list[int], str, int | None], Batch] | None = None


class MeanSlope:
    """A `Slope` that holds the matrix's entries, since each baseline has its own x − b."""

    def __init__(self, first: Traced, background: Background) -> None:
        self._first, self._background = first, background
        self._x, self._count = first.check.x[0], len(first.classes)
        self._bias = self._x.new_full((self._count,), torch.nan)
        self._whole: Tensor | None = None
        self.residual: float | None = None

    def __deepcopy__(self, memo: object) -> "MeanSlope":
        return self

    def recordings(self) -> Iterator[Traced]:
        first = self._first
        yield first
        self._note(first.residual)
        for frozen in self._background.others():
            traced = Traced(frozen, first.classes, first.backend, first.max_memory)
            self._check_unchanged(traced.check.logits[0], slice(None))
            yield traced
            self._note(traced.residual)

    def row_biases(self, index: Tensor | slice) -> Tensor:
        if self._bias[index].isnan().any() and self._few_rows() is None:
            self._bias = averaged(traced.bias()[0] for traced in self.recordings())
        return self._bias[index].clone()

    def head(self) -> None:
        return None

    def body(self) -> Iterator[Tensor]:
        for index in torch.arange(self._count).split(max(1, _BLOCK_BYTES // self._x.nbytes)):
            block = self._room(len(index))
            self.rows(index.to(self._x.device), block)
            yield block

    def rows(self, index: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
        out.copy_(self._mean_rows(index) if self._whole is None else self._whole[index])
        is_small = out.nbytes <= _BLOCK_BYTES
        if self._whole is None and is_small and index.tolist() == list(range(self._count)):
            self._whole = out.clone()
        if scale is not None:
            out.mul_(scale)

    def pull(self, u: Tensor) -> Tensor:
        if (whole := self._few_rows()) is not None:
            return u @ whole
        return averaged(traced.pull(u) * traced.check.x for traced in self.recordings())

    def push(self, v: Tensor) -> Tensor:
        if (whole := self._few_rows()) is not None:
            return v @ whole.T
        return averaged(traced.push(v * traced.check.x) for traced in self.recordings())

    def _few_rows(self) -> Tensor | None:
        """All rows, if they are there already or cost little more than the recordings do."""
        is_small = self._count * self._x.nbytes <= _BLOCK_BYTES
        if self._whole is None and is_small and self._count <= _FEW_ROWS:
            self._whole = self._mean_rows(torch.arange(self._count, device=self._x.device))
        return self._whole

    def _mean_rows(self, index: Tensor) -> Tensor:
        first, together = self._first, self._background.together
        if together is None:
            rows = averaged(self._rows_of(traced, index) for traced in self.recordings())
        else:
            classes = [first.classes[row] for row in index.tolist()]
            done = together(classes, first.backend, first.max_memory)
            with first.computing():
                self._check_unchanged(done.logits[0], index)
            self._note(float(done.residuals[0]))
            rows = done.matrices[0]
        # Not in place, since it may have been made in inference mode.
        found = self._bias.index_copy(0, index, rows[:, -1])
        self._bias = found.where(self._bias.isnan(), self._bias)
        return rows[:, :-1]

    def _rows_of(self, traced: Traced, index: Tensor) -> Tensor:
        rows = self._room(len(index), more=1)
        traced.rows(index, rows[:, :-1], traced.check.x[0])
        rows[:, -1] = traced.row_biases(index)
        return rows

    def _room(self, rows: int, more: int = 0) -> Tensor:
        return allocate((rows, len(self._x) + more), self._x, "Choose fewer classes.")

    def _check_unchanged(self, logits: Tensor, index: Tensor | slice) -> None:
        """A model can change in other ways than its weights, as by a hook."""
        check, eps = self._first.check, self._first.trace.eps
        if (logits - check.logits[0, index]).abs().max() > eps**0.5 * check.largest:
            raise InvalidInput(
                "The model has changed since this matrix was made, and a background's rows are "
                "computed on demand. Call knowmat.matrix again."
            )

    def _note(self, residual: float | None) -> None:
        if residual is not None:
            self.residual = max(residual, self.residual or 0.0)

"""The slope block of a traced model: chooses the back end, and checks the rows that it gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from knowmat.contract.backends import dense
from knowmat.contract.backends.dense import Seeds
from knowmat.contract.budget import Budget
from knowmat.contract.check import Check
from knowmat.contract.fingerprint import fingerprint
from knowmat.contract.plan import Plan
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.memory import allocate, readable
from knowmat.core.pytorch import exact
from knowmat.quiver import Gather, Quiver, View
from knowmat.trace.freeze import Trace

if TYPE_CHECKING:
    from knowmat.contract.backends.live.program import Program

# Below these the dense back end finishes before the kernels have loaded, or their lanes are empty.
LIVE_WORK = 2e10
_LIVE_ROWS = 8
_BLOCK_BYTES = 1 << 28


class Traced:
    """A `Slope` computed on demand, for one sample or for a batch of independent ones.

    Args:
        samples: how many samples the traced input holds. Only `fill` serves more than one.
        repeats: how many such batches the caller has, which counts towards the choice of back end.
    """

    def __init__(
        self,
        trace: Trace,
        classes: list[int],
        backend: str,
        max_memory: int | None,
        samples: int = 1,
        repeats: float = 1,
    ) -> None:
        self.trace, self._backend, self._repeats = trace, backend, repeats
        self._device = trace.x.device
        self._program: tuple[Quiver, Program] | None = None
        self.fingerprint = fingerprint(trace.weights)
        with exact(self._device):
            logits = trace.output.reshape(samples, -1)
            quiver = trace.quiver.then(View.reshape(tuple(trace.output.shape), tuple(logits.shape)))
            if classes != list(range(logits.shape[1])):
                index = torch.arange(logits.numel(), device=self._device).view(logits.shape)
                index, logits = index[:, classes], logits[:, classes]
                quiver = quiver.then(Gather(quiver.shapes[-1], tuple(index.shape), index))
            self.quiver = quiver
            self._budget = Budget(quiver, trace.x, max_memory)
            self._plan = Plan(quiver, trace.x)
            self.check = Check(trace, quiver, logits)

    def __deepcopy__(self, memo: object) -> "Traced":
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidInput(
            "A lazy matrix refers to its model's weights, and cannot be pickled. Use M.save(path), "
            "or pickle M.dense()."
        )

    @property
    def residual(self) -> float | None:
        return None if self.check.residuals is None else float(self.check.residuals.max())

    def head(self) -> Tensor | None:
        with self._computing():
            return None if self._plan.cut is None else self._plan.cut.head

    def body(self) -> Iterator[Tensor]:
        with self._computing():
            cut, x = self._plan.cut, self.check.x
        count = self.quiver.shapes[-1][1] if cut is None else cut.width
        fitting = max(1, min(_BLOCK_BYTES, self._budget.available() // 4) // x.nbytes)
        sums = []
        for index in torch.arange(count, device=self._device).split(fitting // 64 * 64 or fitting):
            with self._computing():
                block = allocate((1, len(index), x.shape[1]), x, "Set a lower max_memory.")
                if cut is None:
                    self._fill(index, block, None)
                else:
                    live = self._pull(cut.body, self._basis(cut.body, index), block, count)
                    sums.append(self._measure(block, None, live))
                    # Before the last block leaves, since a caller need not ask for more.
                    if index[-1] == count - 1:
                        self._check_factors(cut.head, torch.cat(sums, 2))
            yield block[0]

    def rows(self, index: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
        self.fill(index, out[None], None if scale is None else scale[None])

    def fill(self, index: Tensor, out: Tensor, scale: Tensor | None) -> None:
        """`rows` for every sample: `out` is (samples, len(index), d) and `scale` (samples, d)."""
        with self._computing():
            self._fill(index, out, scale)

    def pull(self, u: Tensor) -> Tensor:
        with self._computing():
            u, x = u.clone(), self.check.x
            out = allocate((1, len(u), x.shape[1]), x, "Multiply by fewer vectors at a time.")
            live = self._pull(self.quiver, lambda first, end: u[first:end, None], out, len(u))
            self.check.products(self._measure(out, None, live), u)
            return out[0]

    def push(self, v: Tensor) -> Tensor:
        with self._computing():
            return dense.push_rows(self.quiver, v, self._budget.available())

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with exact(self._device):
            if fingerprint(self.trace.weights) != self.fingerprint:
                raise InvalidInput(
                    "The model's weights have changed since this matrix was made, and its rows are "
                    "computed on demand. Call knowmat.matrix again. To keep a matrix across "
                    "training steps, save it first or make it from copy.deepcopy(model)."
                )
            yield

    def _fill(self, index: Tensor, out: Tensor, scale: Tensor | None) -> None:
        cut = self._plan.cut_for(len(index), self._is_live(len(index)), self._budget.available())
        if cut is None:
            live = self._pull(self.quiver, self._basis(self.quiver, index), out, len(index))
        else:
            # The right factor is built in the result's first rows, and multiplied out in place.
            seeds = self._basis(cut.body, torch.arange(cut.width, device=self._device))
            live = self._pull(cut.body, seeds, out[:, : cut.width], len(index))
            if live:
                from knowmat.contract.backends.live import finish

                finish.expand_in_place(cut.head[index], out[0])
            else:
                dense.expand_in_place(cut.head[index], out[0], self._budget.available())
        self.check.rows(self._measure(out, scale, live), index)

    def _pull(self, quiver: Quiver, seeds: Seeds, out: Tensor, rows: int) -> bool:
        """Fill `out` as part of a job of `rows` rows. Returns whether the live kernels did it."""
        if self._is_live(rows):
            from knowmat.contract.backends.live.planner import compile_program

            budget = self._budget.available()
            if self._program is None or self._program[0] is not quiver:
                self._program = None
                program = compile_program(quiver, self._plan.masks_of(quiver), budget)
                self._program = None if program is None else (quiver, program)
                budget = self._budget.available()
            if self._program is not None and self._program[1].run(seeds, out, budget):
                return True
            self._program = None
            if self._backend == "live":
                raise TooLarge(
                    f"The live back end does not fit in {readable(budget)} of working memory for "
                    'this model. Raise max_memory, or use backend="auto".'
                )
        self._budget.pull_rows(quiver, seeds, out)
        return False

    def _is_live(self, rows: int) -> bool:
        if self._backend != "auto":
            return self._backend == "live"
        work = rows * self.quiver.cost
        return (
            self._device.type == "cpu"
            and self.trace.x.dtype == torch.float32
            and rows >= _LIVE_ROWS
            and work * self._repeats >= LIVE_WORK
            and work >= self._plan.planning_cost
        )

    def _measure(self, rows: Tensor, scale: Tensor | None, live: bool) -> Tensor:
        measure = dense.measure_and_scale
        if live:
            from knowmat.contract.backends.live.finish import measure_and_scale as measure
        return measure(rows, self.check.x, self.check.probe, scale)

    def _check_factors(self, head: Tensor, sums: Tensor) -> None:
        factors = torch.stack([head, head.abs()] * 2)
        self.check.rows(sums @ factors.mT, torch.arange(len(head), device=self._device))

    def _basis(self, quiver: Quiver, index: Tensor) -> Seeds:
        shape = quiver.shapes[-1]

        def seeds(first: int, end: int) -> Tensor:
            hot = self.check.x.new_zeros(end - first, shape[-1]).scatter_(
                1, index[first:end, None], 1
            )
            return hot if len(shape) == 1 else hot[:, None].expand(-1, *shape)

        return seeds

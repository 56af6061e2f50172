"""The slope block of a traced model: chooses the back end and the cut, and checks what they give."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from knowmat._errors import InvalidInput, TooLarge
from knowmat._memory import allocate, free_memory, readable
from knowmat._torch import exact
from knowmat.contract import dense, plan
from knowmat.contract.check import Check
from knowmat.contract.dense import Seeds
from knowmat.contract.fingerprint import fingerprint
from knowmat.quiver import Gather, Quiver, Scale, View
from knowmat.trace.freeze import Trace

if TYPE_CHECKING:
    from knowmat.contract.live.program import Program

# Below these the dense back end finishes before the kernels have loaded, or their lanes are empty.
LIVE_WORK = 2e10
_LIVE_ROWS = 8
_BLOCK_BYTES = 1 << 28
_DEFAULT_CPU_BUDGET = 1 << 30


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
        self.trace, self._backend, self._max_memory = trace, backend, max_memory
        self._repeats = repeats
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
            self._budget()
            self.check = Check(trace, quiver, logits)

    @property
    def residual(self) -> float | None:
        return None if self.check.residuals is None else float(self.check.residuals.max())

    def head(self) -> Tensor | None:
        with self._computing():
            return None if self._cut is None else self._head

    def body(self) -> Iterator[Tensor]:
        head, x = self.head(), self.check.x
        count = self.quiver.shapes[-1][1] if head is None else head.shape[1]
        room = min(_BLOCK_BYTES, self._budget() // 4)
        fitting = max(1, room // (x.numel() * x.element_size()))
        sums = []
        for index in torch.arange(count, device=self._device).split(fitting // 64 * 64 or fitting):
            with self._computing():
                block = allocate((1, len(index), x.shape[1]), x, "Set a lower max_memory.")
                if head is None or self._cut is None:
                    self._fill(index, block, None)
                else:
                    live = self._pull(
                        self._cut.body, self._basis(self._cut.body, index), block, count
                    )
                    sums.append(self._measure(block, None, live))
                    if index[-1] == count - 1:
                        self._check_factors(head, torch.cat(sums, 2))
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
            return self._pushed(self.quiver, v.reshape(len(v), *self.quiver.shapes[0]))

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
        cut = self._cut if self._cut_pays(len(index)) else None
        if cut is None:
            live = self._pull(self.quiver, self._basis(self.quiver, index), out, len(index))
        else:
            # The right factor is built in the result's first rows, and multiplied out in place.
            seeds = self._basis(cut.body, torch.arange(cut.width, device=self._device))
            live = self._pull(cut.body, seeds, out[:, : cut.width], len(index))
            if live:
                from knowmat.contract.live import finish

                finish.expand_in_place(self._head[index], out[0])
            else:
                dense.expand_in_place(self._head[index], out[0], self._budget())
        self.check.rows(self._measure(out, scale, live), index)

    def _pull(self, quiver: Quiver, seeds: Seeds, out: Tensor, rows: int) -> bool:
        """Fill `out` as part of a job of `rows` rows. Returns whether the live kernels did it."""
        budget = self._budget()
        if self._is_live(rows):
            from knowmat.contract.live.planner import compile_program

            if self._program is None or self._program[0] is not quiver:
                self._program = None
                masks = self._masks if quiver is self.quiver else self._body_masks(quiver)
                program = compile_program(quiver, masks, budget)
                self._program = None if program is None else (quiver, program)
            if self._program is not None and self._program[1].run(seeds, out, budget):
                return True
            self._program = None
            if self._backend == "live":
                raise TooLarge(
                    f"The live back end does not fit in {readable(budget)} of working memory for "
                    'this model. Raise max_memory, or use backend="auto".'
                )
        dense.pull_rows(quiver, seeds, out, budget)
        return False

    def _is_live(self, rows: int) -> bool:
        if self._backend != "auto":
            return self._backend == "live"
        suits = self._device.type == "cpu" and self.trace.x.dtype == torch.float32
        return suits and rows >= _LIVE_ROWS and rows * self.quiver.cost * self._repeats >= LIVE_WORK

    def _measure(self, rows: Tensor, scale: Tensor | None, live: bool) -> Tensor:
        measure = dense.measure_and_scale
        if live:
            from knowmat.contract.live.finish import measure_and_scale as measure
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

    def _pushed(self, quiver: Quiver, stack: Tensor) -> Tensor:
        step = dense.block_rows(quiver, stack, self._budget())
        return torch.cat([quiver.push(part).flatten(1) for part in stack.split(step)])

    def _budget(self) -> int:
        """Bytes of working memory, beside the frozen slopes and the result."""
        if self._max_memory is None:
            needed = 4 * self._row_bytes
            if self._device.type == "cpu" and self.quiver.cost < 1e8:
                return max(needed, _DEFAULT_CPU_BUDGET // 4)
            free = free_memory(self._device) // 2
            return (
                free
                if self._device.type != "cpu"
                else min(free, max(_DEFAULT_CPU_BUDGET, 32 * needed))
            )
        if self._max_memory < self._frozen_bytes + self._row_bytes:
            raise TooLarge(
                f"max_memory is {self._max_memory:,} bytes, and one row of this model needs "
                f"{readable(self._frozen_bytes + self._row_bytes)}. Raise it, or use a smaller input."
            )
        return self._max_memory - self._frozen_bytes

    @cached_property
    def _row_bytes(self) -> int:
        return dense.row_bytes(self.quiver, self.trace.x.element_size())

    @cached_property
    def _frozen_bytes(self) -> int:
        arrows = [edge.arrow for edge in self.quiver.edges]
        tensors = [a.factor for a in arrows if isinstance(a, Scale)]
        tensors += [a.index for a in arrows if isinstance(a, Gather)]
        return sum(t.nbytes for t in (*tensors, *self.quiver.biases.values()))

    @cached_property
    def _masks(self) -> plan.Masks:
        return plan.reached(self.quiver, self._device)

    def _body_masks(self, body: Quiver) -> plan.Masks:
        """The body shares its vertices with the whole quiver, up to those that gather the cut."""
        shared = len(body.shapes) - 1 - len(body.incoming[-1])
        return self._masks[:shared] + [None] * (len(body.shapes) - shared)

    @cached_property
    def _counts(self) -> list[int]:
        return plan.live_counts(self.quiver, self._masks)

    @cached_property
    def _cut(self) -> plan.Cut | None:
        """The narrowest cut, if two factors through it are smaller than J."""
        (samples, rows), width = self.quiver.shapes[-1], self.check.x.shape[1]
        if samples > 1:
            return None
        below = rows * width / (rows + width)
        return plan.narrowest_cut(self.quiver, self._masks, self._counts, below, self._device)

    @cached_property
    def _head(self) -> Tensor:
        assert self._cut is not None
        identity = torch.eye(self._cut.width, dtype=self.trace.x.dtype, device=self._device)
        return self._pushed(self._cut.tail, identity).T.contiguous()

    def _cut_pays(self, rows: int) -> bool:
        if rows <= 16 or self._cut is None or self._cut.width >= rows:
            return False
        cut, whole = self._cut, float(self.quiver.cost)
        if 2 * cut.width * self.quiver.shapes[-1][1] * self.check.x.element_size() > self._budget():
            return False
        body = whole - cut.tail.cost
        if self._is_live(rows):
            whole = body = plan.live_cost(self.quiver, self._counts)
        return cut.width * (body + cut.tail.cost + rows * self.check.x.numel()) < rows * whole

"""A planned contraction, and the loop that runs it on one block of rows after another."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.contract.backends.dense import Seeds
from knowmat.contract.backends.live import kernels
from knowmat.contract.backends.live.threads import Threads
from knowmat.contract.backends.live.tile import GRAIN, WIDEST
from knowmat.quiver import Arrow

NO_FLOATS = np.empty(0, np.float32)
NO_LINES = np.empty(0, np.int32)


@dataclass(eq=False)
class Step:
    """Fills the `count` lines from `first`.

    Attributes:
        scales: a factor for each line, which a later arrow may fold in; empty for none.
        read: another step already uses these lines as they are.
    """

    first: int
    count: int
    scales: np.ndarray = field(default_factory=lambda: NO_FLOATS, init=False)
    read: bool = field(default=False, init=False)

    def run(self, arena: Tensor, threads: Threads) -> None:
        raise NotImplementedError

    def store(self, arena: Tensor, stack: Tensor) -> None:
        """Write dense rows, (R, *shape), to the lines."""
        lines = arena[self.first : self.first + self.count]
        lines[:, : len(stack)] = stack.reshape(len(stack), -1).T
        lines[:, len(stack) :] = 0
        if len(self.scales):
            lines *= torch.from_numpy(self.scales)[:, None]


@dataclass(eq=False)
class StencilStep(Step):
    targets: tuple[np.ndarray, ...]
    sources: tuple[Any, ...]
    work: int

    def run(self, arena: Tensor, threads: Threads) -> None:
        where = arena.data_ptr(), arena.shape[1], self.first
        args = (*where, *self.targets, self.scales, *self.sources)
        threads.run(kernels.stencil, self.work * arena.shape[1], *args)


@dataclass(eq=False)
class SumStep(Step):
    starts: np.ndarray
    lines: np.ndarray
    factors: np.ndarray

    def run(self, arena: Tensor, threads: Threads) -> None:
        where = arena.data_ptr(), arena.shape[1], self.first
        args = (*where, self.starts, self.lines, self.factors, self.scales)
        threads.run(kernels.sums, 20 * len(self.lines) * arena.shape[1], *args)


@dataclass(eq=False)
class DenseStep(Step):
    """An arrow with no kernel runs in PyTorch, and the rest of the network stays live."""

    arrow: Arrow
    lines: np.ndarray

    def run(self, arena: Tensor, threads: Threads) -> None:
        stack = arena.new_empty(1, arena.shape[1], self.lines.size)
        _emit(arena, self.lines, stack, threads)
        self.store(arena, self.arrow.pull(stack.view(-1, *self.arrow.target)))


@dataclass(frozen=True, eq=False)
class Program:
    """Steps over an arena of `lines` lines.

    Attributes:
        seed: holds the output vertex.
        result: the line of each input unit at the end.
        size: bytes of lists and packed weights.
    """

    seed: Step
    steps: list[Step]
    result: np.ndarray
    lines: int
    size: int

    def run(self, seeds: Seeds, out: Tensor, budget: int) -> bool:
        """Fill `out`, (samples, rows, d). Returns False if no block fits in `budget` bytes."""
        dense = [s.count + s.lines.size for s in self.steps if isinstance(s, DenseStep)]
        floats = self.lines + 2 * max([self.seed.count, *dense])
        widest = min(WIDEST, (budget - self.size) // (4 * floats)) // GRAIN
        if widest < 1:
            return False
        count = out.shape[1]
        grains = math.ceil(count / GRAIN)
        blocks = math.ceil(grains / widest)
        edges = [GRAIN * (grains * block // blocks) for block in range(blocks + 1)]
        memory = _aligned(self.lines * GRAIN * math.ceil(grains / blocks))
        with Threads() as threads:
            for first, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                arena = memory[: self.lines * (end - first)].view(self.lines, -1)
                arena[0] = 0
                self.seed.store(arena, seeds(first, min(end, count)))
                for step in self.steps:
                    step.run(arena, threads)
                _emit(arena, self.result, out[:, first:end], threads)
        return True


def _emit(arena: Tensor, lines: np.ndarray, out: Tensor, threads: Threads) -> None:
    assert out.dtype == torch.float32 and (out.stride(2) == 1 or out.shape[2] == 1)
    args = arena.data_ptr(), arena.shape[1], lines.reshape(out.shape[0], out.shape[2]), out.shape[1]
    place = out.data_ptr(), 4 * out.stride(0), 4 * out.stride(1)
    threads.run(kernels.emit, 40 * out.numel(), *args, *place)


def _aligned(count: int) -> Tensor:
    """Floats that start on a cache line, from NumPy, which asks for huge pages."""
    raw = np.empty(count + 16, np.float32)
    return torch.from_numpy(raw[-raw.ctypes.data % 64 // 4 :][:count])

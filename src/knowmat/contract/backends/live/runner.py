"""Runs a program with the CPU's kernels."""

import torch
from torch import Tensor

from knowmat.contract.backends.interface import Seeds
from knowmat.contract.backends.live import kernels
from knowmat.contract.backends.live.stencil import stencil
from knowmat.contract.backends.live.threads import Threads, aligned, touch
from knowmat.contract.backends.live.tile import GRAIN, WIDEST
from knowmat.contract.live_plan import arena as blocks
from knowmat.contract.live_plan.steps import Array, Program, StencilStep, Step, SumStep


def run(program: Program, seeds: Seeds, out: Tensor, budget: int) -> None:
    touch(out)
    with Threads() as threads:
        blocks.run(program, _Kernels(threads), seeds, out, budget)


class _Kernels:
    grain, widest = GRAIN, WIDEST

    def __init__(self, threads: Threads) -> None:
        self._threads = threads

    def allocate(self, count: int) -> Tensor:
        return torch.from_numpy(aligned(count))

    def stencil(self, step: StencilStep, arena: Tensor) -> None:
        lists = step.targets, step.sources, step.taps, step.source_positions, step.batch
        work = step.work * arena.shape[1]
        self._threads.run(stencil, work, _where(step, arena), *lists, step.weights)

    def sums(self, step: SumStep, arena: Tensor) -> None:
        work, lists = 20 * len(step.lines) * arena.shape[1], (step.starts, step.lines, step.factors)
        self._threads.run(kernels.sums, work, _where(step, arena), *lists)

    def emit(self, arena: Tensor, lines: Array, out: Tensor) -> None:
        assert out.dtype == torch.float32 and (out.stride(2) == 1 or out.shape[2] == 1)
        samples, rows, width = out.shape
        arguments = arena.data_ptr(), arena.shape[1], lines.reshape(samples, width), rows
        place = out.data_ptr(), 4 * out.stride(0), 4 * out.stride(1)
        self._threads.run(kernels.emit, 40 * out.numel(), *arguments, place)


def _where(step: Step, arena: Tensor) -> tuple[int, int, int, Array]:
    return arena.data_ptr(), arena.shape[1], step.first, step.scales

"""Runs a program with the kernels, on one block of rows after another."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from knowmat.contract.backends.interface import Seeds
from knowmat.contract.backends.live import kernels
from knowmat.contract.backends.live.threads import Threads
from knowmat.contract.backends.live.tile import GRAIN, WIDEST
from knowmat.contract.live_plan.planner import DoesNotFit
from knowmat.contract.live_plan.steps import DenseStep, Program, StencilStep, Step, SumStep


def run(program: Program, seeds: Seeds, out: Tensor, budget: int) -> None:
    """Fill `out`, (samples, rows, d). Raises `DoesNotFit` if no block fits in `budget` bytes."""
    dense = [step.count + step.lines.size for step in program.steps if isinstance(step, DenseStep)]
    row_bytes = 4 * (program.lines + 2 * max([program.seed.count, *dense]))
    most_grains = min(WIDEST, (budget - program.size) // row_bytes) // GRAIN
    if most_grains < 1:
        raise DoesNotFit
    grains = math.ceil(out.shape[1] / GRAIN)
    blocks = math.ceil(grains / most_grains)
    memory = _aligned(program.lines * GRAIN * math.ceil(grains / blocks))
    with Threads() as threads:
        for first, end in pairwise(GRAIN * (grains * b // blocks) for b in range(blocks + 1)):
            arena = memory[: program.lines * (end - first)].view(program.lines, -1)
            arena[0] = 0
            _store(program.seed, arena, seeds(first, min(end, out.shape[1])))
            for step in program.steps:
                _run_step(step, arena, threads)
            _emit(arena, program.result, out[:, first:end], threads)


def _run_step(step: Step, arena: Tensor, threads: Threads) -> None:
    width = arena.shape[1]
    where = arena.data_ptr(), width, step.first, step.scales
    if isinstance(step, StencilStep):
        lists = step.targets, step.sources, step.taps, step.source_positions, step.batch
        threads.run(kernels.stencil, step.work * width, where, *lists, step.weights)
    elif isinstance(step, SumStep):
        work = 20 * len(step.lines) * width
        threads.run(kernels.sums, work, where, step.starts, step.lines, step.factors)
    else:
        assert isinstance(step, DenseStep)
        stack = arena.new_empty(1, width, step.lines.size)
        _emit(arena, step.lines, stack, threads)
        _store(step, arena, step.arrow.pull(stack.view(-1, *step.arrow.target)))


def _store(step: Step, arena: Tensor, stack: Tensor) -> None:
    """Write dense rows, (R, *shape), to the step's lines."""
    lines = arena[step.first : step.first + step.count]
    lines[:, : len(stack)] = stack.reshape(len(stack), -1).T
    lines[:, len(stack) :] = 0
    if len(step.scales):
        lines *= torch.from_numpy(step.scales)[:, None]


def _emit(arena: Tensor, lines: np.ndarray, out: Tensor, threads: Threads) -> None:
    assert out.dtype == torch.float32 and (out.stride(2) == 1 or out.shape[2] == 1)
    args = arena.data_ptr(), arena.shape[1], lines.reshape(out.shape[0], out.shape[2]), out.shape[1]
    place = out.data_ptr(), 4 * out.stride(0), 4 * out.stride(1)
    threads.run(kernels.emit, 40 * out.numel(), *args, place)


def _aligned(count: int) -> Tensor:
    """Floats that start on a cache line, from NumPy, which asks for huge pages."""
    raw = np.empty(count + 16, np.float32)
    skip = (-raw.ctypes.data % 64) // 4
    return torch.from_numpy(raw[skip : skip + count])

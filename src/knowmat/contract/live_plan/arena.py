"""Running a program, on one block of rows after another. A back end brings the kernels."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from knowmat.contract.live_plan.planner import DoesNotFit
from knowmat.contract.live_plan.steps import Array, DenseStep, Program, StencilStep, Step, SumStep


class Kernels(Protocol):
    """The arena is (lines, rows of the block), and its line 0 is zero.

    Attributes:
        grain, widest: a block's rows are a multiple of the first, and at most the second.
    """

    grain: int
    widest: int

    def allocate(self, count: int) -> Tensor: ...
    def stencil(self, step: StencilStep, arena: Tensor) -> None: ...
    def sums(self, step: SumStep, arena: Tensor) -> None: ...

    def emit(self, arena: Tensor, lines: Array, out: Tensor) -> None:
        """The transposition: out[s, r, j] = arena[lines[s, j], r], with `lines` flattened."""


def run(
    program: Program,
    kernels: Kernels,
    seeds: Callable[[int, int], Tensor],
    out: Tensor,
    budget: int,
) -> None:
    """Fill `out`, (samples, rows, d). Raises `DoesNotFit` if no block fits in `budget` bytes."""
    dense = [step.count + len(step.lines) for step in program.steps if isinstance(step, DenseStep)]
    row_bytes, grain = 4 * (program.lines + 2 * max([program.seed.count, *dense])), kernels.grain
    most_grains = min(kernels.widest, (budget - program.size) // row_bytes) // grain
    if most_grains < 1:
        raise DoesNotFit
    grains = math.ceil(out.shape[1] / grain)
    blocks = math.ceil(grains / most_grains)
    memory = kernels.allocate(program.lines * grain * math.ceil(grains / blocks))
    for first, end in pairwise(grain * (grains * b // blocks) for b in range(blocks + 1)):
        arena = memory[: program.lines * (end - first)].view(program.lines, -1)
        arena[0].zero_()
        _store(program.seed, arena, seeds(first, min(end, out.shape[1])))
        for step in program.steps:
            _run_step(step, arena, kernels)
        kernels.emit(arena, program.result, out[:, first:end])


def _run_step(step: Step, arena: Tensor, kernels: Kernels) -> None:
    if isinstance(step, StencilStep):
        kernels.stencil(step, arena)
    elif isinstance(step, SumStep):
        kernels.sums(step, arena)
    else:
        assert isinstance(step, DenseStep)
        stack = arena.new_empty(1, arena.shape[1], len(step.lines))
        kernels.emit(arena, step.lines, stack)
        _store(step, arena, step.arrow.pull(stack.view(-1, *step.arrow.target)))


def _store(step: Step, arena: Tensor, stack: Tensor) -> None:
    """Write dense rows, (R, *shape), to the step's lines."""
    lines = arena[step.first : step.first + step.count]
    lines[:, : len(stack)] = stack.reshape(len(stack), -1).T
    lines[:, len(stack) :].zero_()
    if len(step.scales):
        lines *= torch.as_tensor(step.scales)[:, None]

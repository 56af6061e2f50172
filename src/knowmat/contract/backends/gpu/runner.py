"""Runs a program with the Triton kernels."""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from knowmat.contract.backends.gpu import kernels
from knowmat.contract.backends.interface import Seeds
from knowmat.contract.live_plan import arena as blocks
from knowmat.contract.live_plan.steps import Array, Program, StencilStep, Step, SumStep

# Tensor cores take no side under 16. A layer with so few channels gets a tile of its own.
_NARROW = 16


@dataclass(frozen=True)
class Tile:
    """The units, sources and rows of one product. "tf32x3" keeps float32's accuracy.

    Each size takes seconds to compile, so none follows the number of rows in a job.
    """

    units: int = 64
    depth: int = 32
    rows: int = 64
    precision: str = "tf32x3"


TILE = Tile()


def run(program: Program, seeds: Seeds, out: Tensor, budget: int) -> None:
    with _on(out.device):
        blocks.run(program, _Kernels(out.device), seeds, out, budget)


def expand(head: Tensor, body: Tensor, out: Tensor) -> None:
    """out = head @ body, for contiguous factors."""
    (rows, depth), columns = head.shape, body.shape[1]
    with _on(out.device):
        kernels.expand[cdiv(columns, TILE.rows), cdiv(rows, TILE.units)](
            head, body, out, rows, depth, columns, out.stride(0),
            TILE.units, TILE.depth, TILE.rows, TILE.precision,
        )  # fmt: skip


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current card."""
    is_one_of_many = device.type == "cuda" and torch.cuda.device_count() > 1
    return torch.cuda.device(device) if is_one_of_many else contextlib.nullcontext()


class _Kernels:
    grain, widest = 16, 1024

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.float32, device=self._device)

    def stencil(self, step: StencilStep, arena: Tensor) -> None:
        targets, sources, weights = step.targets, step.sources, step.weights
        depth, channels = weights.shape[1:]
        units = _NARROW if channels <= _NARROW else TILE.units
        tiles, has_addends = cdiv(channels, units), len(targets.lines) > 0
        # An empty tensor has no address, so a list that is never read gives way to one that has.
        filler = targets.starts
        kernels.stencil[(len(targets.starts) - 1) * tiles, cdiv(arena.shape[1], TILE.rows)](
            *_where(step, arena),
            targets.starts, targets.channels,
            targets.lines if has_addends else filler, int(has_addends),
            sources.starts, *(own if len(own) else filler for own in sources[1:]),
            step.taps, step.taps.shape[1], len(step.taps), step.source_positions, step.batch,
            weights, depth, channels, tiles,
            units, TILE.depth, TILE.rows, TILE.precision,
        )  # fmt: skip

    def sums(self, step: SumStep, arena: Tensor) -> None:
        has_factors = len(step.factors) > 0
        kernels.sums[cdiv(step.count, TILE.units), cdiv(arena.shape[1], TILE.rows)](
            *_where(step, arena), step.starts, step.lines,
            step.factors if has_factors else arena, int(has_factors), step.count,
            TILE.units, TILE.rows,
        )  # fmt: skip

    def emit(self, arena: Tensor, lines: Array, out: Tensor) -> None:
        assert out.dtype == torch.float32 and (out.stride(2) == 1 or out.shape[2] == 1)
        kernels.emit[cdiv(len(lines), TILE.units), cdiv(out.shape[1], TILE.rows)](
            arena, arena.shape[1], lines, len(lines), out.shape[2], out.shape[1],
            out, out.stride(0), out.stride(1), TILE.units, TILE.rows,
        )  # fmt: skip


def _where(step: Step, arena: Tensor) -> tuple[Tensor, int, int, Tensor, int]:
    has_scales = len(step.scales) > 0
    return arena, arena.shape[1], step.first, step.scales if has_scales else arena, int(has_scales)

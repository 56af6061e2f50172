"""Pulls rows by a schedule."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.contract.budget import Budget, block_rows
from knowmat.contract.eliminate.regions import Matrices, Region
from knowmat.contract.eliminate.scheduling import TEMPORARIES, Phase, Schedule, Slot
from knowmat.core.memory import allocate
from knowmat.core.pytorch import matmul, storage_key
from knowmat.quiver import Edge, Shape
from knowmat.quiver.graph import Sums

# The largest temporary of a region: within a CPU's cache, and enough to keep a GPU busy.
_CPU_CHUNK_BYTES = 1 << 22
_GPU_CHUNK_BYTES = 1 << 28
# On a CPU, products of this many multiply-adds are faster one by one than as a batch.
_LARGE_PRODUCT = 2e7


@dataclass(frozen=True)
class _Rows:
    """Some rows of the result, (samples, rows, d), and their workspace, (rows, width)."""

    out: Tensor
    workspace: Tensor

    def __getitem__(self, some: slice) -> "_Rows":
        return _Rows(self.out[:, some], self.workspace[some])

    def flat(self, slot: Slot) -> Tensor:
        memory = self.out[0] if slot.in_result else self.workspace
        return memory[:, slot.offset : slot.offset + slot.size]

    def stack(self, slot: Slot, shape: Shape) -> Tensor:
        axis = slot.axis
        if axis is None or axis == len(shape):
            return self.flat(slot).view(len(self.workspace), *shape)
        laid = (*shape[:axis], *shape[axis + 1 :], shape[axis])
        return self.flat(slot).view(-1, *laid).movedim(-1, axis + 1)


def run(
    schedule: Schedule, seeds: Callable[[int, int], Tensor], out: Tensor, room: int, budget: Budget
) -> None:
    """Fill `out`, (samples, rows, d). Blocks may take `room` bytes beside the workspace."""
    memory = allocate((schedule.workspace,), out, "Set max_memory.")
    step = block_rows(schedule.quiver, out, room // 2)
    count, some_idle = out.shape[1], True
    for leg in schedule.legs:
        for first in range(0, count, leg.group):
            size = min(leg.group, count - first)
            workspace = memory[: size * leg.width].view(size, leg.width)
            rows = _Rows(out[:, first : first + size], workspace)
            for phase in leg.phases:
                budget.trim_heap()
                if isinstance(phase.work, Region):
                    some_idle = _through_region(phase.work, phase, rows, room, some_idle)
                    continue
                from_seeds = phase is schedule.legs[0].phases[0]
                some_idle |= from_seeds
                for at in range(0, size, step):
                    given = seeds(first + at, first + min(size, at + step)) if from_seeds else None
                    _through_edges(phase.work, phase, rows[at : at + step], schedule, given)


def _through_edges(
    edges: tuple[Edge, ...], phase: Phase, rows: _Rows, schedule: Schedule, seeds: Tensor | None
) -> None:
    quiver = schedule.quiver
    held = {
        vertex: rows.stack(slot, quiver.shapes[vertex]) for vertex, slot in phase.before.items()
    }
    sums = Sums(dict(held) if seeds is None else {quiver.output: seeds}, in_place=True)
    for number, edge in enumerate(edges, 1):
        last = number == len(edges) or edges[number].target != edge.target
        sums.carry(edge, pull=True, only_use=len(quiver.incoming[edge.target]) == 1)
        if last:
            del sums.stacks[edge.target]
    if phase is schedule.legs[-1].phases[-1]:
        shape = (len(rows.workspace), *quiver.shapes[0])
        pulled = sums.stacks[0] if 0 in sums.stacks else rows.out.new_zeros(shape)
        pulled = pulled.reshape(shape[0], len(rows.out), -1).transpose(0, 1)
        writes = [(rows.out, pulled)]
    else:
        writes = [
            (rows.stack(slot, quiver.shapes[vertex]), sums.stacks[vertex])
            for vertex, slot in phase.after.items()
        ]
    writes = [(place, stack) for place, stack in writes if not place.is_set_to(stack)]
    # A stack may still be a view of a slot that is about to be overwritten.
    ours = storage_key(rows.out), storage_key(rows.workspace)
    for place, stack in [(p, s.clone() if storage_key(s) in ours else s) for p, s in writes]:
        place.copy_(stack)


def _through_region(region: Region, phase: Phase, rows: _Rows, room: int, look: bool) -> bool:
    """Returns whether some positions were idle: zero in all rows. It looks for them if `look`.

    An output that reads one token leaves the others idle in the last layer.
    """
    count, positions = len(rows.workspace), region.positions
    given = rows.flat(phase.before[region.end]).view(count, positions, -1).transpose(0, 1)
    pulled = rows.flat(phase.after[region.start]).view(count, positions, -1).transpose(0, 1)
    adding, on_cpu = region.start in phase.before, given.device.type == "cpu"
    chunk = min(_CPU_CHUNK_BYTES if on_cpu else _GPU_CHUNK_BYTES, room // TEMPORARIES)
    step = max(1, chunk // (region.numbers(count) * given.element_size()))
    idle = [False] * positions
    if look:
        idle = (torch.linalg.vector_norm(given, torch.inf, (1, 2)) == 0).tolist()
    matrices = Matrices(region, given)
    singly = on_cpu and given[0].numel() * pulled.shape[2] >= _LARGE_PRODUCT
    write = Tensor.add_ if adding else Tensor.copy_
    for first in range(0, positions, step):
        some = slice(first, min(positions, first + step))
        if all(idle[some]):
            if not adding:
                pulled[some].zero_()
        elif singly:
            for position, matrix in enumerate(matrices.at(some), first):
                write(pulled[position], matmul(given[position], matrix))
        else:
            write(pulled[some], torch.bmm(given[some], matrices.at(some)))
    return any(idle)

"""The dense back end: blocks of rows through batched PyTorch operations, on any device."""

from torch import Tensor

from knowmat.contract import eliminate
from knowmat.contract.backends.interface import Backend, Seeds
from knowmat.contract.bias_terms import BiasTerms
from knowmat.contract.budget import block_rows
from knowmat.contract.dead_channels import without_dead_channels
from knowmat.contract.plan import Cut
from knowmat.quiver import Quiver

# Summing the biases' terms adds about a tenth to each row. For more rows, one push is cheaper.
_FEW_ROWS = 10
# On a CPU, the most that rows may take while they wait for a region's matrices.
_CPU_ROOM = 600_000_000


class Dense(Backend):
    def row_cost(self, cut: Cut | None) -> float:
        return self.plan.quiver.cost - (0 if cut is None else cut.tail.cost)

    def pull_rows(self, quiver: Quiver, seeds: Seeds, out: Tensor) -> Tensor | None:
        samples, count, width = out.shape
        room = self.budget.available()
        if self.budget.limit is not None and out.device.type == "cpu":
            room //= 3  # The holes that a block leaves in the heap can be twice its stacks' size.
        if count <= min(block_rows(quiver, out, room), _FEW_ROWS) and quiver.biases:
            return _pull_with_bias(self._packed(quiver), seeds(0, count), out)
        if eliminate.is_worth_a_look(quiver, count):
            quiver = without_dead_channels(quiver, self.plan.masks_of(quiver), out.device)
            room = min(room, _CPU_ROOM) if out.is_cpu else room
            spare = width if samples == 1 else 0
            schedule = eliminate.schedule(quiver, count, spare, out.element_size(), room)
            if schedule.legs:
                room -= schedule.workspace * out.element_size()
                eliminate.run(schedule, seeds, out, room, self.budget)
                return None
            quiver = schedule.quiver
        step, quiver = block_rows(quiver, out, room), self._packed(quiver)
        for first in range(0, count, step):
            end = min(count, first + step)
            self.budget.trim_heap()
            pulled = quiver.pull(seeds(first, end))
            out[:, first:end] = pulled.reshape(end - first, samples, width).transpose(0, 1)
        return None

    def _packed(self, quiver: Quiver) -> Quiver:
        packing = self.plan.packing
        return quiver if packing is None else packing.applied_to(quiver, fold=True)


def _pull_with_bias(quiver: Quiver, seeds: Tensor, out: Tensor) -> Tensor | None:
    biases, vertex = BiasTerms(quiver, len(out)), None
    for vertex, waiting in quiver.pull_steps(seeds, in_place=True):
        if vertex in quiver.biases:
            biases.add(vertex, waiting[vertex])
        if vertex == 0:
            out.copy_(waiting[0].reshape(len(seeds), len(out), -1).transpose(0, 1))
    if vertex != 0:
        out.zero_()
    return biases.column()

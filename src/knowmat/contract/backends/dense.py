"""The dense back end: blocks of rows through batched PyTorch operations, on any device."""

from torch import Tensor

from knowmat.contract.backends.interface import Backend, Seeds
from knowmat.contract.budget import block_rows
from knowmat.contract.plan import Cut
from knowmat.quiver import Quiver


class Dense(Backend):
    def row_cost(self, cut: Cut | None) -> float:
        return self.plan.quiver.cost - (0 if cut is None else cut.tail.cost)

    def pull_rows(self, quiver: Quiver, seeds: Seeds, out: Tensor) -> None:
        samples, count, width = out.shape
        room = self.budget.available()
        if self.budget.limit is not None and out.device.type == "cpu":
            room //= 3  # The holes that a block leaves in the heap can be twice its stacks' size.
        step = block_rows(quiver, out, room)
        for first in range(0, count, step):
            end = min(count, first + step)
            self.budget.trim_heap()
            pulled = quiver.pull(seeds(first, end))
            out[:, first:end] = pulled.reshape(end - first, samples, width).transpose(0, 1)

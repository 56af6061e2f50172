"""The dense back end: blocks of rows through batched PyTorch operations, on any device."""

import torch
from torch import Tensor

from knowmat.contract.backends.interface import Backend, Seeds
from knowmat.contract.budget import block_rows
from knowmat.contract.contributions import bias_terms
from knowmat.contract.plan import Cut
from knowmat.quiver import Quiver

# Summing the biases' terms adds about a tenth to each row. For more rows, one push is cheaper.
_FEW_ROWS = 8


class Dense(Backend):
    def row_cost(self, cut: Cut | None) -> float:
        return self.plan.quiver.cost - (0 if cut is None else cut.tail.cost)

    def pull_rows(self, quiver: Quiver, seeds: Seeds, out: Tensor) -> Tensor | None:
        samples, count, width = out.shape
        room = self.budget.available()
        if self.budget.limit is not None and out.device.type == "cpu":
            room //= 3  # The holes that a block leaves in the heap can be twice its stacks' size.
        step = block_rows(quiver, out, room)
        if samples == 1 and count <= min(step, _FEW_ROWS) and quiver.biases:
            pulled, bias = _pull_with_bias(quiver, seeds(0, count))
            out[0] = pulled.reshape(count, width)
            return bias[:, None]
        for first in range(0, count, step):
            end = min(count, first + step)
            self.budget.trim_heap()
            pulled = quiver.pull(seeds(first, end))
            out[:, first:end] = pulled.reshape(end - first, samples, width).transpose(0, 1)
        return None


def _pull_with_bias(quiver: Quiver, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """The pulled stack, and (2, rows): the bias column, and the size of its terms."""
    rows = len(seeds)
    pulled, terms = seeds.new_zeros(rows, *quiver.shapes[0]), [seeds.new_zeros(rows)]
    for vertex, waiting in quiver.pull_steps(seeds, in_place=True):
        if vertex in quiver.biases:
            terms.append(
                bias_terms(waiting[vertex], quiver.biases[vertex]).reshape(rows, -1).sum(1)
            )
        if vertex == 0:
            pulled = waiting[0]
    stacked = torch.stack(terms, 1)
    return pulled, torch.stack([stacked.sum(1), stacked.abs().sum(1)])

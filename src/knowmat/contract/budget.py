"""How much working memory a contraction may use, and how many rows that holds at once."""

import torch
from torch import Tensor

from knowmat.core.errors import TooLarge
from knowmat.core.memory import free_memory, readable, return_freed_memory
from knowmat.quiver import Gather, Quiver, Scale
from knowmat.quiver.attention import Attending
from knowmat.quiver.biases import written_out
from knowmat.trace.room import require

_AMPLE = 1 << 30
# Below this a row is so small that asking the system for its free memory is the larger cost.
_TINY_ROW = 1 << 20
_HUGE_ROW = 1 << 26  # From here on, even one row may not fit.
# On a CPU, larger stacks fall out of the cache and cost page faults, for no gain.
_CPU_STACK_BYTES = 1 << 24


class Budget:
    """`max_memory` less what the frozen model holds; without one, a share of the free memory."""

    def __init__(self, quiver: Quiver, x: Tensor, max_memory: int | None) -> None:
        self._device = x.device
        self._row = row_bytes(quiver, x.element_size())
        self.limit = None
        if max_memory is not None:
            held = _frozen_bytes(quiver)
            if max_memory < held + self._row:
                raise TooLarge(
                    f"max_memory is {max_memory:,} bytes, and one row of this model needs "
                    f"{readable(held + self._row)}. Raise it, or use a smaller input."
                )
            self.limit = max_memory - held

    def available(self) -> int:
        if self.limit is not None:
            self.trim_heap()
            return self.limit
        if self._row >= _HUGE_ROW:
            require(self._row, self._device)
        if self._device.type != "cpu":
            return free_memory(self._device) // 2
        ample = max(_AMPLE, 128 * self._row)
        return ample if self._row < _TINY_ROW else min(ample, free_memory(self._device) // 2)

    def trim_heap(self) -> None:
        if self.limit is not None and self._row >= _TINY_ROW:
            return_freed_memory()


def row_bytes(quiver: Quiver, itemsize: int) -> int:
    """Peak memory for each row of a block."""
    return quiver.widest_pull * itemsize


def block_rows(quiver: Quiver, like: Tensor, budget: int) -> int:
    """How many rows to carry at once."""
    rows = budget // row_bytes(quiver, like.element_size())
    if like.device.type == "cpu":
        widest = max(quiver.sizes) * like.element_size()
        rows = min(rows, max(4, _CPU_STACK_BYTES // widest))
    return max(1, rows)


def push_rows(quiver: Quiver, v: Tensor, budget: int) -> Tensor:
    """(R, d) -> (R, C), through the linear part."""
    stacks = v.reshape(len(v), *quiver.shapes[0]).split(block_rows(quiver, v, budget))
    return torch.cat([quiver.push(stack).flatten(1) for stack in stacks])


def _frozen_bytes(quiver: Quiver) -> int:
    arrows = [edge.arrow for edge in quiver.edges]
    tensors = [arrow.factor for arrow in arrows if isinstance(arrow, Scale)]
    tensors += [arrow.index for arrow in arrows if isinstance(arrow, Gather)]
    tensors += [t for arrow in arrows if isinstance(arrow, Attending) for t in arrow.tensors]
    tensors += [*quiver.known.values(), *written_out(quiver.biases).values()]
    return sum(tensor.nbytes for tensor in tensors)

"""How much working memory a contraction may use."""

from torch import Tensor

from knowmat.contract.backends import dense
from knowmat.contract.backends.dense import Seeds, row_bytes
from knowmat.core.errors import TooLarge
from knowmat.core.memory import free_memory, readable, return_freed_memory
from knowmat.quiver import Gather, Quiver, Scale

_AMPLE = 1 << 30
# Below this a row is so small that asking the system for its free memory is the larger cost.
_TINY_ROW = 1 << 20


class Budget:
    """`max_memory` less what the frozen model holds; without one, a share of the free memory."""

    def __init__(self, quiver: Quiver, x: Tensor, max_memory: int | None) -> None:
        self._device = x.device
        self._row = row_bytes(quiver, x.element_size())
        self._fixed = None
        if max_memory is not None:
            held = _held(quiver)
            if max_memory < held + self._row:
                raise TooLarge(
                    f"max_memory is {max_memory:,} bytes, and one row of this model needs "
                    f"{readable(held + self._row)}. Raise it, or use a smaller input."
                )
            self._fixed = max_memory - held

    def available(self) -> int:
        if self._fixed is not None:
            self._tidy()
            return self._fixed
        if self._device.type != "cpu":
            return free_memory(self._device) // 2
        ample = max(_AMPLE, 128 * self._row)
        return ample if self._row < _TINY_ROW else min(ample, free_memory(self._device) // 2)

    def pull_rows(self, quiver: Quiver, seeds: Seeds, out: Tensor) -> None:
        """The dense back end, within this budget."""

        def after_tidying(first: int, end: int) -> Tensor:
            self._tidy()
            return seeds(first, end)

        # The holes that a block leaves in the heap can be twice the size of its stacks.
        holes = self._fixed is not None and self._device.type == "cpu"
        dense.pull_rows(quiver, after_tidying, out, self.available() // (3 if holes else 1))

    def _tidy(self) -> None:
        if self._fixed is not None and self._row >= _TINY_ROW:
            return_freed_memory()


def _held(quiver: Quiver) -> int:
    arrows = [edge.arrow for edge in quiver.edges]
    tensors = [arrow.factor for arrow in arrows if isinstance(arrow, Scale)]
    tensors += [arrow.index for arrow in arrows if isinstance(arrow, Gather)]
    return sum(tensor.nbytes for tensor in (*tensors, *quiver.biases.values()))

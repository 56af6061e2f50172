"""What every back end provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from knowmat.contract import sums
from knowmat.contract.budget import Budget
from knowmat.contract.plan import Cut, Plan
from knowmat.core.pytorch import matmul
from knowmat.quiver import Quiver

_TILE_BYTES = 1 << 24
Seeds = Callable[[int, int], Tensor]
"""(first, end) -> the rows' values at the output, (end - first, *output shape)."""


class Backend(ABC):
    """One way to compute the rows of `plan.quiver`. Making one does no work, and loads nothing."""

    measure_and_scale = staticmethod(sums.measure_and_scale)

    def __init__(self, plan: Plan, budget: Budget) -> None:
        self.plan, self.budget = plan, budget

    @staticmethod
    def refusal(x: Tensor) -> str | None:
        """Why it cannot serve this input, as words that follow its name; None if it can."""
        return None

    @staticmethod
    def wants_samples_apart(x: Tensor, work: float) -> bool:
        """Whether samples of `work` multiply-adds each are better not traced together."""
        return False

    def pays_off(self, rows: int, repeats: float) -> bool:
        """Whether "auto" should take it for `repeats` jobs of `rows` rows each."""
        return True

    @abstractmethod
    def row_cost(self, cut: Cut | None) -> float:
        """Multiply-adds to pull one row from the cut, or from the output if there is none."""

    @abstractmethod
    def pull_rows(self, quiver: Quiver, seeds: Seeds, out: Tensor) -> Tensor | None:
        """Fill `out`, (samples, rows, d), through the quiver or its cut's body; or `TooLarge`.

        Where it costs less than a push, also return (2, samples, rows): the bias column, as
        Σ g·b over the quiver's biases, and the same sum with each vertex's term made positive.
        """

    def expand_in_place(self, head: Tensor, out: Tensor) -> None:
        """Multiply out a cut: out = head @ out[:k], for a head of shape (rows, k)."""
        rows, width = head.shape
        room = min(_TILE_BYTES, self.budget.available() // 2)
        for tile in out.split(max(1, room // (rows * out.element_size())), 1):
            tile.copy_(matmul(head, tile[:width].contiguous()))

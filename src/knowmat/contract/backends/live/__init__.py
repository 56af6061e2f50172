"""The live back end: runs a `live_plan` on the CPU. Numba loads only when rows are computed."""

import torch
from torch import Tensor

from knowmat.contract.backends.interface import Backend, Seeds
from knowmat.contract.live_plan.planner import DoesNotFit, Planner
from knowmat.contract.live_plan.steps import Program
from knowmat.contract.plan import Cut
from knowmat.core.errors import TooLarge
from knowmat.core.memory import readable
from knowmat.quiver import Quiver

# Below these the dense back end finishes before the kernels have loaded, or their lanes are empty.
# Small MLPs gain nothing from the kernels even once they are loaded.
_LEAST_WORK = 2e10
_LEAST_ROWS = 8


class Live(Backend):
    _program: Program | None = None

    @staticmethod
    def refusal(x: Tensor) -> str | None:
        if x.device.type == "cpu" and x.dtype != torch.float64:
            return None
        return f"runs in float32 on the CPU, and the input is {x.dtype} on {x.device}"

    @staticmethod
    def wants_samples_apart(x: Tensor, work: float) -> bool:
        return x.device.type == "cpu" and work > _LEAST_WORK

    def pays_off(self, rows: int, repeats: float) -> bool:
        work = rows * self.plan.quiver.cost
        large = rows >= _LEAST_ROWS and work * repeats >= _LEAST_WORK
        return large and work >= self.plan.planning_cost

    def row_cost(self, cut: Cut | None) -> float:
        return self.plan.live_cost

    def pull_rows(self, quiver: Quiver, seeds: Seeds, out: Tensor) -> None:
        from knowmat.contract.backends.live import lists, runner

        room = self.budget.available()
        try:
            if self._program is None or self._program.quiver is not quiver:
                self._program = None  # Frees the old program before the new one is made.
                self._program = Planner(quiver, self.plan.masks_of(quiver), room, lists).plan()
                room = self.budget.available()
            runner.run(self._program, seeds, out, room)
        except DoesNotFit:
            self._program = None
            raise TooLarge(
                f"The live back end does not fit in {readable(room)} of working memory for "
                'this model. Raise max_memory, or use backend="auto".'
            ) from None

    def expand_in_place(self, head: Tensor, out: Tensor) -> None:
        from knowmat.contract.backends.live import finish

        finish.expand_in_place(head, out)

    @staticmethod
    def measure_and_scale(
        rows: Tensor, x: Tensor, probe: Tensor | None, scale: Tensor | None
    ) -> Tensor:
        from knowmat.contract.backends.live import finish

        if probe is None:
            return finish.measure_and_scale(rows, x, x, scale)[:2]
        return finish.measure_and_scale(rows, x, probe, scale)

"""The live back end: runs a `live_plan` on the CPU. Numba loads only when rows are computed."""

import torch
from torch import Tensor

from knowmat.contract import eliminate
from knowmat.contract.backends.interface import Seeds
from knowmat.contract.backends.planned import Planned
from knowmat.contract.live_plan.lister import Lister
from knowmat.contract.live_plan.steps import Program

# Below these the dense back end finishes before the kernels have loaded, or their lanes are empty.
# Small MLPs gain nothing from the kernels even once they are loaded.
LOADING_WORK = 2e10
_LEAST_ROWS = 8


class Live(Planned):
    @staticmethod
    def refusal(x: Tensor) -> str | None:
        if x.device.type == "cpu" and x.dtype != torch.float64:
            return None
        return f"runs in float32 on the CPU or with CUDA, and the input is {x.dtype} on {x.device}"

    @staticmethod
    def wants_samples_apart(x: Tensor, work: float) -> bool:
        return x.device.type == "cpu" and work > LOADING_WORK

    def pays_off(self, rows: int, repeats: float) -> bool:
        work = rows * self.plan.quiver.cost
        large = rows >= _LEAST_ROWS and work * repeats >= LOADING_WORK
        if not large or work < self.plan.planning_cost:
            return False
        live, dense = self.plan.live_cost, self.plan.quiver.cost
        # Where most units are live, as in a transformer, another order of products saves more.
        return 2 * live < dense or dense - eliminate.saving(self.plan.quiver, rows) > 0.8 * live

    def _lister(self) -> Lister:
        from knowmat.contract.backends.live.lister import CompiledLister

        return CompiledLister()

    def _run(self, program: Program, seeds: Seeds, out: Tensor, room: int) -> None:
        from knowmat.contract.backends.live import runner

        runner.run(program, seeds, out, room)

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

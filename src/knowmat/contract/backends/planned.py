"""What the back ends that run a `live_plan` share."""

from abc import abstractmethod

from torch import Tensor

from knowmat.contract.backends.interface import Backend, Seeds
from knowmat.contract.live_plan.lister import Lister
from knowmat.contract.live_plan.planner import DoesNotFit, Planner
from knowmat.contract.live_plan.steps import Program
from knowmat.contract.plan import Cut
from knowmat.core.errors import TooLarge
from knowmat.core.memory import readable
from knowmat.quiver import Quiver


class Planned(Backend):
    _program: Program | None = None

    @abstractmethod
    def _lister(self) -> Lister: ...

    @abstractmethod
    def _run(self, program: Program, seeds: Seeds, out: Tensor, room: int) -> None: ...

    def row_cost(self, cut: Cut | None) -> float:
        return self.plan.live_cost

    def pull_rows(self, quiver: Quiver, seeds: Seeds, out: Tensor) -> Tensor | None:
        room = self.budget.available()
        try:
            if self._program is None or self._program.quiver is not quiver:
                self._program = None  # Frees the old program before the new one is made.
                masks = self.plan.masks_of(quiver)
                self._program = Planner(quiver, masks, room, self._lister(), out.device).plan()
                room = self.budget.available()
            self._run(self._program, seeds, out, room)
        except DoesNotFit:
            self._program = None
            raise TooLarge(
                f"The live back end does not fit in {readable(room)} of working memory for "
                'this model. Raise max_memory, or use backend="auto".'
            ) from None
        return None

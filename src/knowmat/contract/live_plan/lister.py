"""The loops over units that a back end lends the planner."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from knowmat.contract.live_plan.steps import Array, Units


class Dealt(NamedTuple):
    """Lines sorted by key, with their factors if they have any.

    Attributes:
        live: for each key, whether it has a line. `units` keys do.
        ends: for each key, where its lines end.
    """

    live: Tensor
    units: int
    ends: Tensor
    lines: Tensor
    factors: Tensor | None


class Lister(Protocol):
    """Tensors are contiguous. Lines are int32, and line 0 stands for a unit that is off."""

    def array(self, tensor: Tensor) -> Array:
        """The tensor as this back end's kernels take it."""

    def sources(self, lines: Tensor) -> Units:
        """The non-zero `lines`, (cells, channels), cell by cell."""

    def targets(
        self, mask: Tensor, addends: Tensor | None, taps: Array, fed_by: Units, span: int
    ) -> tuple[Units, Tensor, int]:
        """The units in `mask`, (cells, channels), that a tap or an addend feeds.

        `fed_by` has `span` positions in each image. Also returns each unit's place in the list,
        from 1, or else 0; and the multiply-adds of a row.
        """

    def scatter(self, index: Tensor, lines: Tensor, shape: tuple[int, int, int]) -> Tensor | None:
        """The lines put at `index`, which counts through (N, channels, positions).

        `shape` is that of the result, (N, positions, channels). None to have `deal` do the job,
        as it must if two lines meet.
        """

    def deal(
        self,
        keys: Tensor,
        lines: Sequence[Tensor],
        factors: Sequence[Tensor | None],
        mask: Tensor | None,
        count: int,
    ) -> Dealt:
        """Sort the non-zero entries of all `lines` by their `keys`, of which `mask` keeps some."""

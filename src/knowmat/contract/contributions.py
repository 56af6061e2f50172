"""What each unit and each bias contributes to the outputs.

One push gives a vertex's activations h, and one pull gives g = ∂output/∂vertex. A unit contributes
g·h, and a bias g·b. At any moment of the pull, the sums that wait are a cut of the quiver, and

    logit = Σ contributions of the cut's units + Σ contributions of the biases after the cut.

That is checked at every vertex that is asked for, and at the input.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.contract.bias_terms import bias_terms
from knowmat.contract.budget import Budget, block_rows, row_bytes
from knowmat.contract.check import Check
from knowmat.core.errors import TooLarge
from knowmat.core.memory import free_memory, readable
from knowmat.quiver import Quiver
from knowmat.quiver.parts import crossing

Receiver = Callable[[int, slice, Tensor], None]
"""Takes a vertex, which of the rows are in this block, and their stack there. It must copy."""


@dataclass(frozen=True, eq=False)
class Contributions:
    """For a quiver whose output is (1, C), with its input, its check and its budget."""

    quiver: Quiver
    x: Tensor
    check: Check
    budget: Budget

    def sweep(
        self,
        index: Tensor,
        vertices: Collection[int],
        on_units: Receiver | None = None,
        on_slopes: Receiver | None = None,
    ) -> dict[int, Tensor]:
        """Pull the rows `index` once, whatever the number of vertices. Returns their activations.

        Args:
            on_units: gets g·h at each of `vertices`.
            on_slopes: gets g at every vertex.
        """
        quiver, checked = self.quiver, {0, *vertices}
        needed = crossing(quiver, checked)
        pushed = () if needed - {0} <= quiver.known.keys() else needed
        room = self.room_beside(sum(map(quiver.size, pushed)) * self.x.element_size())
        activations = quiver.own_activations(self.x, needed)
        step = block_rows(quiver, self.x, room // 2)
        for first in range(0, len(index), step):
            rows = slice(first, first + step)
            self.budget.trim_heap()
            totals, sizes = self._pull(index[rows], rows, checked, activations, on_units, on_slopes)
            # The input's sizes stand for the rounding before each cut.
            self.check.cuts(totals, sizes + sizes[-1], index[rows])
        return activations

    def room_beside(self, held: int) -> int:
        """The working memory that is left beside `held` bytes. It fits a row, or this refuses."""
        needed = held + row_bytes(self.quiver, self.x.element_size())
        limit = self.budget.limit
        if limit is not None and needed > limit:
            raise TooLarge(
                f"This needs {readable(needed)} of working memory, and max_memory leaves "
                f"{readable(limit)}. Raise it, or ask for less at a time."
            )
        if needed > self.budget.available() and needed > (free := free_memory(self.x.device)):
            raise TooLarge(
                f"This needs {readable(needed)} of working memory, and {readable(free)} is free. "
                "Ask for less at a time, or use a smaller input."
            )
        return max(0, self.budget.available() - held)

    def _pull(
        self,
        index: Tensor,
        rows: slice,
        checked: set[int],
        activations: Mapping[int, Tensor],
        on_units: Receiver | None,
        on_slopes: Receiver | None,
    ) -> Tensor:
        """(2, cuts, rows): what each cut sums to, and the same in absolute values."""
        quiver = self.quiver
        seeds = self.x.new_zeros(len(index), quiver.size(quiver.output))
        seeds.scatter_(1, index[:, None], 1)
        later_biases = self.x.new_zeros(2, len(index))
        at_cut: dict[int, Tensor] = {}  # The sums of the vertices that wait, while they stand.
        found = []
        for vertex, waiting in quiver.pull_steps(seeds[:, None], in_place=True):
            g = waiting[vertex]
            if on_slopes:
                on_slopes(vertex, rows, g)
            if vertex in checked:
                units = g * activations[vertex]
                if on_units:
                    on_units(vertex, rows, units)
                at_cut[vertex] = _sums(units)
                for other in waiting.keys() - at_cut.keys():
                    at_cut[other] = _sums(waiting[other] * activations[other])
                found.append(sum(at_cut.values(), later_biases))
            if vertex in quiver.biases:
                later_biases = later_biases + _sums(bias_terms(g, quiver.biases[vertex]))
            for changed in (vertex, *(edge.source for edge in quiver.incoming[vertex])):
                at_cut.pop(changed, None)
        if vertex != 0:  # No path is left from the input.
            found.append(later_biases)
        return torch.stack(found, 1)


def _sums(terms: Tensor) -> Tensor:
    """(2, rows): the sum of each row, and of its absolute values."""
    axes = list(range(1, terms.ndim + 1))
    terms = terms[..., None]
    return torch.stack([terms.sum(axes), torch.linalg.vector_norm(terms, 1, axes)])

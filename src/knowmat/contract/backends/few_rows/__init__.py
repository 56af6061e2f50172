"""Pulls a few rows of a convolutional network, with vector lanes across channels.

So few rows cannot repay lists of live units. Rows are kept whole, with one bit for each unit that
says whether any row is non-zero there. A convolution visits only those units, and fills all the
channels of its source.
"""

from torch import Tensor

from knowmat.contract.backends.interface import Backend, Seeds
from knowmat.contract.backends.live import LOADING_WORK, Live
from knowmat.contract.budget import row_bytes
from knowmat.contract.plan import Cut
from knowmat.core.errors import TooLarge
from knowmat.quiver import Conv, Quiver

# Packing the weights takes about as long as PyTorch does for one row.
_ROWS = range(2, 13)
_LEAST_WORK = 3e8


class FewRows(Backend):
    refusal = staticmethod(Live.refusal)
    measure_and_scale = staticmethod(Live.measure_and_scale)

    def pays_off(self, rows: int, repeats: float) -> bool:
        arrows = (edge.arrow for edge in self.plan.quiver.edges)
        plain = (a for a in arrows if isinstance(a, Conv) and a.groups == 1 and a.weight.is_cpu)
        convolving = sum(arrow.cost for arrow in plain)
        work = rows * convolving
        is_large = work >= _LEAST_WORK and work * repeats >= LOADING_WORK
        return rows in _ROWS and is_large and 2 * convolving >= self.plan.quiver.cost

    def row_cost(self, cut: Cut | None) -> float:
        return self.plan.quiver.cost

    def pull_rows(self, quiver: Quiver, seeds: Seeds, out: Tensor) -> Tensor | None:
        from knowmat.contract.backends.few_rows.puller import Puller
        from knowmat.contract.backends.live.threads import Threads

        samples, count, width = out.shape
        if 2 * count * row_bytes(quiver, 4) > self.budget.available():
            raise TooLarge("These rows do not fit in working memory all at once.")
        with Threads() as pool:
            puller = Puller(quiver, samples, pool)
            out.copy_(puller.pull(seeds(0, count)).reshape(count, samples, width).transpose(0, 1))
        return puller.biases.column()

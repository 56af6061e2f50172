"""The table of back ends, and the choice between them."""

from contextlib import suppress

from torch import Tensor

from knowmat.contract.backends.dense import Dense
from knowmat.contract.backends.few_rows import FewRows
from knowmat.contract.backends.gpu import Gpu
from knowmat.contract.backends.interface import Backend, Seeds
from knowmat.contract.backends.live import Live
from knowmat.contract.budget import Budget
from knowmat.contract.plan import Plan
from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.quiver import Quiver

# "auto" takes the last that can serve a job, pays off and fits in memory. The first always does.
# A name stands for the first of its back ends that can serve the input.
BACKENDS: list[tuple[str, type[Backend]]] = [
    ("dense", Dense),
    ("live", Live),
    ("few_rows", FewRows),
    ("live", Gpu),
]


def check_backend(name: str, x: Tensor) -> None:
    """Refuse a back end that does not exist, or that cannot serve this input."""
    names = ["auto", *dict(BACKENDS)]
    if name not in names:
        others = ", ".join(map(repr, names[:-1]))
        raise InvalidInput(f"There is no backend {name!r}. Use {others} or {names[-1]!r}.")
    reasons = [kind.refusal(x) for own, kind in BACKENDS if own == name]
    if reasons and all(reasons):
        reason = reasons[-1 if x.is_cuda else 0]
        raise InvalidInput(f"backend={name!r} {reason}. Use backend='auto'.")


def wants_samples_apart(x: Tensor, work: float) -> bool:
    return any(kind.wants_samples_apart(x, work) for _, kind in BACKENDS)


class Chooser:
    """Gives each job on one quiver to the back end that was named, or that "auto" picks."""

    def __init__(self, name: str, plan: Plan, budget: Budget, repeats: float) -> None:
        self._auto, self._repeats = name == "auto", repeats
        self._ranked: dict[int, list[Backend]] = {}
        kinds = [k for own, k in BACKENDS if name in (own, "auto") and not k.refusal(plan.x)]
        self._backends = [kind(plan, budget) for kind in (kinds[::-1] if self._auto else kinds[:1])]

    def ranked(self, rows: int) -> list[Backend]:
        """The back ends for a job of `rows` rows, best first."""
        if rows not in self._ranked:
            paying = (
                b for b in self._backends if not self._auto or b.pays_off(rows, self._repeats)
            )
            self._ranked[rows] = list(paying)
        return self._ranked[rows]

    def pull_rows(
        self, quiver: Quiver, seeds: Seeds, out: Tensor, rows: int
    ) -> tuple[Backend, Tensor | None]:
        """Fill `out` as part of a job of `rows` rows. Returns the back end, and what that did."""
        *preferred, last = self.ranked(rows)
        for backend in preferred:
            with suppress(TooLarge):
                return backend, backend.pull_rows(quiver, seeds, out)
        return last, last.pull_rows(quiver, seeds, out)

"""Each measure, with its direction, range and invariances."""

import math
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput
from knowmat.core.representations import Pair, Representation
from knowmat.similarity import _canonical, _geometry, _transport


class Score(float):
    """A measure's value: a float that knows whether it `used` all of the `total` samples."""

    used: int
    total: int

    def __new__(cls, value: float, used: int = 0, total: int = 0) -> "Score":
        score = super().__new__(cls, value)
        score.used, score.total = used, total
        return score

    @property
    def subsampled(self) -> bool:
        return self.used < self.total

    def __repr__(self) -> str:
        part = f" (on {self.used:,} of {self.total:,} samples)" if self.subsampled else ""
        return float.__repr__(self) + part

    def __str__(self) -> str:
        return float.__repr__(self)


@dataclass(frozen=True)
class Measure:
    """A comparison of two representations. Call it on X, (n, p), and Y, (n, q).

    Attributes:
        is_distance: whether alike representations score 0. Otherwise they score 1.
        bounds: the least and the greatest value.
        invariances: the changes to Y that leave the value as it was, among "translation",
            "scale", "permutation" (of units), "orthogonal", "diagonal", "linear", and
            "logit_shift" (a constant for each sample).
        max_samples: past this many samples it takes a seeded random subset, and says so.
    """

    name: str
    _compute: Callable[[Pair], float] = field(repr=False)
    is_distance: bool
    bounds: tuple[float, float]
    invariances: frozenset[str]
    max_samples: int | None = None
    _min_samples: int = field(default=2, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self._compute.__doc__)

    def __call__(self, X: Any, Y: Any, *, max_samples: int | None = None, seed: int = 0) -> Score:
        """The `Score` of X against Y, on at most `max_samples` rows, which `seed` chooses."""
        return self._score(Pair(Representation(X, "X"), Representation(Y, "Y")), max_samples, seed)

    def _score(self, pair: Pair, max_samples: int | None, seed: int) -> Score:
        seed = whole(seed, "seed", 0)
        if max_samples is not None:
            max_samples = whole(max_samples, "max_samples", 1)
        total = pair.n
        used = min(total, max_samples or self.max_samples or total)
        if used < self._min_samples:
            raise InvalidInput(
                f"{self.name} needs {self._min_samples} or more samples, one in each row, and "
                f"has {used}."
            )
        if used < total:
            index = np.sort(np.random.default_rng(seed).choice(total, used, replace=False))
            pair = Pair(*(Representation(r.values[index], r.name) for r in (pair.x, pair.y)))
        value = self._compute(pair)
        if not math.isfinite(value):
            raise InvalidInput(f"{self.name} overflows float64 on these features. Rescale them.")
        return Score(min(max(value, self.bounds[0]), self.bounds[1]), used, total)


_ROTATION = frozenset({"permutation", "orthogonal"})
_RIGID = _ROTATION | {"translation"}
_SIMILAR = _RIGID | {"scale"}
_AFFINE = _SIMILAR | {"diagonal", "linear"}
_ALL: dict[str, Measure] = {}
MEASURES = MappingProxyType(_ALL)
"""Every `Measure` by name: the panel's nine, then the three kinds of CCA."""


def _measure(compute: Callable[[Pair], float], invariances: Set[str], **fields: Any) -> Measure:
    name = compute.__name__
    _ALL[name] = Measure(name, compute, invariances=frozenset(invariances), **fields)
    return _ALL[name]


_similarity = partial(_measure, is_distance=False, bounds=(0.0, 1.0))
_distance = partial(_measure, is_distance=True, bounds=(0.0, math.inf))

cka = _similarity(_geometry.cka, _SIMILAR, bounds=(-1.0, 1.0), _min_samples=4)
angular_cka = _distance(_geometry.angular_cka, _SIMILAR, bounds=(0.0, math.pi), _min_samples=4)
procrustes = _distance(_geometry.procrustes, _RIGID)
bures = _similarity(_geometry.bures, _SIMILAR)
soft_matching = _distance(_transport.soft_matching, {"permutation", "translation"})
rsa = _similarity(
    _geometry.rsa, _ROTATION | {"scale"}, bounds=(-1.0, 1.0), max_samples=5000, _min_samples=3
)
distance_correlation = _similarity(_geometry.distance_correlation, _SIMILAR, _min_samples=4)
output_jsd = _distance(
    _geometry.output_jsd, {"logit_shift"}, bounds=(0.0, math.log(2) ** 0.5), _min_samples=1
)
gromov_wasserstein = _distance(_transport.gromov_wasserstein, _RIGID, max_samples=1000)
_PANEL = tuple(_ALL)
cca = _similarity(_canonical.cca, _AFFINE)
pwcca = _similarity(_canonical.pwcca, _AFFINE)
svcca = _similarity(_canonical.svcca, _SIMILAR)


def panel(
    X: Any,
    Y: Any,
    *,
    logits: tuple[Any, Any] | None = None,
    measures: Iterable[str] | None = None,
    max_samples: int | None = None,
    seed: int = 0,
) -> dict[str, Score]:
    """The paper's nine measures of X, (n, p), against Y, (n, q), by name.

    Args:
        logits: the two models' (n, C) outputs. `output_jsd` is left out without them.
        measures: names from `MEASURES`, in place of the nine.
        max_samples: use a random subset of this many samples, in place of each measure's limit.
        seed: chooses that subset.
    """
    if measures is None:
        measures = [name for name in _PANEL if logits is not None or name != "output_jsd"]
    names = [measures] if isinstance(measures, str) else list(measures)
    if unknown := [name for name in names if name not in MEASURES]:
        raise InvalidInput(
            f"There is no measure {unknown[0]!r}. Choose from {', '.join(MEASURES)}."
        )
    features = outputs = Pair(Representation(X, "X"), Representation(Y, "Y"))
    if "output_jsd" in names:
        if logits is None or len(logits) != 2:
            raise InvalidInput("output_jsd needs both models' outputs: pass logits=(a, b).")
        outputs = Pair(*(Representation(z, f"logits[{i}]") for i, z in enumerate(logits)))
    pairs = {name: outputs if name == "output_jsd" else features for name in names}
    return {name: MEASURES[name]._score(pair, max_samples, seed) for name, pair in pairs.items()}

"""Measures that solve a transport problem: between units, and between samples."""

import math
from types import ModuleType

import numpy as np
from scipy.optimize import linear_sum_assignment

from knowmat.core.errors import Inexact, KnowmatError
from knowmat.core.representations import Pair, require_memory

_PIVOTS = 1 << 30
# Entropic strengths, relative to the spread of the costs. A fixed strength on raw distances
# underflows to an empty plan, whose cost is 0.
_COOLING = np.geomspace(1.0, 0.1, 20)


def soft_matching(pair: Pair) -> float:
    """The root of the cost of transporting X's centred columns to Y's, with uniform weights."""
    x, y = pair.x.centred.T, pair.y.centred.T
    require_memory(48 * len(x) * len(y), "the cost of matching each unit with each other")
    ot = pot()
    cost = ot.dist(x, y)
    plan = ot.emd(ot.unif(len(x)), ot.unif(len(y)), cost / (cost.max() or 1), numItermax=_PIVOTS)
    _check(plan, "soft_matching", 1e-6)
    # The cost matrix cancels for close columns, so the matched ones are subtracted again.
    matched = zip(*plan.nonzero(), strict=True)
    return math.sqrt(sum(plan[i, j] * np.square(x[i] - y[j]).sum() for i, j in matched))


def gromov_wasserstein(pair: Pair) -> float:
    """The mean squared difference of Euclidean distances, under the best matching found.

    The entropic plan is refined to a one-to-one matching, so the value is the cost of a real
    coupling: an upper bound on the optimum, which is NP-hard to find.
    """
    require_memory(80 * pair.n**2, "the distances between all pairs of samples")
    a, b = pair.x.distances(), pair.y.distances()
    _, entropic = linear_sum_assignment(_entropic_gain(a - a.mean(), b - b.mean()), maximize=True)
    # Distances of high-rank features are nearly equal, and the search can then end above the cost
    # of matching each sample with itself.
    return min(_descend(a, b, entropic), _descend(a, b, np.arange(pair.n)))


def _descend(a: np.ndarray, b: np.ndarray, match: np.ndarray) -> float:
    best = math.inf
    while (cost := float(np.square(a - b[np.ix_(match, match)]).mean())) < best:
        # The cost is concave in the plan, so the best step of a descent ends at a matching.
        best, match = cost, linear_sum_assignment(a @ b[match], maximize=True)[1]
    return best


def pot() -> ModuleType:
    """The POT package, or an error that says how to install it."""
    try:
        import ot
    except ImportError:
        raise KnowmatError(
            "soft_matching and gromov_wasserstein need the POT package. In a clone of knowmat, "
            'run: pip install ".[studies]"'
        ) from None
    return ot


def _entropic_gain(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a·T·b at the entropic plan T: what matching sample i with sample j gains, (n, n)."""
    ot = pot()
    weights = ot.unif(len(a))
    gain = np.outer(a.mean(1), b.mean(1))
    for strength in _COOLING:
        cost = gain.mean(0) + gain.mean(1, keepdims=True) - gain
        cost /= cost.std() or 1
        # Shifting a row or a column leaves the plan alone; a zero in each keeps it from emptying.
        cost -= cost.min(1, keepdims=True)
        cost -= cost.min(0)
        plan = ot.sinkhorn(
            weights, weights, cost.clip(max=60 * strength), strength, numItermax=30, warn=False
        )
        _check(plan, "gromov_wasserstein", 0.9)
        gain = a @ plan @ b
    return gain


def _check(plan: np.ndarray, measure: str, slack: float) -> None:
    off = max(np.abs(plan.sum(axis) - 1 / plan.shape[1 - axis]).sum() for axis in (0, 1))
    if not off < slack:
        raise Inexact(
            f"The transport plan of {measure} is degenerate: it misplaces {off:.2g} of a total "
            "mass of 1, so its cost would mean nothing. Look for extreme outliers in the features, "
            "or choose other measures."
        )

"""The statistics that the studies report: concordance, intervals, partial correlation, nulls."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from scipy.stats import rankdata

from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput

__all__ = ["Estimate", "Null", "bootstrap", "kendall_w", "partial_spearman", "permutation_null"]

_BLOCK = 1 << 22


@dataclass(frozen=True)
class Estimate:
    """A statistic of `n` samples, and its interval from `low` to `high` (NaN for one sample)."""

    value: float
    low: float
    high: float
    n: int


@dataclass(frozen=True)
class Null:
    """A statistic's observed `value`, its `p_value`, and its `draws` under shuffling."""

    value: float
    p_value: float
    draws: np.ndarray = field(repr=False, compare=False)


def kendall_w(scores: Any) -> float:
    """Kendall's coefficient of concordance of (raters, items) scores, corrected for ties.

    It is 1 when all raters order the items alike, and 0 when their ranks cancel out.
    """
    table = _numbers(scores, "scores")
    if table.ndim != 2 or min(table.shape) < 2:
        raise InvalidInput(
            f"kendall_w needs a table of 2 or more raters by 2 or more items, not {table.shape}."
        )
    ranks = rankdata(table, axis=1) - (table.shape[1] + 1) / 2
    # The spread of tied ranks is (n³ − n − Σ(t³ − t)) / 12, which is the usual correction.
    spread = np.square(ranks).sum()
    if spread == 0:
        raise InvalidInput(
            "Every rater gives all items one score, so there is no order to compare."
        )
    return float(np.square(ranks.sum(0)).sum() / (len(table) * spread))


def partial_spearman(x: Any, y: Any, given: Any) -> float:
    """The rank correlation of x and y, both (n,), after regressing out `given`, (n,) or (n, k)."""
    x, y, given = _paired((x, y, given))
    if x.ndim != 1 or y.ndim != 1 or given.ndim > 2:
        raise InvalidInput("partial_spearman takes x and y of shape (n,), given (n,) or (n, k).")
    ranks = rankdata(np.column_stack([x, y, given]), axis=0) - (len(x) + 1) / 2
    if len(x) <= ranks.shape[1]:
        raise InvalidInput(
            f"partial_spearman needs {ranks.shape[1] + 1} or more samples here, not {len(x)}."
        )
    pair, controls = ranks[:, :2], ranks[:, 2:]
    rest = pair - controls @ np.linalg.lstsq(controls, pair, rcond=None)[0]
    norms = np.linalg.norm(rest, axis=0)
    if (norms <= 1e-10 * np.linalg.norm(pair, axis=0)).any():
        raise InvalidInput(
            "x or y is constant, or `given` fixes its order, so nothing is left to correlate."
        )
    return float(np.clip(rest[:, 0] @ rest[:, 1] / norms.prod(), -1, 1))


def bootstrap(
    statistic: Callable[..., Any],
    *samples: Any,
    resamples: int = 10_000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """`statistic(*samples)` with its percentile bootstrap interval.

    The statistic gets float64 NumPy arrays, resampled together along their first axis. A resample
    on which it is undefined (it raises `InvalidInput` or gives NaN) is left out. The interval
    holds the share `confidence` of the values on `resamples` resamples, drawn with `seed`.
    """
    arrays = _paired(samples)
    resamples, seed = whole(resamples, "resamples", 1), whole(seed, "seed", 0)
    if not 0 < confidence < 1:
        raise InvalidInput(f"confidence lies between 0 and 1, such as 0.95, not {confidence}.")
    n, value = len(arrays[0]), _observed(statistic, arrays)
    if n == 1:
        return Estimate(value, math.nan, math.nan, n)
    rng = np.random.default_rng(seed)
    at_once = len(arrays) == 1 and arrays[0].ndim == 1 and _takes_axis(statistic)
    step = max(1, _BLOCK // n)
    draws: list[float] = []
    for first in range(0, resamples, step):
        picks = rng.integers(n, size=(min(step, resamples - first), n))
        if at_once:
            draws.extend(statistic(arrays[0][picks], axis=1))
            continue
        for pick in picks:
            with suppress(InvalidInput):
                draws.append(float(statistic(*(array[pick] for array in arrays))))
    defined = [draw for draw in draws if not math.isnan(draw)]
    if not defined:
        return Estimate(value, math.nan, math.nan, n)
    low, high = np.quantile(defined, [(1 - confidence) / 2, (1 + confidence) / 2])
    return Estimate(value, float(low), float(high), n)


def permutation_null(
    statistic: Callable[..., Any],
    *samples: Any,
    permutations: int = 9_999,
    alternative: Literal["greater", "less", "two-sided"] = "greater",
    seed: int = 0,
) -> Null:
    """How `statistic(*samples)` compares with its values once the pairing is broken.

    With several samples, the rows of the first are shuffled against the rest. With one table, as
    for `kendall_w`, each of its rows is shuffled on its own. The p-value counts the observed value
    among the `permutations` draws, so it is never 0. `alternative` names the tail that counts.
    """
    arrays = _paired(samples)
    permutations, seed = whole(permutations, "permutations", 1), whole(seed, "seed", 0)
    if alternative not in ("greater", "less", "two-sided"):
        raise InvalidInput(f"alternative is 'greater', 'less' or 'two-sided', not {alternative!r}.")
    first, *rest = arrays
    if not rest and first.ndim != 2:
        raise InvalidInput("permutation_null takes two or more paired samples, or one 2-D table.")
    rng = np.random.default_rng(seed)
    value = _observed(statistic, arrays)
    draws = np.empty(permutations)
    for i in range(permutations):
        draws[i] = statistic(rng.permutation(first) if rest else rng.permuted(first, axis=1), *rest)
    if math.isnan(value) or np.isnan(draws).any():
        raise InvalidInput("The statistic is NaN on these samples, so it has no p-value.")
    # A shuffle that gives the observed value again must count, whichever way it was rounded.
    slack = 1e-12 * abs(value)
    above = (1 + int((draws >= value - slack).sum())) / (1 + permutations)
    below = (1 + int((draws <= value + slack).sum())) / (1 + permutations)
    p = {"greater": above, "less": below, "two-sided": min(1.0, 2 * min(above, below))}
    return Null(value, p[alternative], draws)


def _numbers(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise InvalidInput(f"{name} must be a rectangular array of real numbers.") from None
    if not array.ndim or not array.size:
        raise InvalidInput(f"{name} must hold one or more values, not shape {array.shape}.")
    if not np.isfinite(array).all():
        raise InvalidInput(f"{name} holds NaN or infinity. Leave those samples out first.")
    return array


def _paired(samples: tuple[Any, ...]) -> list[np.ndarray]:
    arrays = [_numbers(sample, f"Sample {i}") for i, sample in enumerate(samples, 1)]
    if len({len(array) for array in arrays}) != 1:
        raise InvalidInput(
            "Give one or more samples with a row for each observation; these have "
            f"{[len(array) for array in arrays]} rows."
        )
    return arrays


def _observed(statistic: Callable[..., Any], arrays: list[np.ndarray]) -> float:
    try:
        return float(statistic(*arrays))
    except TypeError as error:
        raise InvalidInput(
            f"The statistic must take {len(arrays)} NumPy array(s) and return one number, as "
            f"np.mean or `lambda a, b: spearmanr(a, b).statistic` does: {error}"
        ) from error


def _takes_axis(statistic: Callable[..., Any]) -> bool:
    try:
        return "axis" in inspect.signature(statistic).parameters
    except (TypeError, ValueError):
        return False

"""Tests made from what each measure declares: each invariance holds, and no other does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowmat.similarity import MEASURES

N, P = 24, 6
CHANGES = {
    "translation": lambda Y, rng: Y + rng.normal(size=P),
    "scale": lambda Y, rng: Y * rng.uniform(2, 9),
    "permutation": lambda Y, rng: np.roll(Y, rng.integers(1, P), 1),
    "orthogonal": lambda Y, rng: Y @ np.linalg.qr(rng.normal(size=(P, P)))[0],
    "diagonal": lambda Y, rng: Y * rng.permutation(np.geomspace(1e-3, 2, P)),
    "linear": lambda Y, rng: Y @ (rng.normal(size=(P, P)) * np.geomspace(1e-3, 2, P)),
    "logit_shift": lambda Y, rng: Y + rng.normal(size=(N, 1)),
}
DECLARED = [(name, change) for name, m in MEASURES.items() for change in sorted(m.invariances)]
OTHERS = [(name, c) for name, m in MEASURES.items() for c in CHANGES if c not in m.invariances]


def before_and_after(name, change, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(1, 1, (N, P))
    Y = X + rng.normal(0, 0.5, (N, P))
    return MEASURES[name](X, Y), MEASURES[name](X, CHANGES[change](Y, rng))


@pytest.mark.parametrize(("name", "change"), DECLARED)
@pytest.mark.parametrize("seed", range(2))
def test_a_declared_invariance_holds(name, change, seed):
    before, after = before_and_after(name, change, seed)
    assert after == pytest.approx(before, rel=1e-8)


@pytest.mark.parametrize(("name", "change"), OTHERS)
def test_any_other_change_is_seen(name, change):
    before, after = before_and_after(name, change, 0)
    assert after != pytest.approx(before, rel=1e-3)


@pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)
@given(st.integers(0, 1000))
def test_the_declared_direction_and_bounds(measure, seed):
    X, Y = np.random.default_rng(seed).normal(size=(2, N, P))
    best = 0 if measure.is_distance else 1
    assert measure(X, X) == pytest.approx(best, abs=1e-6)
    assert abs(measure(X, Y) - best) > 0.05
    assert measure.bounds[0] <= measure(X, Y) <= measure.bounds[1]

import math

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import knowmat as km

# Median coherence in the paper: six attacks down, six networks across.
PAPER = [
    [0.0303, 0.0606, 0.05, 0.0932, 0.453, 0.191],
    [0.0998, 0.216, 0.203, 0.338, 1.72, 1.25],
    [0.0239, 0.0272, 0.037, 0.0547, 0.168, 0.0619],
    [0.0164, 0.01, 0.0108, 0.015, 0.099, 0.0255],
    [0.113, 0.192, 0.228, 0.229, 1.28, 0.837],
    [0.0146, 0.0273, 0.0183, 0.0373, 0.228, 0.0834],
]


def test_kendall_w_of_the_papers_table():
    assert round(km.stats.kendall_w(np.transpose(PAPER)), 4) == 0.9206
    assert round(km.stats.kendall_w(torch.tensor(PAPER, requires_grad=True).T), 4) == 0.9206


@given(st.integers(2, 7), st.integers(3, 9), st.integers(0, 1000))
def test_kendall_w_with_ties_is_friedmans_statistic_rescaled(raters, items, seed):
    scores = np.random.default_rng(seed).integers(4, size=(raters, items))
    scores[0, :2] = 0, 1
    friedman = scipy.stats.friedmanchisquare(*scores.T).statistic
    assert km.stats.kendall_w(scores) == pytest.approx(friedman / (raters * (items - 1)), abs=1e-12)


@given(st.integers(1, 3), st.integers(0, 1000))
def test_partial_spearman_agrees_with_the_inverse_correlation_matrix(controls, seed):
    rng = np.random.default_rng(seed)
    table = (rng.normal(size=(40, 2 + controls)) + rng.normal(size=(40, 1))).round(1)
    precision = np.linalg.inv(scipy.stats.spearmanr(table).statistic)
    expected = -precision[0, 1] / math.sqrt(precision[0, 0] * precision[1, 1])
    actual = km.stats.partial_spearman(table[:, 0], table[:, 1], table[:, 2:].squeeze())
    assert actual == pytest.approx(expected, abs=1e-10)


def test_a_constant_control_leaves_spearman():
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    expected = scipy.stats.spearmanr(x, y).statistic
    assert km.stats.partial_spearman(x, y, np.ones(30)) == pytest.approx(expected)


def test_bootstrap_agrees_with_scipy():
    values = np.random.default_rng(0).lognormal(size=200)
    ours = km.stats.bootstrap(np.mean, values, confidence=0.9)
    theirs = scipy.stats.bootstrap(
        (values,), np.mean, method="percentile", confidence_level=0.9, random_state=1
    ).confidence_interval
    assert (ours.value, ours.n) == (values.mean(), 200)
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs), rel=0.01)


def test_bootstrap_is_seeded_and_the_same_with_or_without_an_axis():
    values = np.random.default_rng(0).normal(size=30)
    fast = km.stats.bootstrap(np.median, values, resamples=200)
    assert fast == km.stats.bootstrap(lambda v: np.median(v), values, resamples=200)
    assert fast != km.stats.bootstrap(np.median, values, resamples=200, seed=1)


def test_bootstrap_keeps_pairs_together():
    x = np.random.default_rng(0).normal(size=20)
    gap = km.stats.bootstrap(lambda a, b: (b - a).mean(), x, x + 1, resamples=50)
    assert (gap.low, gap.high) == pytest.approx((1, 1))


def test_bootstrap_leaves_out_undefined_resamples_and_one_sample_has_no_interval():
    x, y, z = np.random.default_rng(0).normal(size=(3, 5))
    few = km.stats.bootstrap(km.stats.partial_spearman, x, y, z, resamples=200)
    assert -1 <= few.low < few.high <= 1
    assert math.isnan(km.stats.bootstrap(np.mean, [2.0]).low)


@pytest.mark.parametrize("alternative", ["greater", "less", "two-sided"])
def test_permutation_null_approaches_the_exact_test(alternative):
    x, y = np.random.default_rng(3).normal(size=(2, 6))
    exact = scipy.stats.permutation_test(
        (x,), lambda a: a @ y, permutation_type="pairings", alternative=alternative
    )
    ours = km.stats.permutation_null(np.dot, x, y, alternative=alternative)
    assert ours.p_value == pytest.approx(exact.pvalue, abs=0.025)


def test_the_null_of_kendall_w_shuffles_each_rater():
    null = km.stats.permutation_null(km.stats.kendall_w, np.transpose(PAPER), permutations=999)
    assert null.p_value == 1 / 1000
    assert null.draws.mean() == pytest.approx(1 / 6, abs=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.stats.kendall_w([[1, 2, 3]]), "2 or more raters"),
        (lambda: km.stats.kendall_w([[1, 1], [2, 2]]), "one score"),
        (lambda: km.stats.kendall_w([[1, math.nan], [2, 3]]), "NaN"),
        (lambda: km.stats.kendall_w([[1, 2], [2]]), "rectangular"),
        (lambda: km.stats.partial_spearman([1, 2, 3], [3, 1, 2], [2, 1, 3]), "4 or more"),
        (lambda: km.stats.partial_spearman(range(5), [3, 1, 2, 5, 0], range(5)), "nothing is left"),
        (lambda: km.stats.bootstrap(np.mean, []), "one or more values"),
        (lambda: km.stats.bootstrap(np.dot, [1, 2], [1]), r"\[2, 1\] rows"),
        (lambda: km.stats.bootstrap(np.mean, [1, 2], confidence=95), "between 0 and 1"),
        (lambda: km.stats.bootstrap(np.mean, [1, 2], seed=-1), "seed must be"),
        (lambda: km.stats.permutation_null(np.mean, [1, 2]), "paired samples"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(km.InvalidInput, match=message):
        call()


@pytest.mark.parametrize("statistic", [scipy.stats.spearmanr, torch.dot])
def test_a_statistic_must_give_one_number_from_arrays(statistic):
    for method in (km.stats.bootstrap, km.stats.permutation_null):
        with pytest.raises(km.InvalidInput, match="return one number"):
            method(statistic, np.arange(5), np.arange(5))

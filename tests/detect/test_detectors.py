import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import norm

import knowmat as km
from knowmat.detect import DETECTORS, fit, metrics


def blobs(n, seed, width=6):
    """Three classes around fixed centres."""
    labels = np.arange(n) % 3
    centres = 3 * np.random.default_rng(9).normal(size=(3, width))
    return centres[labels] + np.random.default_rng(seed).normal(size=(n, width)), labels


def ledoit_wolf(x):
    """The estimator as Ledoit and Wolf (2004) write it."""
    x = x - x.mean(0)
    n, p = x.shape
    sample = x.T @ x / n
    target = np.trace(sample) / p * np.eye(p)
    spread = np.square(sample - target).sum()
    noise = min(sum(np.square(np.outer(row, row) - sample).sum() for row in x) / n**2, spread)
    return noise / spread * target + (1 - noise / spread) * sample


def test_scores_match_their_definitions():
    (x, labels), (z, _) = blobs(90, 0), blobs(20, 1)
    scores = fit(x, labels).score(z)
    scale = np.sqrt(x.var(0).mean())
    distances = [
        cdist(z, own.mean(0)[None], "mahalanobis", VI=np.linalg.inv(ledoit_wolf(own)))[:, 0]
        for own in (x[labels == c] for c in range(3))
    ]
    np.testing.assert_allclose(scores["mahalanobis"], np.min(distances, 0), rtol=1e-9)
    np.testing.assert_allclose(scores["knn"] * scale, np.sort(cdist(z, x))[:, :10].mean(1))
    widths = x.std(0, ddof=1) * 90 ** (-1 / 10) / scale
    density = norm.pdf(z[:, None] / scale, x / scale, widths).prod(2).mean(1)
    np.testing.assert_allclose(scores["kde"], -np.log(density), rtol=1e-9)


def test_each_detector_finds_outliers_and_is_at_chance_without_them():
    detectors = fit(*blobs(300, 0))
    clean, same = detectors.score(blobs(300, 1)[0]), detectors.score(blobs(300, 2)[0])
    far = detectors.score(blobs(300, 3)[0] + 5 * np.random.default_rng(4).normal(size=(300, 6)))
    assert tuple(clean) == DETECTORS
    for name in DETECTORS:
        assert metrics(clean[name], far[name])["auroc"] > 0.95
        assert abs(metrics(clean[name], same[name])["auroc"] - 0.5) < 0.07


def test_the_reduction_keeps_distances_within_the_leading_directions():
    (x, labels), (z, _) = blobs(90, 0), blobs(20, 1)
    basis = np.linalg.qr(np.random.default_rng(2).normal(size=(50, 50)))[0]
    small = fit(x, labels).score(z)
    wide = fit(x @ basis[:6], labels, dimensions=20).score(z @ basis[:6] + 5 * basis[7])
    for name in ("mahalanobis", "knn"):
        np.testing.assert_allclose(wide[name], small[name], rtol=1e-7)


def test_units_do_not_matter_and_the_seed_is_the_only_randomness():
    (x, labels), (z, _) = blobs(60, 0, 30), blobs(10, 1, 30)
    state = np.random.get_state()[1].copy()
    plain = fit(torch.tensor(x), torch.tensor(labels), dimensions=8).score(z)
    tiny = fit(x * 2.0**-40, labels, dimensions=8).score(z * 2.0**-40)
    assert (np.random.get_state()[1] == state).all()
    for name in DETECTORS:
        np.testing.assert_allclose(tiny[name], plain[name], rtol=1e-6)
    other = fit(x, labels, detectors="iforest", dimensions=8, seed=1).score(z)
    assert list(other) == ["iforest"] and (other["iforest"] != plain["iforest"]).any()


def test_a_dead_feature_leaves_scores_finite():
    (x, labels), (z, _) = blobs(60, 0), blobs(10, 1)
    x[:, 0] = 0
    assert all(np.isfinite(score).all() for score in fit(x, labels).score(z).values())


def test_scoring_what_was_fitted_warns():
    x, labels = blobs(60, 0)
    with pytest.warns(UserWarning, match="2 of these 3 samples"):
        fit(x[1:], labels[1:], detectors=["knn"]).score(x[:3])


scores = st.lists(st.integers(0, 8), min_size=1, max_size=40).map(np.array)


@given(clean=scores, attacked=scores)
def test_metrics_match_counting(clean, attacked):
    found = metrics(clean, attacked)
    assert found["auroc"] == pytest.approx((np.sign(attacked[:, None] - clean).mean() + 1) / 2)
    precisions = [(attacked >= t).sum() / (np.r_[clean, attacked] >= t).sum() for t in attacked]
    assert found["aupr"] == pytest.approx(np.mean(precisions))
    threshold = max(t for t in attacked if (attacked >= t).mean() >= 0.95)
    assert found["fpr95"] == pytest.approx((clean >= threshold).mean())


X, LABELS = blobs(30, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(X[:9], LABELS[:9]), "more than 10 distinct"),
        (lambda: fit(0 * X, LABELS), "features vary"),
        (lambda: fit(X * np.nan, LABELS), "NaN"),
        (lambda: fit(X[:, 0], LABELS), "samples, features"),
        (lambda: fit(X, LABELS[1:]), "one label for each"),
        (lambda: fit(X, [7, *LABELS[1:]]), "Class 7 has 1"),
        (lambda: fit(X, LABELS, detectors=["lof"]), "among mahalanobis"),
        (lambda: fit(X, LABELS, dimensions=0), "1 or more"),
        (lambda: fit(X, LABELS, detectors=["knn"]).score(X[:, 1:]), "fitted on 6"),
        (lambda: metrics([1.0], []), "adversarial must be"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(km.InvalidInput, match=message):
        call()

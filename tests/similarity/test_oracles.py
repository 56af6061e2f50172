"""Each measure against a second implementation that follows its definition literally."""

import itertools
import math

import numpy as np
import ot
import pytest
import scipy.linalg
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist, jensenshannon, pdist
from scipy.special import softmax
from sklearn.decomposition import PCA

import knowmat as km
from knowmat.similarity import _geometry


def centred(X):
    return X - X.mean(0)


def hsic(K, L):
    """Song et al.'s unbiased estimator, on whole Gram matrices."""
    n, K, L = len(K), K - np.diag(K.diagonal()), L - np.diag(L.diagonal())
    terms = np.trace(K @ L) + K.sum() * L.sum() / (n - 1) / (n - 2) - 2 * (K @ L).sum() / (n - 2)
    return terms / n / (n - 3)


def cka(X, Y):
    K, L = X @ X.T, Y @ Y.T
    return hsic(K, L) / math.sqrt(hsic(K, K) * hsic(L, L))


def procrustes(X, Y):
    width = max(X.shape[1], Y.shape[1])
    X, Y = (np.pad(centred(Z), [(0, 0), (0, width - Z.shape[1])]) for Z in (X, Y))
    return np.linalg.norm(X @ scipy.linalg.orthogonal_procrustes(X, Y)[0] - Y)


def bures(X, Y):
    def root(S):
        values, vectors = np.linalg.eigh(S)
        return vectors * np.sqrt(np.where(values > 1e-13 * values[-1], values, 0)) @ vectors.T

    K, L = (centred(Z) @ centred(Z).T for Z in (X, Y))
    return np.trace(root(root(K) @ L @ root(K))) / math.sqrt(np.trace(K) * np.trace(L))


def soft_matching(X, Y):
    """Uniform transport is an assignment between copies of the units."""
    copies = math.lcm(X.shape[1], Y.shape[1])
    cost = cdist(*(centred(Z).T.repeat(copies // Z.shape[1], 0) for Z in (X, Y)), "sqeuclidean")
    return math.sqrt(cost[linear_sum_assignment(cost)].mean())


def distance_correlation(X, Y):
    def u_centred(Z):
        D, n = cdist(Z, Z), len(Z)
        D = D - D.sum(0) / (n - 2) - D.sum(1)[:, None] / (n - 2) + D.sum() / (n - 1) / (n - 2)
        return D - np.diag(D.diagonal())

    A, B = u_centred(X), u_centred(Y)
    return math.sqrt(max(0, (A * B).sum() / math.sqrt((A * A).sum() * (B * B).sum())))


def cca(X, Y):
    return np.cos(scipy.linalg.subspace_angles(centred(X), centred(Y))).mean()


def pwcca(X, Y):
    """From the generalised eigenproblem of the covariances."""
    X, Y, k = centred(X), centred(Y), min(X.shape[1], Y.shape[1])
    squares, vectors = scipy.linalg.eigh(X.T @ Y @ np.linalg.solve(Y.T @ Y, Y.T @ X), X.T @ X)
    weights = np.abs((X @ vectors[:, -k:]).T @ X).sum(1)
    return weights @ np.sqrt(squares[-k:]) / weights.sum()


ORACLES = {
    "cka": cka,
    "angular_cka": lambda X, Y: math.acos(cka(X, Y)),
    "procrustes": procrustes,
    "bures": bures,
    "soft_matching": soft_matching,
    "rsa": lambda X, Y: scipy.stats.spearmanr(pdist(X, "cosine"), pdist(Y, "cosine")).statistic,
    "distance_correlation": distance_correlation,
    "cca": cca,
    "pwcca": pwcca,
    "svcca": lambda X, Y: cca(*(PCA(0.99, svd_solver="full").fit_transform(Z) for Z in (X, Y))),
}


def related(n, p, q, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(1, 1, (n, p)) * rng.lognormal(size=p)
    return X, np.tanh(X @ rng.normal(size=(p, q))) + rng.normal(0.5, 0.3, (n, q))


def test_every_measure_has_an_oracle():
    assert {*ORACLES, "output_jsd", "gromov_wasserstein"} == set(km.similarity.MEASURES)


@pytest.mark.parametrize("name", ORACLES)
@given(st.integers(4, 40), st.integers(2, 14), st.integers(2, 14), st.integers(0, 1000))
def test_agrees_on_tall_and_wide_features(name, n, p, q, seed):
    X, Y = related(n + 25 * ("cca" in name), p, q, seed)
    expected = ORACLES[name](X, Y)
    assert km.similarity.MEASURES[name](X, Y) == pytest.approx(expected, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("name", ORACLES)
def test_agrees_on_photographs(name, data):
    images = np.load(data / "cifar10" / "test.npz")["images"][:300]
    X, Y = images[:, 2::8, 2::8].reshape(300, -1), images[:, ::4, ::8, 1].reshape(300, -1)
    expected = ORACLES[name](X.astype(float), Y.astype(float))
    assert km.similarity.MEASURES[name](X, Y) == pytest.approx(expected, rel=1e-6)


def test_output_jsd_agrees_with_scipy(monkeypatch):
    monkeypatch.setattr(_geometry, "_BLOCK", 50)
    a, b = related(30, 7, 7, 0)
    expected = jensenshannon(softmax(a, 1), softmax(b, 1), axis=1).mean()
    assert km.similarity.output_jsd(a, b) == pytest.approx(expected, rel=1e-9)


def test_distance_correlation_is_the_same_in_blocks(monkeypatch):
    monkeypatch.setattr(_geometry, "_BLOCK", 7 * 40)
    X, Y = related(40, 5, 3, 0)
    assert km.similarity.distance_correlation(X, Y) == pytest.approx(distance_correlation(X, Y))


@pytest.mark.parametrize("seed", range(4))
def test_gromov_wasserstein_finds_the_best_of_all_matchings_for_similar_shapes(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(7, 3))
    Y = rng.permutation(X + 0.1 * rng.normal(size=X.shape))
    A, B = cdist(X, X), cdist(Y, Y)
    best = min(np.square(A - B[np.ix_(m, m)]).mean() for m in itertools.permutations(range(7)))
    assert km.similarity.gromov_wasserstein(X, Y) == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_gromov_wasserstein_agrees_with_pot_at_any_scale(scale):
    # At large scales POT's entropic solver returns an empty plan and 0. Its exact one is started
    # from the true matching here, which knowmat has to find.
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 6)) * rng.lognormal(size=6)
    Y = X + 0.03 * rng.normal(size=X.shape)
    expected = ot.gromov.gromov_wasserstein2(cdist(X, X), cdist(Y, Y), G0=np.eye(80) / 80)
    actual = km.similarity.gromov_wasserstein(scale * X, scale * rng.permutation(Y))
    assert actual / scale**2 == pytest.approx(expected, rel=1e-6)


def test_gromov_wasserstein_is_no_worse_than_matching_each_sample_with_itself():
    X, noise = np.random.default_rng(0).normal(size=(2, 50, 500))
    Y = X + 0.2 * noise
    paired = np.square(cdist(X, X) - cdist(Y, Y)).mean()
    assert km.similarity.gromov_wasserstein(X, Y) <= paired * (1 + 1e-9)

"""Six one-class detectors on a shared truncated SVD, and how well their scores separate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from knowmat.analysis.detector_data import array, classes, digests, require_sklearn, warn_if_seen
from knowmat.analysis.gaussians import Score, class_gaussians, squared
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput

DETECTORS = ("mahalanobis", "knn", "kde", "gmm", "ocsvm", "iforest")
_NEIGHBOURS = _COMPONENTS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Detectors:
    """Detectors fitted on one representation. Made by `fit`."""

    _width: int
    _reduce: Score
    _scores: dict[str, Score]
    _seen: frozenset[int]

    def score(self, features: Any) -> dict[str, np.ndarray]:
        """(N, p) features -> each detector's (N,) scores, higher for a more suspect sample."""
        values = array(features, "features", 2)
        if values.shape[1] != self._width:
            raise InvalidInput(
                f"These detectors were fitted on {self._width} features a sample, not "
                f"{values.shape[1]}. Use the same model and representation."
            )
        warn_if_seen(values, self._seen)
        blocks = [self._reduce(values[i : i + 1024]) for i in range(0, len(values), 1024)]
        return {
            name: np.concatenate([score(block) for block in blocks])
            for name, score in self._scores.items()
        }

    def __repr__(self) -> str:
        return f"<Detectors {', '.join(self._scores)} on {self._width} features>"


def fit(
    features: Any,
    labels: Any,
    *,
    detectors: Sequence[str] = DETECTORS,
    dimensions: int = 256,
    seed: int = 0,
) -> Detectors:
    """Fit detectors on the (N, p) features of clean inputs, reduced to at most `dimensions`.

    `labels`, (N,), are their classes, which the Mahalanobis detector models one by one.
    """
    require_sklearn()
    detectors = [detectors] if isinstance(detectors, str) else list(detectors)
    if not detectors or not set(detectors) <= set(DETECTORS):
        raise InvalidInput(f"Choose detectors among {', '.join(DETECTORS)}, not {detectors}.")
    dimensions = whole(dimensions, "dimensions", 1)
    values = array(features, "features", 2)
    seen = frozenset(digests(values))
    if len(seen) <= _NEIGHBOURS:
        raise InvalidInput(
            f"The detectors need more than {_NEIGHBOURS} distinct samples, and these features "
            f"have {len(seen)}. Fit on more inputs, and check that the features vary."
        )
    groups = classes(labels, len(values)) if "mahalanobis" in detectors else []
    reduce = _reduction(values, dimensions, seed)
    reduced = reduce(values)
    makers: dict[str, Callable[[], Score]] = {
        "mahalanobis": lambda: _mahalanobis(reduced, groups),
        "knn": lambda: _knn(reduced),
        "kde": lambda: _kde(reduced),
        "gmm": lambda: _gmm(reduced, seed),
        "ocsvm": lambda: _ocsvm(reduced),
        "iforest": lambda: _iforest(reduced, seed),
    }
    return Detectors(values.shape[1], reduce, {name: makers[name]() for name in detectors}, seen)


def metrics(clean: Any, adversarial: Any) -> dict[str, float]:
    """`auroc`, `aupr` and `fpr95` (clean inputs flagged when 95% of attacks are) from two (N,)."""
    require_sklearn()
    from sklearn.metrics import auc, average_precision_score, roc_curve

    negatives, positives = array(clean, "clean", 1), array(adversarial, "adversarial", 1)
    scores = np.concatenate([negatives, positives])
    truth = np.arange(len(scores)) >= len(negatives)
    false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
    return {
        "auroc": float(auc(false, true)),
        "aupr": float(average_precision_score(truth, scores)),
        "fpr95": float(false[np.argmax(true >= 0.95)]),
    }


def _reduction(values: np.ndarray, dimensions: int, seed: int) -> Score:
    from sklearn.utils.extmath import randomized_svd

    basis = None
    if values.shape[1] > dimensions:
        _, weights, basis = randomized_svd(values, dimensions, n_iter=5, random_state=seed)
        # Directions beyond the rank hold rounding noise, which the detectors would amplify.
        basis = basis[weights > 100 * np.finfo(values.dtype).eps * weights[0]]

    def project(block: np.ndarray) -> np.ndarray:
        return (block if basis is None else block @ basis.T).astype(np.float64)

    # One common scale frees the scores from the features' units and keeps their geometry.
    scale = np.sqrt(project(values).var(0).mean())
    return lambda block: project(block) / scale


def _mahalanobis(clean: np.ndarray, groups: list[np.ndarray]) -> Score:
    gaussians = class_gaussians(clean, groups)
    return lambda z: np.sqrt(np.min([squared(z - m, p) for m, p in gaussians], 0))


def _knn(clean: np.ndarray) -> Score:
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=_NEIGHBOURS).fit(clean)
    return lambda z: index.kneighbors(z)[0].mean(1)


def _kde(clean: np.ndarray) -> Score:
    """A Gaussian product kernel with Scott's widths. scikit-learn's ignore the data's spread."""
    from sklearn.metrics.pairwise import euclidean_distances

    n, p = clean.shape
    widths = clean.std(0, ddof=1).clip(1e-3) * n ** (-1 / (p + 4))
    centres, constant = clean / widths, np.log(n) + np.log(widths * np.sqrt(2 * np.pi)).sum()
    return lambda z: (
        constant - logsumexp(-euclidean_distances(z / widths, centres, squared=True) / 2, axis=1)
    )


def _gmm(clean: np.ndarray, seed: int) -> Score:
    from sklearn.mixture import GaussianMixture

    mixture = GaussianMixture(_COMPONENTS, covariance_type="diag", random_state=seed).fit(clean)
    return lambda z: -mixture.score_samples(z)


def _ocsvm(clean: np.ndarray) -> Score:
    from sklearn.svm import OneClassSVM

    machine = OneClassSVM(nu=0.05).fit(clean)
    return lambda z: -machine.decision_function(z)


def _iforest(clean: np.ndarray, seed: int) -> Score:
    from sklearn.ensemble import IsolationForest

    forest = IsolationForest(n_estimators=100, random_state=seed).fit(clean)
    return lambda z: -forest.score_samples(z)

"""Canonical correlation analysis and its two variants."""

import numpy as np

from knowmat.core.errors import InvalidInput
from knowmat.core.representations import Pair, Representation

_ENERGY = 0.99


def cca(pair: Pair) -> float:
    """The mean canonical correlation."""
    return float(np.linalg.svd(_cosines(_span(pair.x), _span(pair.y)), compute_uv=False).mean())


def pwcca(pair: Pair) -> float:
    """Canonical correlations, each weighted by how much of X its direction carries."""
    span = _span(pair.x)
    directions, correlations, _ = np.linalg.svd(_cosines(span, _span(pair.y)), full_matrices=False)
    weights = np.abs(directions.T @ (span.T @ pair.x.centred)).sum(1)
    return float(weights @ correlations / weights.sum())


def svcca(pair: Pair) -> float:
    """The mean canonical correlation of the principal components that hold 99% of the variance."""
    return float(
        np.linalg.svd(_cosines(_leading(pair.x), _leading(pair.y)), compute_uv=False).mean()
    )


def _span(representation: Representation) -> np.ndarray:
    """(n, rank): an orthonormal basis of the centred columns."""
    columns, dtype = representation.centred, representation.values.dtype
    # Equal norms keep a unit that was scaled down from passing for rounding noise.
    norms = np.linalg.norm(columns, axis=0)
    basis, sizes, _ = np.linalg.svd(columns / np.where(norms, norms, 1), full_matrices=False)
    rounding = np.finfo(np.float32 if dtype.kind == "f" and dtype.itemsize < 8 else float).eps
    noise = sizes[0] * max(10 * rounding, max(columns.shape) * np.finfo(float).eps)
    return basis[:, : int((sizes > noise).sum())]


def _leading(representation: Representation) -> np.ndarray:
    basis, sizes, _ = np.linalg.svd(representation.narrow, full_matrices=False)
    energy = np.cumsum(sizes**2)
    return basis[:, : np.searchsorted(energy, _ENERGY * energy[-1]) + 1]


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """aᵀb for two orthonormal bases. Its singular values are the canonical correlations."""
    (n, p), q = a.shape, b.shape[1]
    if p + q >= n:
        raise InvalidInput(
            f"Spans of {p:,} and {q:,} dimensions must overlap on {n:,} samples, so canonical "
            "correlations would be 1 whatever the features are. Pass several times more samples "
            "than features."
        )
    return a.T @ b

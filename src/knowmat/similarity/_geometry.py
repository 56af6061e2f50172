"""Measures of the samples' geometry: inner products, distances and angles between rows."""

import math

import numpy as np
from scipy.special import rel_entr, softmax
from scipy.stats import rankdata

from knowmat.core.errors import InvalidInput
from knowmat.core.representations import Pair, Representation, require_memory

_BLOCK = 1 << 24


def cka(pair: Pair) -> float:
    """Linear centred kernel alignment, from the unbiased estimator of HSIC."""
    x, y, n = pair.x, pair.y, pair.n

    def hsic(cross: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
        # Centred features make a Gram matrix's rows sum to 0, so without its diagonal they sum to
        # minus the squared norms, and no n × n matrix is needed.
        whole = float(np.vdot(cross, cross))
        return _u_centred(whole - a @ b, a, b, n), whole

    between, _ = hsic(pair.cross, x.squares, y.squares)
    within = [_spread(r, *hsic(r.narrow.T @ r.narrow, r.squares, r.squares)) for r in (x, y)]
    return between / math.prod(within)


def angular_cka(pair: Pair) -> float:
    """The arccosine of `cka`, in radians."""
    return math.acos(min(1.0, max(-1.0, cka(pair))))


def procrustes(pair: Pair) -> float:
    """The Frobenius distance between the centred features after the best rotation."""
    return math.sqrt(max(0.0, pair.x.squares.sum() + pair.y.squares.sum() - 2 * pair.nuclear))


def bures(pair: Pair) -> float:
    """The fidelity of the centred Gram matrices, over the root of their traces' product."""
    return pair.nuclear / math.sqrt(pair.x.squares.sum() * pair.y.squares.sum())


def rsa(pair: Pair) -> float:
    """The Spearman correlation between the two sets of cosine distances."""
    require_memory(48 * pair.n**2, "the ranks of all pairs of samples")
    a, b = _cosine_ranks(pair.x), _cosine_ranks(pair.y)
    return float(a @ b / math.sqrt((a @ a) * (b @ b)))


def distance_correlation(pair: Pair) -> float:
    """The root of the bias-corrected squared distance correlation, floored at 0."""
    n = pair.n
    products, sums = np.zeros((2, 2)), np.zeros((2, n))
    step = max(1, _BLOCK // n)
    for first in range(0, n, step):
        rows = slice(first, first + step)
        blocks = np.stack([pair.x.distances(rows), pair.y.distances(rows)])
        blocks[:, :, :step] = np.triu(blocks[:, :, :step])
        products += 2 * blocks.reshape(2, -1) @ blocks.reshape(2, -1).T
        sums[:, rows] += blocks.sum(2)
        sums[:, first:] += blocks.sum(1)
    within = [
        _spread(r, _u_centred(products[i, i], sums[i], sums[i], n), products[i, i])
        for i, r in enumerate((pair.x, pair.y))
    ]
    return math.sqrt(max(0.0, _u_centred(products[0, 1], sums[0], sums[1], n) / math.prod(within)))


def output_jsd(pair: Pair) -> float:
    """The mean root of the Jensen–Shannon divergence, in nats, between the softmaxes of logits."""
    if pair.x.values.shape != pair.y.values.shape:
        raise InvalidInput(
            f"output_jsd compares logits over the same classes; these have "
            f"{pair.x.values.shape[1]} and {pair.y.values.shape[1]} columns."
        )
    total, step = 0.0, max(1, _BLOCK // pair.x.values.shape[1])
    for first in range(0, pair.n, step):
        p, q = (softmax(r.values[first : first + step].astype(float), 1) for r in (pair.x, pair.y))
        # Doubling p, where the formula halves p + q, keeps a subnormal probability from vanishing.
        divergence = (rel_entr(2 * p, p + q) + rel_entr(2 * q, p + q)).sum(1) / 4
        total += np.sqrt(divergence.clip(0)).sum()
    return total / pair.n


def _u_centred(products: float, a: np.ndarray, b: np.ndarray, n: int) -> float:
    """⟨A, B⟩ after U-centring, from Σ AᵢⱼBᵢⱼ and the row sums of A and B, with zero diagonals."""
    return float(products - 2 * (a @ b) / (n - 2) + a.sum() * b.sum() / ((n - 1) * (n - 2)))


def _spread(representation: Representation, square: float, before_centring: float) -> float:
    if square <= 1e-12 * before_centring:
        raise InvalidInput(
            f"The samples of {representation.name} are all equally far apart, or all but one "
            "coincide, so the unbiased estimate is 0/0. Pass more varied samples."
        )
    return math.sqrt(square)


def _cosine_ranks(representation: Representation) -> np.ndarray:
    rows = representation.values.astype(float)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    if not norms.all():
        raise InvalidInput(
            f"A sample of {representation.name} is all zeros, so it has no cosine for rsa. "
            "Leave it out of both, or choose other measures."
        )
    rows /= norms
    # Repeated samples give equal cosines, which must tie however the products were rounded.
    cosines = (rows @ rows.T)[np.tri(len(rows), k=-1, dtype=bool)].round(13)
    ranks = rankdata(cosines) - (len(cosines) + 1) / 2
    if not ranks.any():
        raise InvalidInput(
            f"All samples of {representation.name} are at one angle to each other, so rsa has "
            "nothing to rank. Check that the inputs differ and that the layer is alive."
        )
    return ranks

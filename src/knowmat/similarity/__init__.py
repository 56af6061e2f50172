"""Similarity of representations: the paper's panel of nine measures, and three kinds of CCA."""

from knowmat.similarity._measures import (
    MEASURES,
    Measure,
    Score,
    angular_cka,
    bures,
    cca,
    cka,
    distance_correlation,
    gromov_wasserstein,
    output_jsd,
    panel,
    procrustes,
    pwcca,
    rsa,
    soft_matching,
    svcca,
)

__all__ = [
    "MEASURES", "Measure", "Score", "angular_cka", "bures", "cca", "cka", "distance_correlation",
    "gromov_wasserstein", "output_jsd", "panel", "procrustes", "pwcca", "rsa", "soft_matching",
    "svcca",
]  # fmt: skip

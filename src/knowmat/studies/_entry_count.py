"""The 2024 detector of the paper's authors, which counts a matrix's steady, large entries."""

import numpy as np
import torch
from torch import Tensor

from knowmat.core.outputs import Model
from knowmat.detect import represent

THRESHOLDS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
"""The values of ε. The authors score out-of-distribution inputs with 0.1."""

_AT_ONCE = 512


def spreads(model: Model, x: Tensor, groups: Tensor, rule: str = "chord") -> dict[int, Tensor]:
    """For each class in `groups`, (N,), the standard deviation of each entry of its matrices."""
    return {
        group: represent(model, x[groups == group], "matrix", rule=rule).std(0)
        for group in groups.unique().tolist()
    }


def entry_scores(
    model: Model, spread: dict[int, Tensor], x: Tensor, groups: Tensor, rule: str = "chord"
) -> dict[str, np.ndarray]:
    """For each ε, minus the number of entries above ε whose spread in the class is at most ε.

    `groups`, (N,), are the predicted classes. A class with no spread has no such entries.
    """
    counts = np.zeros((len(THRESHOLDS), len(x)))
    for group, steady in spread.items():
        for index in (groups == group).nonzero()[:, 0].split(_AT_ONCE):
            if not len(index):
                continue
            rows = represent(model, x[index], "matrix", rule=rule)
            found = torch.stack([((steady <= eps) & (rows > eps)).sum(1) for eps in THRESHOLDS])
            counts[:, index.numpy()] = found.cpu().numpy()
    return {f"eps={eps:g}": -count for eps, count in zip(THRESHOLDS, counts, strict=True)}

"""The 2024 detector of the paper's authors, which counts a matrix's steady, large entries."""

import numpy as np
import torch
from torch import Tensor

from knowmat.core.outputs import Model
from knowmat.detect import represent

THRESHOLDS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
"""The values of ε. The authors score out-of-distribution inputs with 0.1."""

_AT_ONCE = 512


def entry_scores(
    model: Model, clean: Tensor, labels: Tensor, x: Tensor, groups: Tensor, rule: str
) -> dict[str, np.ndarray]:
    """For each ε, minus the number of entries above ε whose spread in the class is at most ε.

    The spread is the standard deviation over the `clean` inputs with that label. `groups`, (N,),
    are the predicted classes of x. A class with no clean inputs has no such entries.
    """
    counts = np.zeros((len(THRESHOLDS), len(x)))
    for group in labels.unique().tolist():
        steady = represent(model, clean[labels == group], "matrix", rule=rule).std(0)
        for index in (groups == group).nonzero()[:, 0].split(_AT_ONCE):
            if not len(index):
                continue
            rows = represent(model, x[index], "matrix", rule=rule)
            found = torch.stack([((steady <= eps) & (rows > eps)).sum(1) for eps in THRESHOLDS])
            counts[:, index.numpy()] = found.cpu().numpy()
    return {f"eps={eps:g}": -count for eps, count in zip(THRESHOLDS, counts, strict=True)}

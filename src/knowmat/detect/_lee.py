"""The supervised baseline of Lee et al. (2018), without its input perturbation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.analysis.detector_data import array, classes, digests, require_sklearn, warn_if_seen
from knowmat.analysis.gaussians import Gaussians, squared, weigh
from knowmat.detect._represent import activations, batches


@dataclass(frozen=True, eq=False, repr=False)
class Lee:
    """For each layer, class means and one shared covariance. Made by `lee`."""

    _model: Callable[[Tensor], Any]
    _gaussians: Gaussians
    _seen: frozenset[int]

    def distances(self, x: Tensor) -> np.ndarray:
        """Squared Mahalanobis distance to the nearest class: (N, ...) -> (N, layers)."""
        layers = zip(_pooled(self._model, x), self._gaussians, strict=True)
        columns = [
            np.min([squared(layer - mean, precision) for mean in means], 0)
            for layer, (means, precision) in layers
        ]
        return np.stack(columns, 1)

    def tune(self, clean: Tensor, adversarial: Tensor) -> Callable[[Tensor], np.ndarray]:
        """Weigh the layers on held-out examples of one attack. Returns x -> (N,) scores."""
        combine = weigh(self.distances(clean), self.distances(adversarial))
        warn_if_seen(clean, self._seen)
        seen = self._seen.union(digests(clean), digests(adversarial))

        def score(x: Tensor) -> np.ndarray:
            distances = self.distances(x)
            warn_if_seen(x, seen)
            return combine(distances)

        return score

    def __repr__(self) -> str:
        return f"<Lee baseline on {len(self._gaussians)} layers>"


def lee(model: Callable[[Tensor], Any], x: Tensor, labels: Any) -> Lee:
    """Fit on clean inputs x, (N, ...), and their classes. Then call `tune` for each attack."""
    require_sklearn()
    from sklearn.covariance import LedoitWolf

    groups, gaussians = classes(labels, len(x)), []
    for layer in _pooled(model, x):
        means = np.stack([layer[group].mean(0) for group in groups])
        centred = np.concatenate([layer[g] - mean for g, mean in zip(groups, means, strict=True)])
        gaussians.append((means, LedoitWolf(assume_centered=True).fit(centred).precision_))
    return Lee(model, gaussians, frozenset(digests(x)))


def _pooled(model: Callable[[Tensor], Any], x: Tensor) -> list[np.ndarray]:
    """Each layer as (N, channels): feature maps averaged over space, sequences over tokens."""
    parts = [[_average(layer) for layer in activations(model, batch)] for batch in batches(x, 64)]
    return [
        array(torch.cat(layer), "the model's activations", 2).astype(np.float64)
        for layer in zip(*parts, strict=True)
    ]


def _average(layer: Tensor) -> Tensor:
    if layer.ndim == 3:
        return layer.mean(1)
    return layer.flatten(2).mean(2) if layer.ndim > 3 else layer.reshape(len(layer), -1)

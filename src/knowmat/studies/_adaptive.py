"""An attack that knows the germ detector."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.analysis.gaussians import Gaussians
from knowmat.analysis.germ import dot, germ_at, parts, statistics
from knowmat.analysis.image_detail import TINY
from knowmat.core.outputs import Model
from knowmat.models.pixels import PixelModel, per_sample
from knowmat.trace.replay.jobs import as_job

_RATE = 0.05
_DECAYS = (0.7, 0.9)


@dataclass(frozen=True, eq=False)
class Adaptive:
    """Cross a boundary, then descend the Mahalanobis score of the germ's statistics.

    It takes `steps` of Adam within `eps` of each pixel, and returns the iterate of lowest score
    among those that fool the model, or else the clean input. Within a step the slopes are held
    fixed, which gives the exact gradient for a ReLU network.
    """

    gaussians: Gaussians
    steps: int
    eps: float = 8 / 255

    def __call__(self, model: Any, pixels: Tensor, labels: Tensor) -> Tensor:
        pieces = parts(pixels)
        pairs = zip(pieces, labels.split(len(pieces[0])), strict=True)
        descents = (partial(self._descend, model, *pair) for pair in pairs)
        return torch.cat([as_job(work, model.model, self.steps + 1) for work in descents])

    def score(self, features: Tensor) -> Tensor:
        """The detector's score of (N, p) features, with its gradient."""
        means, precisions = (torch.tensor(np.stack(p)) for p in zip(*self.gaussians, strict=True))
        offsets = features[:, None] - means
        return (torch.einsum("nki,kij,nkj->nk", offsets, precisions, offsets).amin(1) + TINY).sqrt()

    def _descend(self, model: PixelModel, pixels: Tensor, labels: Tensor, network: Model) -> Tensor:
        best, lowest = pixels, torch.full((len(pixels),), math.inf, dtype=torch.float64)
        change = torch.zeros_like(pixels, requires_grad=True)
        optimiser = torch.optim.Adam([change], lr=_RATE, betas=_DECAYS)
        for _ in range(self.steps + 1):
            point = (pixels + self.eps * change.tanh()).clamp(0, 1)
            given = model.normalise(point)
            germ, x = germ_at(network, given.detach()), given.cpu().double()
            logits = germ.logits + dot(germ.slopes, x - x.detach())
            scores = self.score(statistics(x, logits, germ.slopes))

            fools = germ.predicted != labels.cpu()
            better = fools & (scores < lowest)
            best = point.detach().where(per_sample(better.to(pixels.device), pixels), best)
            lowest = scores.detach().where(better, lowest)

            loss = scores.where(fools, logits[:, 0] - logits[:, 1])
            (slope,) = torch.autograd.grad(loss.sum(), change)
            # The two losses have different scales, which Adam would remember across a switch.
            change.grad = slope / per_sample(slope.flatten(1).norm(dim=1) + TINY, slope)
            optimiser.step()
        return best

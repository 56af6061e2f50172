"""The Square attack: random search in an ℓ∞ ball, with no gradients."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knowmat.attacks._base import BuiltIn, Streams, margin, still_right
from knowmat.attacks._linf import box
from knowmat.core.errors import InvalidInput
from knowmat.core.outputs import Model

# The square's area halves at these points of a run of 10,000 queries; other runs are scaled.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


@dataclass(frozen=True, kw_only=True)
class Square(BuiltIn):
    """Push one random square at a time to ±eps, if the margin falls (Andriushchenko et al. 2020).

    Takes (N, channels, height, width). A sample stops at the first query that fools the model.
    `p_init` is the share of the image that the first squares cover, and `queries` the budget.
    """

    eps: float = 8 / 255
    queries: int = 5000
    p_init: float = 0.8

    @torch.no_grad()
    def _perturb(self, model: Model, pixels: Tensor, labels: Tensor, streams: Streams) -> Tensor:
        if pixels.ndim != 4:
            raise InvalidInput(
                f"Square needs images, (N, channels, height, width), not {tuple(pixels.shape)}. "
                "Reshape inside the model, or choose another attack."
            )
        out, todo = pixels.clone(), still_right(model, pixels, labels)
        if not len(todo):
            return out
        _, channels, height, width = pixels.shape
        low, high = box(pixels, self.eps)
        # Every iterate is a corner of the box, so it is held as "is this coordinate high?".
        stripes = np.stack([stream.random((channels, 1, width)) < 0.5 for stream in streams])
        corners = stripes.repeat(height, 2)
        leads = pixels.new_full((len(pixels),), math.inf)
        for query in range(self.queries):
            rows = todo.cpu().numpy()
            trial = corners[rows]
            if query:
                side = self._side(query - 1, height, width)
                for corner, row in zip(trial, rows, strict=True):
                    _repaint(corner, side, streams[row])
            point = high[todo].where(torch.from_numpy(trial).to(pixels.device), low[todo])
            lead = margin(model(point), labels[todo]).to(leads.dtype)
            better = lead < leads[todo]
            leads[todo[better]], out[todo[better]] = lead[better], point[better]
            accepted = better.cpu().numpy()
            corners[rows[accepted]] = trial[accepted]
            todo = todo[leads[todo] >= 0]
            if not len(todo):
                break
        return out

    def _side(self, query: int, height: int, width: int) -> int:
        share = self.p_init / 2 ** bisect_left(_HALVINGS, query * 10_000 // self.queries)
        return min(max(round(math.sqrt(share * height * width)), 1), height, width)


def _repaint(corner: np.ndarray, side: int, stream: np.random.Generator) -> None:
    channels, height, width = corner.shape
    top, left = stream.integers(height - side + 1), stream.integers(width - side + 1)
    window = corner[:, top : top + side, left : left + side]
    colour = stream.random((channels, 1, 1)) < 0.5
    # A square that changes nothing would waste its query.
    window[...] = ~colour if (window == colour).all() else colour

"""An image's fine detail, in which a small added pattern stands out. No model is involved.

Images have the shape (N, channels, height, width).
"""

import torch
from torch import Tensor
from torch.nn import functional

TINY = 1e-12
"""Added before a division or a logarithm, so that a blank image has finite statistics."""

_RIDGE = 1e-4
_FLOOR = 0.1


def details(x: Tensor) -> list[Tensor]:
    """Both kinds of detail, or x itself if it is not a batch of images."""
    return [unpredictable(x), fine_colour(x)] if x.ndim == 4 else [x]


def unpredictable(x: Tensor) -> Tensor:
    """Each value less its prediction from the rest of its 3 × 3 patch, in all channels.

    The predictor is a ridge regression fitted on the image itself.
    """
    patches = functional.unfold(_padded(x), 3)
    patches = patches - patches.mean(2, keepdim=True)
    covariance = patches @ patches.mT / patches.shape[2]
    ridge = _RIDGE * covariance.diagonal(dim1=1, dim2=2).mean(1) + TINY
    identity = torch.eye(patches.shape[1]).to(x)
    precision = torch.linalg.inv(covariance + ridge[:, None, None] * identity)
    # A row of the precision matrix, over its diagonal entry, gives that value's residual.
    centres = 9 * torch.arange(x.shape[1]) + 4
    weights = precision[:, centres] / precision[:, centres, centres, None]
    return (weights @ patches).reshape(x.shape)


def fine_colour(x: Tensor) -> Tensor:
    """x less its blur, without what the channels share. A grey image keeps all of it."""
    fine = x - blurred(x)
    return fine - fine.mean(1, keepdim=True) if x.shape[1] > 1 else fine


def levelled(detail: Tensor) -> Tensor:
    """The detail over its local size, so that edges do not drown the smooth parts."""
    power = blurred(blurred(detail.square().mean(1, keepdim=True)))
    return detail / (power + _FLOOR * power.mean((1, 2, 3), keepdim=True) + TINY).sqrt()


def blurred(x: Tensor) -> Tensor:
    """The mean of each 3 × 3 patch, with weights 1, 2, 1 along both axes."""
    x = _padded(x)
    x = x[:, :, :-2] + 2 * x[:, :, 1:-1] + x[:, :, 2:]
    return (x[..., :-2] + 2 * x[..., 1:-1] + x[..., 2:]) / 16


def _padded(x: Tensor) -> Tensor:
    return functional.pad(x, (1, 1, 1, 1), mode="replicate")

"""What the built-in attacks share: checked settings, one random stream a sample, losses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from knowmat.attacks._batch import attack_in_parts
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model

Streams = Sequence[np.random.Generator]

_COUNTS = {"steps", "queries", "candidates"}
_FRACTIONS = {"eps", "step_size", "p_init"}
_AMOUNTS = {"c", "kappa", "rate", "overshoot"}


@dataclass(frozen=True, kw_only=True)
class BuiltIn(ABC):
    """An attack whose result for a sample does not depend on the rest of its batch."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            number = isinstance(value, Real) and not isinstance(value, bool)
            if name in _COUNTS:
                whole(value, f"{type(self).__name__}: {name}", 1)
            if name in _FRACTIONS and not (number and 0 <= value <= 1):
                wanted = "between 0 and 1 (pixels are in [0, 1]: write 8/255, not 8)"
            elif name in _AMOUNTS and not (number and 0 <= value < math.inf):
                wanted = "a finite number, 0 or more"
            elif name == "random_start" and not isinstance(value, bool):
                wanted = "true or false"
            else:
                continue
            raise InvalidInput(f"{type(self).__name__}: {name} must be {wanted}, not {value!r}.")

    @leaves_as_found
    def __call__(self, model: Model, pixels: Tensor, labels: Tensor) -> Tensor:
        """The attacked `pixels`, (N, ...) in [0, 1], for a model that takes pixels."""
        # Inside a user's attack `run` has seeded this generator, and each restart draws anew.
        seed = int(torch.randint(2**31, (), device="cpu"))
        return attack_in_parts(partial(perturb, self, seed), model, pixels, labels).adversarial

    @abstractmethod
    def _perturb(self, model: Model, pixels: Tensor, labels: Tensor, streams: Streams) -> Tensor:
        """(N, ...) pixels -> (N, ...) pixels. Sample i draws from `streams[i]` alone."""


def perturb(
    attack: BuiltIn, seed: int, model: Model, pixels: Tensor, labels: Tensor, first: int
) -> Tensor:
    """Attack the part of a batch that starts at sample `first`, with a stream for each sample."""
    streams = [np.random.default_rng([seed, first + i]) for i in range(len(pixels))]
    return attack._perturb(model, pixels, labels, streams).detach()


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The label's logit less the best other one, (N,). Negative where the model is fooled."""
    others = logits.scatter(1, labels[:, None], -math.inf)
    return logits.gather(1, labels[:, None])[:, 0] - others.amax(1)


def gradient(
    model: Model, pixels: Tensor, labels: Tensor, loss: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The logits (N, C), each sample's loss (N,), and its gradient (N, ...)."""
    leaf = pixels.detach().requires_grad_()
    logits = model(leaf)
    losses = loss(logits, labels)
    return logits.detach(), losses.detach(), torch.autograd.grad(losses.sum(), leaf)[0]


def still_right(model: Model, pixels: Tensor, labels: Tensor) -> Tensor:
    """Indices of the samples that the model classifies as labelled."""
    with torch.no_grad():
        return (model(pixels).argmax(1) == labels).nonzero()[:, 0]

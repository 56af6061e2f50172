"""Gradient attacks in an ℓ∞ ball: FGSM, PGD and APGD."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from knowmat.attacks._base import BuiltIn, Streams, gradient, margin, still_right
from knowmat.core.errors import InvalidInput
from knowmat.core.outputs import Model
from knowmat.models.pixels import per_sample

_cross_entropy = partial(functional.cross_entropy, reduction="none")


@dataclass(frozen=True, kw_only=True)
class FGSM(BuiltIn):
    """One step of size `eps` along the sign of the gradient (Goodfellow et al. 2015)."""

    eps: float = 8 / 255

    def _perturb(self, model: Model, pixels: Tensor, labels: Tensor, streams: Streams) -> Tensor:
        slope = gradient(model, pixels, labels, _cross_entropy)[2]
        return (pixels + self.eps * slope.sign()).clamp(0, 1)


@dataclass(frozen=True, kw_only=True)
class PGD(BuiltIn):
    """Projected sign-gradient ascent (Madry et al. 2018). Returns the last iterate.

    It takes `steps` of `step_size` within `eps` of each pixel, from a `random_start` if asked.
    """

    eps: float = 8 / 255
    step_size: float = 2 / 255
    steps: int = 10
    random_start: bool = True

    def _perturb(self, model: Model, pixels: Tensor, labels: Tensor, streams: Streams) -> Tensor:
        low, high = box(pixels, self.eps)
        point = pixels
        if self.random_start:
            point = (pixels + self.eps * _uniform(pixels, streams)).clamp(low, high)
        for _ in range(self.steps):
            slope = gradient(model, point, labels, _cross_entropy)[2]
            point = (point + self.step_size * slope.sign()).clamp(low, high)
        return point


@dataclass(frozen=True, kw_only=True)
class APGD(BuiltIn):
    """PGD with momentum and a step that halves when progress stalls (Croce and Hein 2020).

    Returns the iterate of highest loss, among those that fool the model if any does. `loss` is
    "dlr" (difference of logits ratio; with two classes, the difference) or "ce" (cross-entropy).
    It takes `steps` steps, and no pixel moves by more than `eps`.
    """

    eps: float = 8 / 255
    steps: int = 50
    loss: str = "dlr"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in ("dlr", "ce"):
            raise InvalidInput(f"APGD: loss must be 'dlr' or 'ce', not {self.loss!r}.")

    def _perturb(self, model: Model, pixels: Tensor, labels: Tensor, streams: Streams) -> Tensor:
        out, todo = pixels.clone(), still_right(model, pixels, labels)
        if len(todo):
            noise = _uniform(pixels, streams)[todo]
            out[todo] = self._ascend(model, pixels[todo], labels[todo], noise)
        return out

    def _ascend(self, model: Model, pixels: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        objective = _dlr if self.loss == "dlr" else _cross_entropy
        low, high = box(pixels, self.eps)
        point = previous = (pixels + self.eps * noise).clamp(low, high)
        logits, loss, slope = gradient(model, point, labels, objective)
        best, best_loss, best_slope = point, loss, slope
        kept, kept_loss, kept_fools = point, loss, logits.argmax(1) != labels
        size = torch.full_like(loss, 2 * self.eps)
        rises, halved = torch.zeros_like(loss), torch.zeros_like(kept_fools)
        checkpoints, last_check, checked_loss = _checkpoints(self.steps), 0, loss

        for step in range(1, self.steps + 1):
            target = (point + per_sample(size, point) * slope.sign()).clamp(low, high)
            if step > 1:
                target = point + 0.75 * (target - point) + 0.25 * (point - previous)
            previous, point, before = point, target.clamp(low, high), loss
            logits, loss, slope = gradient(model, point, labels, objective)
            rises += loss > before

            better = per_sample(loss > best_loss, point)
            best, best_slope = point.where(better, best), slope.where(better, best_slope)
            best_loss = loss.maximum(best_loss)
            fools = logits.argmax(1) != labels
            keep = torch.where(fools == kept_fools, loss > kept_loss, fools)
            kept = point.where(per_sample(keep, point), kept)
            kept_loss = loss.where(keep, kept_loss)
            kept_fools = kept_fools | fools

            if step in checkpoints:
                stalled = ~halved & (best_loss <= checked_loss)
                halved = (rises < 0.75 * (step - last_check)) | stalled
                size, loss = (size / 2).where(halved, size), best_loss.where(halved, loss)
                restart = per_sample(halved, point)
                point, slope = best.where(restart, point), best_slope.where(restart, slope)
                rises, last_check, checked_loss = torch.zeros_like(loss), step, best_loss
        return kept


def box(pixels: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The corners of the ℓ∞ ball, cut to [0, 1]."""
    return (pixels - eps).clamp(min=0), (pixels + eps).clamp(max=1)


def _uniform(like: Tensor, streams: Streams) -> Tensor:
    draws = np.stack([stream.random(like.shape[1:], np.float32) for stream in streams])
    return torch.from_numpy(2 * draws - 1).to(like)


def _checkpoints(steps: int) -> set[int]:
    """Steps at which APGD may halve its step: gaps from 22% of the run, shrinking by 3% to 6%."""
    percents, gap = [22], 22
    while percents[-1] < 100:
        gap = max(gap - 3, 6)
        percents.append(percents[-1] + gap)
    return {math.ceil(percent * steps / 100) for percent in percents}


def _dlr(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.shape[1] < 3:
        return -margin(logits, labels)
    top = logits.topk(3).values
    return -margin(logits, labels) / (top[:, 0] - top[:, 2] + 1e-12)

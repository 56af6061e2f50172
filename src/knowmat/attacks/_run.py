"""Apply an attack to a batch, and ask the model what it achieved."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.attacks._base import Attack, BuiltIn
from knowmat.attacks._names import named
from knowmat.attacks._pixels import Channels, PixelModel, pixel_model, require_eval
from knowmat.core.errors import InvalidInput

_GLOBAL_GENERATORS = threading.RLock()


@dataclass(frozen=True, eq=False)
class Result:
    """What an attack did to N inputs.

    Attributes:
        adversarial: the attacked inputs, in the shape and units of x.
        labels: (N,), the classes that the attack moved away from.
        predicted: (N,), the model's classes for `adversarial`.
        correct: (N,), whether the model gave the label before the attack.
        linf, l2: (N,), the size of each change in [0, 1] pixel space.
    """

    adversarial: Tensor
    labels: Tensor
    predicted: Tensor
    correct: Tensor
    linf: Tensor
    l2: Tensor

    @property
    def success(self) -> Tensor:
        """(N,), whether the model was right before the attack and is wrong after it."""
        return self.correct & (self.predicted != self.labels)

    def __repr__(self) -> str:
        return (
            f"<Result: fooled {int(self.success.sum())} of {int(self.correct.sum())} correctly "
            f"classified inputs, of {len(self.labels)}; largest ℓ∞ {float(self.linf.max()):.3g}>"
        )


def run(
    attack: Attack | str,
    model: Callable[[Tensor], Any],
    x: Tensor,
    labels: Tensor | Sequence[int] | None = None,
    *,
    mean: Channels = 0.0,
    std: Channels = 1.0,
    seed: int = 0,
    batch_size: int = 32,
) -> Result:
    """Attack the batch x, (N, ...), which is `(pixels − mean) / std` for pixels in [0, 1].

    Args:
        attack: a name for `named`, or a callable `(model, pixels, labels) -> pixels`. The model
            that it receives takes pixels and returns (N, C) logits.
        labels: (N,) true classes; by default the model's own predictions.
        mean, std: one number, or one for each channel.
        seed: built-in attacks give sample i its own stream, whatever the batch size. For other
            callables the global generators are seeded for each batch, and then restored.
    """
    attack = named(attack) if isinstance(attack, str) else attack
    _check(attack, x, seed, batch_size)
    with torch.inference_mode(False), torch.enable_grad():
        x = x.detach().clone()
        wrapped = pixel_model(model, x, mean, std)
        pixels = wrapped.pixels(x)
        require_eval(model, x)
        clean = _logits(wrapped, x, batch_size)
        labels = clean.argmax(1) if labels is None else _labels(labels, clean)
        moved = torch.empty_like(pixels)
        for first in range(0, len(x), batch_size):
            part = slice(first, first + batch_size)
            moved[part] = _attack(attack, wrapped, pixels[part], labels[part], int(seed), first)
        # Normalising again would add rounding to the coordinates that the attack left alone.
        adversarial = x.where(moved == pixels, wrapped.normalise(moved))
        change = (wrapped.pixels(adversarial) - pixels).flatten(1)
        return Result(
            adversarial=adversarial,
            labels=labels,
            predicted=_logits(wrapped, adversarial, batch_size).argmax(1),
            correct=clean.argmax(1) == labels,
            linf=change.abs().amax(1),
            l2=change.square().sum(1).sqrt(),
        )


def _attack(
    attack: Attack, model: PixelModel, pixels: Tensor, labels: Tensor, seed: int, first: int
) -> Tensor:
    if isinstance(attack, BuiltIn):
        streams = [np.random.default_rng([seed, first + i]) for i in range(len(pixels))]
        return attack._perturb(model, pixels, labels, streams).detach()
    with seeded(int(np.random.default_rng([seed, first]).integers(2**32))):
        moved = attack(model, pixels.clone(), labels.clone())
    if not isinstance(moved, Tensor) or moved.shape != pixels.shape:
        got = tuple(moved.shape) if isinstance(moved, Tensor) else type(moved).__name__
        raise InvalidInput(
            f"The attack {attack!r} must return pixels of shape {tuple(pixels.shape)}, not {got}."
        )
    low, high = map(float, moved.detach().aminmax())
    if not -1e-5 <= low <= high <= 1 + 1e-5:
        raise InvalidInput(
            f"The attack {attack!r} returned values from {low:.3g} to {high:.3g}. It must return "
            "pixels in [0, 1]: end it with .clamp(0, 1)."
        )
    return moved.detach().clamp(0, 1)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of PyTorch, NumPy and Python, and put them back afterwards."""
    with _GLOBAL_GENERATORS, torch.random.fork_rng(range(torch.accelerator.device_count())):
        states = np.random.get_state(), random.getstate()
        try:
            torch.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])


def _logits(model: PixelModel, x: Tensor, batch_size: int) -> Tensor:
    return torch.cat([model.logits(part, grad=False) for part in x.split(batch_size)])


def _check(attack: Any, x: Any, seed: int, batch_size: int) -> None:
    if isinstance(attack, type | torch.nn.Module) or not callable(attack):
        raise InvalidInput(
            "The first argument must be an attack, such as 'pgd' or km.attacks.PGD(), and the "
            f"second the model; got {getattr(attack, '__name__', type(attack).__name__)}."
        )
    if type(attack).__module__.startswith("torchattacks."):
        raise InvalidInput(
            "An object from torchattacks holds its own model and knows nothing of mean and std. "
            f"Pass km.attacks.TorchAttack({type(attack).__name__!r}, ...) with its options."
        )
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2 or not x.numel():
        got = f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InvalidInput(
            f"x must be a floating-point tensor of shape (N, ...), N ≥ 1, not {got}."
        )
    for name, value, least in (("seed", seed, 0), ("batch_size", batch_size, 1)):
        if not isinstance(value, Integral) or value < least:
            raise InvalidInput(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _labels(given: Tensor | Sequence[int], logits: Tensor) -> Tensor:
    labels = torch.as_tensor(given, device=logits.device)
    samples, classes = logits.shape
    if labels.shape != (samples,) or labels.is_floating_point():
        raise InvalidInput(
            f"labels must be {samples} whole numbers, one for each input, not {labels.dtype} of "
            f"shape {tuple(labels.shape)}. Leave them out to use the model's predictions."
        )
    labels = labels.long().clone()
    if len(outside := labels[(labels < 0) | (labels >= classes)]):
        raise InvalidInput(
            f"The label {int(outside[0])} is not one of the model's classes, 0 to {classes - 1}. "
            "Give this model's own labels, or none, to use its predictions. Files get theirs "
            "from the class folders that they are in."
        )
    return labels

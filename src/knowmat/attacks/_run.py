"""Run any attack, built in or the user's own, with a seed."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from knowmat.attacks._base import BuiltIn, perturb
from knowmat.attacks._batch import Result, attack_in_parts
from knowmat.attacks._names import named
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model
from knowmat.core.seeding import seeded
from knowmat.models.pixels import Attack, Channels


@leaves_as_found
def run(
    attack: Attack | str,
    model: Model,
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
        batch_size: how many samples go through the model at once.
    """
    attack = named(attack) if isinstance(attack, str) else attack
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
    seed = whole(seed, "seed", 0)
    batch_size = whole(batch_size, "batch_size", 1)
    call: Callable[..., Tensor] = perturb if isinstance(attack, BuiltIn) else _call_custom
    return attack_in_parts(partial(call, attack, seed), model, x, labels, mean, std, batch_size)


def _call_custom(
    attack: Attack, seed: int, model: Model, pixels: Tensor, labels: Tensor, first: int
) -> Tensor:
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

"""Attack a batch a part at a time, and ask the model what that achieved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.core.outputs import Model
from knowmat.models.pixels import Channels, PixelModel, pixel_model, require_eval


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


def attack_in_parts(
    attack: Callable[[Model, Tensor, Tensor, int], Tensor],
    model: Model,
    x: Tensor,
    labels: Tensor | Sequence[int] | None,
    mean: Channels = 0.0,
    std: Channels = 1.0,
    batch_size: int = 32,
) -> Result:
    """As `run`, but `attack` is also given the position in x of the part's first sample."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2 or not x.numel():
        got = f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InvalidInput(
            f"x must be a floating-point tensor of shape (N, ...), N ≥ 1, not {got}."
        )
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
            moved[part] = attack(wrapped, pixels[part], labels[part], first)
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


def _logits(model: PixelModel, x: Tensor, batch_size: int) -> Tensor:
    return torch.cat([model.logits(part, grad=False) for part in x.split(batch_size)])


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

"""A model as an attack sees it: [0, 1] pixels in, (N, C) logits out, weights out of reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput, TrainingMode
from knowmat.core.outputs import Model, logits_of, own_model
from knowmat.trace.record import record

Attack = Callable[[Model, Tensor, Tensor], Tensor]
Channels = float | Sequence[float] | Tensor


@dataclass(frozen=True)
class PixelModel:
    """`model((pixels − mean) / std)`. Attacks work in float32 unless the model takes float64."""

    model: Callable[[Tensor], Any]
    mean: Tensor
    std: Tensor
    dtype: torch.dtype

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self.normalise(pixels)
        return _InputGradient.apply(x, self.logits) if x.requires_grad else self.logits(x, False)

    def normalise(self, pixels: Tensor) -> Tensor:
        return ((pixels - self.mean) / self.std).to(self.dtype)

    def pixels(self, x: Tensor) -> Tensor:
        """The pixels that x stands for. They must be in [0, 1], up to rounding."""
        pixels = x.to(self.mean.dtype) * self.std + self.mean
        low, high = map(float, pixels.aminmax())
        slack = max(1e-5, 2 * torch.finfo(self.dtype).eps)
        if not -slack <= low <= high <= 1 + slack:
            raise InvalidInput(
                f"Attacks work on pixels in [0, 1], but x * std + mean runs from {low:.3g} to "
                f"{high:.3g}. Pass the mean= and std= that x was normalised with (std=1/255 for "
                "pixels up to 255), and check x for NaN."
            )
        return pixels.clamp(0, 1)

    def logits(self, x: Tensor, grad: bool = True) -> Tensor:
        with torch.set_grad_enabled(grad):
            output, samples = logits_of(self.model(x.clone())), len(x)
            if output.shape[:1] != (samples,):
                raise InvalidInput(
                    f"The model must return logits of shape ({samples}, classes) for {samples} "
                    f"inputs, not {tuple(output.shape)}. Wrap it in a lambda that does."
                )
            if output[0].numel() < 2:
                raise InvalidInput(
                    "The model has one output, and this needs a logit for each class. For a binary "
                    "classifier, use lambda x: torch.nn.functional.pad(model(x), (1, 0))."
                )
            logits = output.flatten(1).to(self.mean.dtype)
        if not logits.isfinite().all():
            raise InvalidInput("The model's output has NaN or infinity. Check its weights.")
        return logits


def pixel_model(
    model: Callable[[Tensor], Any], x: Tensor, mean: Channels, std: Channels
) -> PixelModel:
    """`model` on the pixels behind the batch x, (N, channels, ...)."""
    model = own_model(model)
    _require_eval_modules(model)
    scale = _channels("std", std, x)
    if not (scale > 0).all():
        raise InvalidInput(f"std must be positive, not {scale.flatten().tolist()}.")
    return PixelModel(model, _channels("mean", mean, x), scale, x.dtype)


def require_eval(model: Any, x: Tensor) -> None:
    """Refuse a model whose passes would be random or would change it, and leave it unchanged."""
    model = own_model(model)
    _require_eval_modules(model)
    # Functional dropout, and layers behind a lambda, show only in a pass.
    try:
        record(model, x[:1])
    except TrainingMode:
        raise
    except Exception:  # The model need not be one that can be recorded.
        return


def _require_eval_modules(model: Any) -> None:
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        drops = isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
        if module.training and (drops or getattr(module, "track_running_stats", False)):
            raise TrainingMode(
                f"{name or 'The model'} ({type(module).__name__}) is in training mode. "
                "Call model.eval() first."
            )


def _channels(name: str, values: Channels, x: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    tensor = torch.as_tensor(values, dtype=dtype, device=x.device).detach().flatten().clone()
    if len(tensor) not in (1, x.shape[1]):
        raise InvalidInput(
            f"{name} has {len(tensor)} values and x, of shape {tuple(x.shape)}, has {x.shape[1]} "
            "channels. Give one number, or one for each channel."
        )
    return tensor.reshape(-1, *[1] * (x.ndim - 2))


class _InputGradient(torch.autograd.Function):
    """Differentiates in the input alone, so that an attack's `backward()` leaves `.grad` be."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, logits: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.leaf = x.detach().requires_grad_()
        ctx.logits = logits(ctx.leaf)
        return ctx.logits.detach().clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        slope = None
        if ctx.logits.requires_grad:
            (slope,) = torch.autograd.grad(
                ctx.logits, ctx.leaf, cotangent, retain_graph=True, allow_unused=True
            )
        if slope is None or not slope.isfinite().all():
            raise InvalidInput(
                "The model gives no finite gradient in its input. Remove no_grad() and detach() "
                "from its forward pass, or use Square, which needs no gradient."
            )
        return slope, None


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """(N,) -> (N, 1, ...), to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))

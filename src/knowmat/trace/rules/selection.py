"""Choices among input-dependent values, frozen as the forward pass made them.

Where the pass names no winner (`amax`, `maximum`), tied values share equally, as in autograd.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from knowmat.quiver import Gather, Shape
from knowmat.trace.rules.base import (
    Context,
    kept,
    reduced_axes,
    rule,
    scaled,
    summed_to,
    times,
    varies,
)
from knowmat.trace.rules.derivative import by_tangent, derivative
from knowmat.trace.rules.elementwise import elementwise
from knowmat.trace.tape import Call, Frozen, Term, Value


@rule("affine", "where masked_fill")
def _where(call: Call, out: Value, context: Context) -> Frozen:
    if call.name == "where":
        mask, chosen, other = call["condition"].tensor, call["self"], call["other"]
    else:
        mask, chosen, other = call["mask"].tensor, call["value"], call["self"]
    terms: list[Term] = []
    bias = None
    for part, where in ((chosen, mask.bool()), (other, ~mask.bool())):
        if varies(part):
            terms.append(times(part, where, out.shape))
        else:
            bias = torch.where(where, context.numbers(part), 0)
    return Frozen(terms, bias)


@rule("nonlinear", "maximum minimum fmax fmin")
def _larger(call: Call, out: Value, context: Context) -> Frozen:
    first, second = call.values
    if not (first.varying and second.varying):
        return elementwise(call, out, context)
    wins = [(value.tensor == out.tensor).to(context.dtype) for value in (first, second)]
    total = (wins[0] + wins[1]).clamp(min=1)
    return Frozen(
        [times(first, wins[0] / total, out.shape), times(second, wins[1] / total, out.shape)]
    )


def clamp_between(args: dict[str, Any]) -> Tensor:
    """`clamp` with input-dependent bounds."""
    z = args["self"] if args.get("min") is None else torch.maximum(args["self"], args["min"])
    return z if args.get("max") is None else torch.minimum(z, args["max"])


@rule("nonlinear", "amax amin aminmax")
def _extreme(call: Call, out: Value, context: Context) -> Frozen:
    source, axes = call["self"], reduced_axes(call)
    small = kept(source.shape, axes)
    wins = (source.tensor == out.tensor.reshape(small)).to(context.dtype)
    shares = wins / wins.sum(axes, keepdim=True).clamp(min=1)
    path = scaled(source.shape, shares) + summed_to(source.shape, axes, out.shape)
    return Frozen([(source, path)])


@rule("nonlinear", "max min topk sort kthvalue median nanmedian mode cummax cummin")
def _by_index(call: Call, out: Value, context: Context) -> Frozen:
    source = call["self"]
    if len(call.outputs) == 1 or not source.shape:
        return _extreme(call, out, context)
    axis = call["dim"] % len(source.shape)
    chosen = call.outputs[1].tensor
    if chosen.ndim < len(source.shape):
        chosen = chosen.unsqueeze(axis)
    index = _positions(source.shape, context.device).gather(axis, chosen).reshape(out.shape)
    windows = None
    if call.name == "max":
        windows = partial(_windows, source.shape, axis, out.shape, context.device)
    return Frozen([(source, [Gather(source.shape, out.shape, index, windows)])])


def _positions(shape: Shape, device: torch.device) -> Tensor:
    return torch.arange(math.prod(shape), device=device).view(shape)


def _windows(source: Shape, axis: int, target: Shape, device: torch.device) -> Tensor:
    return _positions(source, device).movedim(axis, -1).reshape(*target, -1)


@rule("nonlinear", "scatter_reduce index_reduce segment_reduce")
def _reduce_by_index(call: Call, out: Value, context: Context) -> Frozen:
    return (by_tangent if call["reduce"] == "prod" else derivative)(call, out, context)

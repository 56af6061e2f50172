"""Softmax and its logarithm, where they lie on the value path and are not frozen as weights."""

from dataclasses import replace

import torch
from torch import Tensor

from knowmat.core.errors import warn
from knowmat.core.pytorch import mask_size
from knowmat.quiver import Arrow
from knowmat.trace.rules.base import (
    Context,
    kept,
    reduced_axes,
    rule,
    scaled,
    spread,
    summed,
    summed_to,
    tangent_to,
)
from knowmat.trace.rules.elementwise import Units, frozen_units
from knowmat.trace.rules.resting import MASKED
from knowmat.trace.tape import Call, Frozen, Term, Value


@rule("nonlinear", "_softmax _safe_softmax _masked_softmax")
def _softmax(call: Call, out: Value, context: Context) -> Frozen:
    """The slope is diag(w) − w·wᵀ/Σw, where w is the output itself for the tangent."""
    source, p = call["self"], context.numbers(out)
    if context.paper and not context.tangent:
        units = Units(torch.zeros_like, lambda _: p * (1 - p), context.numbers(source), p)
        return replace(frozen_units(call, source, units, context), curved=True)
    weights = _tangent_weights(call, p) if context.tangent else _chord_weights(call, p, context)
    form = tangent_to(softmax_terms(call, weights), out, context)
    return replace(form, curved=not context.tangent)


def softmax_terms(call: Call, weights: Tensor) -> list[Term]:
    source, shape = call["self"], tuple(weights.shape)
    less_mean = _mean(call, weights) + scaled(shape, -weights)
    return [(source, scaled(shape, weights)), (source, less_mean)]


def log_softmax_terms(call: Call, weights: Tensor) -> list[Term]:
    source, shape = call["self"], tuple(weights.shape)
    return [(source, []), (source, _mean(call, weights) + scaled(shape, weights.new_tensor(-1.0)))]


@rule("nonlinear", "_log_softmax")
def _log_softmax(call: Call, out: Value, context: Context) -> Frozen:
    """Each logit less a weighted mean of them all. The paper's rule holds that mean constant."""
    source, p = call["self"], context.numbers(out).exp()
    terms: list[Term] = [(source, [])]
    if context.tangent or not context.paper:
        terms = log_softmax_terms(call, p if context.tangent else _chord_weights(call, p, context))
    return replace(tangent_to(terms, out, context), curved=not context.tangent)


def _axes(call: Call) -> list[int]:
    """The one axis that a softmax runs along, or none for a scalar."""
    return reduced_axes(call)[-1:]


def _mean(call: Call, weights: Tensor) -> list[Arrow]:
    """The weighted mean along the softmax's axis, in each of its places."""
    shape, axes = tuple(weights.shape), _axes(call)
    total = weights.sum(axes, keepdim=True)
    shares = weights / total.where(total > 0, 1)
    return scaled(shape, shares) + summed(shape, axes) + spread(kept(shape, axes), shape)


def _tangent_weights(call: Call, p: Tensor) -> Tensor:
    """A line that the lowest finite number masks whole has lost its logits, and so is constant."""
    z, axes = call["self"].tensor, _axes(call)
    return p * (z.amax(axes, keepdim=True) >= -mask_size(z)) if axes else p


def _chord_weights(call: Call, p: Tensor, context: Context) -> Tensor:
    """The logarithmic mean of `p` and of the distribution u that equal logits give.

    With w = (p − u) / (log p − log u), the softmax's slope takes the logits to p − u exactly.
    Masked units have no part in either distribution.
    """
    z, axes = context.numbers(call["self"]), _axes(call)
    masked = (p == 0) if call.name == "_masked_softmax" else (z < MASKED) & (p == 0)
    uniform = 1 / (~masked).sum(axes, keepdim=True).clamp(min=1).to(p.dtype)
    z = z.masked_fill(masked, torch.finfo(z.dtype).min)
    log_ratio = z.log_softmax(axes[0] if axes else 0) - uniform.log()
    is_level = masked | (log_ratio == 0)
    log_ratio = log_ratio.masked_fill(is_level, 1)
    growth = (log_ratio.expm1() / log_ratio).masked_fill(is_level, 1)
    return (uniform * growth).masked_fill(masked, 0)


@rule("nonlinear", "logsumexp")
def _log_sum_exp(call: Call, out: Value, context: Context) -> Frozen:
    """A soft maximum: its weights are frozen, which is also its derivative."""
    source, axes = call["self"], reduced_axes(call)
    small = kept(source.shape, axes)
    weights = torch.exp(context.numbers(source) - context.numbers(out).reshape(small))
    path = scaled(source.shape, weights) + summed_to(source.shape, axes, out.shape)
    return tangent_to([(source, path)], out, context)


def warn_of_final_softmax(output: Value) -> None:
    call = output.call
    while call is not None and call.name in ("view", "clone", "_to_copy", "index"):
        call = call.varying[0].call
    if call is not None and call.name.endswith("softmax"):
        warn(
            f"The model ends in {call.place}. The rows sum to those outputs, but logits are the "
            "natural output for a knowledge matrix: leave the last step off.",
            UserWarning,
        )

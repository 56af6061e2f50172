"""Softmax and its logarithm, where they lie on the value path and are not frozen as weights."""

import torch

from knowmat.core.errors import warn
from knowmat.trace.rules.base import (
    Context,
    kept,
    reduced_axes,
    reshaped,
    rule,
    scaled,
    spread,
    summed,
    tangent_to,
)
from knowmat.trace.rules.elementwise import frozen_unit
from knowmat.trace.tape import Call, Frozen, Term, Value


@rule("nonlinear", "_softmax _safe_softmax _masked_softmax")
def _softmax(call: Call, out: Value, context: Context) -> Frozen:
    source, p = call["self"], context.numbers(out)
    if not context.tangent:
        form = frozen_unit(call, source, context.numbers(source), p, lambda: p * (1 - p), context)
        return Frozen(form.terms, form.bias, True, form.steepness)
    shape, axes = out.shape, reduced_axes(call)
    mean = scaled(shape, p) + summed(shape, axes) + spread(kept(shape, axes), shape)
    return tangent_to(
        [(source, scaled(shape, p)), (source, mean + scaled(shape, -p))], out, context
    )


@rule("nonlinear", "_log_softmax")
def _log_softmax(call: Call, out: Value, context: Context) -> Frozen:
    source, shape, axes = call["self"], out.shape, reduced_axes(call)
    terms: list[Term] = [(source, [])]
    if context.tangent:
        mean = scaled(shape, -context.numbers(out).exp()) + summed(shape, axes)
        terms.append((source, mean + spread(kept(shape, axes), shape)))
    return Frozen(terms, tangent_to(terms, out, context).bias, curved=not context.tangent)


@rule("nonlinear", "logsumexp")
def _log_sum_exp(call: Call, out: Value, context: Context) -> Frozen:
    """A soft maximum: its weights are frozen, which is also its derivative."""
    source, axes = call["self"], reduced_axes(call)
    small = kept(source.shape, axes)
    weights = torch.exp(context.numbers(source) - context.numbers(out).reshape(small))
    path = scaled(source.shape, weights) + summed(source.shape, axes) + reshaped(small, out.shape)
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

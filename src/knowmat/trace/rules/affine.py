"""Sums, copies and other operations that are affine as they stand."""

import math
from functools import partial

from torch import Tensor

from knowmat.quiver import Operator
from knowmat.trace.rules.base import (
    Context,
    reduced_axes,
    refusal,
    rule,
    scaled,
    spread,
    summed_to,
    varies,
)
from knowmat.trace.rules.derivative import held_argument, vjp_of
from knowmat.trace.tape import Call, Frozen, Term, Value


def combination(parts: list[tuple[Value | float, float]], out: Value, context: Context) -> Frozen:
    """Σ weight · part, broadcast to the output's shape."""
    terms: list[Term] = []
    bias = None
    for part, weight in parts:
        if isinstance(part, Value) and part.varying:
            scale = [] if weight == 1 else scaled(part.shape, context.numbers(weight))
            terms.append((part, scale + spread(part.shape, out.shape)))
        else:
            bias = context.numbers(part) * weight + (0 if bias is None else bias)
    return Frozen(terms, bias)


@rule("affine", "add sub rsub")
def _add(call: Call, out: Value, context: Context) -> Frozen:
    alpha = call["alpha"]
    first, second = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[call.name]
    return combination([(call["self"], first), (call["other"], second)], out, context)


@rule("affine", "clone _to_copy copy fill alias_copy detach_copy lift_fresh_copy native_dropout")
def _copy(call: Call, out: Value, context: Context) -> Frozen:
    return combination([(call.varying[0], 1)], out, context)


@rule("affine", "neg deg2rad rad2deg")
def _multiple(call: Call, out: Value, context: Context) -> Frozen:
    factor = {"neg": -1, "deg2rad": math.pi / 180, "rad2deg": 180 / math.pi}[call.name]
    return combination([(call["self"], factor)], out, context)


@rule("affine", "sum mean")
def _sum(call: Call, out: Value, context: Context) -> Frozen:
    source, axes = call["self"], reduced_axes(call)
    path = summed_to(source.shape, axes, out.shape)
    if call.name == "mean":
        path += scaled(out.shape, context.numbers(1 / math.prod(source.shape[a] for a in axes)))
    return Frozen([(source, path)])


@rule(
    "affine",
    """upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa cumsum col2im trace index_add scatter_add
    unfold_backward affine_grid_generator""",
)
def linear(call: Call, out: Value, context: Context) -> Frozen:
    """An operation that is linear in all its floating-point tensors together."""
    return linear_in(call, out, context, [v for v in call.values if v.dtype.is_floating_point])


@rule("affine", "nll_loss_forward nll_loss2d_forward")
def _pick_labels(call: Call, out: Value, context: Context) -> Frozen:
    if call.varying != [call["self"]] or out is not call.outputs[0]:
        raise refusal(call.place, " with input-dependent weights")
    return linear_in(call, out, context, call.varying)


def linear_in(call: Call, out: Value, context: Context, data: list[Value]) -> Frozen:
    """An operation that is linear in the tensors `data` together, with all others held."""
    held = {value: held_argument(value, context) for value in call.values if value not in data}

    def on(source: Value, tensor: Tensor) -> Tensor:
        def pick(value: Value) -> Tensor:
            if value is source:
                return tensor
            return context.zeros(value.shape) if value in data else held[value]

        return call.run(pick)[0].to(context.dtype)

    terms: list[Term] = []
    for source in dict.fromkeys(value for value in data if value.varying):
        forward = partial(on, source)
        backward = vjp_of(forward, context.zeros(source.shape))
        terms.append((source, [Operator(source.shape, out.shape, forward, backward)]))
    if all(varies(value) for value in data):
        return Frozen(terms)
    zeros = {value: context.zeros(value.shape) for value in data if value.varying}
    bias = call.run(lambda v: zeros[v] if v in zeros else held_argument(v, context))[0]
    return Frozen(terms, bias)

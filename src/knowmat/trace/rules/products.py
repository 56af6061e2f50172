"""Products and quotients. With one constant factor they are linear; otherwise one is frozen."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from knowmat.quiver import Arrow, Conv, Shape
from knowmat.trace.rules.affine import combination
from knowmat.trace.rules.base import (
    RULES,
    Context,
    applied,
    has_large_bias,
    reshaped,
    rule,
    scaled,
    times,
    varies,
)
from knowmat.trace.rules.derivative import by_tangent, derivative, matrix_arrow
from knowmat.trace.rules.elementwise import elementwise
from knowmat.trace.rules.gates import is_softmax, shares
from knowmat.trace.rules.pooling import per_axis
from knowmat.trace.tape import Call, Frozen, Term, Value

Through = Callable[[], Term]


def _bilinear(
    first: Value, second: Value, terms: tuple[Through, Through], out: Value, context: Context
) -> Frozen:
    """A product, given the term that keeps each factor linear while the other is held."""
    if not (varies(first) and varies(second)):
        return Frozen([term() for term, f in zip(terms, (first, second), strict=True) if varies(f)])
    if context.tangent:
        # Each of the two terms gives the whole product, so the bias takes one off.
        both = [term() for term in terms]
        if context.slopes_only:
            return Frozen(both)
        return Frozen(both, -applied(both[:1], context.numbers, out.shape, context))
    weighted = []
    for term, share in zip(terms, shares(first, second, context.roles), strict=True):
        if share:
            value, path = term()
            half = [] if share == 1 else scaled(out.shape, context.numbers(share))
            weighted.append((value, path + half))
    return Frozen(weighted, curved=True)


def _plus(form: Frozen, summand: Frozen) -> Frozen:
    biases = [bias for bias in (form.bias, summand.bias) if bias is not None]
    bias = sum(biases[1:], biases[0]) if biases else None
    return Frozen(form.terms + summand.terms, bias, form.curved)


@rule("product", "mul")
def _multiply(call: Call, out: Value, context: Context) -> Frozen:
    a, b = call["self"], call["other"]
    if varies(a) and varies(b) and has_large_bias(out, context):
        first, second = context.numbers(a), context.numbers(b)
        both = [times(a, second, out.shape), times(b, first, out.shape)]
        return Frozen(both, taken_off=(first, second))
    terms = (
        lambda: times(a, _factor(b, context), out.shape),
        lambda: times(b, _factor(a, context), out.shape),
    )
    return _bilinear(a, b, terms, out, context)


def _factor(item: Value | float, context: Context) -> Tensor:
    if isinstance(item, Value) and item.dtype is torch.bool:
        return item.tensor.to(context.device)
    return context.numbers(item)


@rule("product", "div")
def _divide(call: Call, out: Value, context: Context) -> Frozen:
    top, bottom = call["self"], call["other"]
    if call.args.get("rounding_mode") or not (varies(top) or context.tangent):
        return elementwise(call, out, context)
    inverse = 1 / context.numbers(bottom)
    if not inverse.isfinite().all():
        # Those quotients are not finite either, so the model selects them away later.
        inverse = inverse.nan_to_num(0.0, 0.0, 0.0)
    terms = [times(top, inverse, out.shape)] if varies(top) else []
    if not varies(bottom):
        return Frozen(terms)
    quotient = context.numbers(out).nan_to_num(0.0, 0.0, 0.0)
    if context.tangent:
        terms.append(times(bottom, -quotient * inverse, out.shape))
        return Frozen(terms, quotient if varies(top) else 2 * quotient)
    return Frozen(terms, curved=True)


@rule("product", "mm bmm mv dot vdot addmm _sparse_addmm baddbmm addmv")
def _matrix_product(call: Call, out: Value, context: Context) -> Frozen:
    *summands, a, b = call.values
    rows = a.shape if len(a.shape) > 1 else (1, *a.shape)
    columns = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    shape = (*rows[:-1], columns[-1])
    alpha = call.args.get("alpha", 1)

    def through(source: Value, seen: Shape, weight: Tensor, left: bool) -> Term:
        path = [*reshaped(source.shape, seen), matrix_arrow(seen, shape, weight, left)]
        path += reshaped(shape, out.shape)
        return source, path + ([] if alpha == 1 else scaled(out.shape, context.numbers(alpha)))

    terms = (
        lambda: through(a, rows, _as(b.tensor, columns), False),
        lambda: through(b, columns, _as(a.tensor, rows), True),
    )
    form = _bilinear(a, b, terms, out, context)
    # Attention's weights are frozen even over constant values, as in a decoder's cross-attention.
    # Whether PyTorch calls `mm` or `bmm` follows the batch size and the strides, so tells nothing.
    lone = [factor for factor in (a, b) if factor.varying]
    attends = len(lone) == 1 and is_softmax(lone[0], context.roles) and context.attends
    if attends or not lone:
        product = recalled(a, context) @ recalled(b, context)
        form = Frozen([], alpha * product, curved=attends)
    if summands and call["beta"] != 0:
        return _plus(form, combination([(summands[0], call["beta"])], out, context))
    return form


def recalled(value: Value, context: Context) -> Tensor:
    """A value's numbers, also where they were not kept: only affine steps lead back to some."""
    if value.is_recomputed:
        value.held = value.tensor
    if value.held is not None or (call := value.call) is None:
        return context.numbers(value)
    form = call.frozen or RULES[call.name][0](call, value, context)
    total = applied(form.terms, partial(recalled, context=context), value.shape, context)
    value.held = total if form.bias is None else total + form.bias
    return context.numbers(value)


def _as(weight: Tensor, shape: Shape) -> Tensor:
    return weight if weight.shape == shape else weight.reshape(shape)


@rule("product", "convolution _convolution")
def _convolution(call: Call, out: Value, context: Context) -> Frozen:
    source, weight, bias = call["input"], call["weight"], call["bias"]
    if weight.varying or varies(bias):
        if context.tangent or not source.varying:
            return derivative(call, out, context)
        if varies(bias):
            return by_tangent(call, out, context)
    axes = len(out.shape) - 2
    stride, padding, dilation, extra = (
        per_axis(call[name], axes) for name in ("stride", "padding", "dilation", "output_padding")
    )
    geometry = stride, padding, dilation, call["transposed"], extra, call["groups"]
    path: list[Arrow] = [Conv(source.shape, out.shape, weight.tensor, *geometry)]
    shift = None if bias is None else context.numbers(bias).view(-1, *(1,) * axes)
    # A kernel that is computed from the input routes it, as attention weights do.
    return Frozen([(source, path)], shift, curved=weight.varying)

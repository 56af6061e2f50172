"""Secants that have a closed form: activations, products, quotients, softmax and norms."""

from dataclasses import replace

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.quiver import Scale
from knowmat.trace import rules
from knowmat.trace.rules.base import reduced_axes, scaled, summed_to, times, varies
from knowmat.trace.rules.derivative import unit_slopes
from knowmat.trace.rules.elementwise import STAIRCASES, is_square, refuse_observer
from knowmat.trace.rules.norms import Standardising
from knowmat.trace.rules.softmax import log_softmax_terms, softmax_terms
from knowmat.trace.secant.passes import Passes, bounded, is_masked, may_be_masked
from knowmat.trace.secant.tangents import corrected
from knowmat.trace.tape import Call, Frozen, Term, Value, substituted

_ROUNDINGS = 4
_MASK = 5e3  # Half the least that is added to a logit to mask it.
# Past this ratio of a norm's two scales, the larger one's weight falls with the ratio's square.
_UNEVEN = 4

Ends = tuple[Tensor, Tensor]


def of_affine(call: Call, out: Value, passes: Passes) -> Frozen:
    """As it stands. But a mask that is multiplied by the lowest number must stay within reach."""
    if call.name == "mul" and passes.decides:
        (source,), factor = call.varying, call["other" if varies(call["self"]) else "self"]
        if not isinstance(factor, Value) or factor.shape == ():
            return Frozen([times(source, bounded(passes.context.numbers(factor)), out.shape)])
    return rules.freeze(call, out, passes.context)


def of_relu(call: Call, out: Value, passes: Passes) -> list[Term]:
    """The positive end's share of the way between the two, with no rounding where both are on."""
    at_x, at_b = passes.ends(call["self"])
    slope = torch.maximum(at_x, at_b).relu_().div_((at_x - at_b).abs_())
    return [(call["self"], [Scale(out.shape, out.shape, slope.clamp_(max=1).nan_to_num_(0.0))])]


def of_activation(call: Call, out: Value, passes: Passes) -> list[Term]:
    """Δf/Δz. Where that is mostly rounding, the derivative half way, if it gives the same rise."""
    (source,) = call.varying
    if (exact := _in_closed_form(call, out, passes)) is not None:
        return [times(source, exact, out.shape)]
    at_x, at_b = (end.expand(out.shape) for end in passes.ends(source))
    y, rise, run = passes.numbers(out)[0], passes.rise(out), at_x - at_b
    slope, eps = rise / run, max(torch.finfo(value.dtype).eps for value in (source, out))
    if call.name in STAIRCASES:
        refuse_observer(call)
        return [times(source, _finite(slope), out.shape)]
    # Where neither changes, this is NaN.
    nearness = torch.maximum((at_x / run).abs_(), (y / rise).abs_()).reshape(-1)
    near = (~(nearness < eps**-0.5)).nonzero()[:, 0]
    if len(near):
        z, run, y, rise = (numbers.take(near) for numbers in (at_x, run, y, rise))
        try:
            if len(call.values) == 1:
                middle = unit_slopes(call, out, passes.context, source, z - run / 2)
            else:  # Its other tensors broadcast against all units.
                middle = unit_slopes(call, out, passes.context, source, (at_x + at_b) / 2).take(
                    near
                )
        except UnsupportedOperation:  # A secant needs no derivative.
            middle = torch.zeros_like(z)
        rounding = _ROUNDINGS * eps * (y.abs() + (middle * z).abs())
        slope.put_(near, middle.where((middle * run - rise).abs() <= rounding, rise / run))
    return [times(source, _finite(slope), out.shape)]


def _in_closed_form(call: Call, out: Value, passes: Passes) -> Tensor | None:
    """Steps of norms and of GELU that are spelled out, which need no division by a change."""
    if is_square(call):
        at_x, at_b = passes.numbers(call["self"])
        return None if may_be_masked(at_x, at_b) else at_x + at_b
    if call.name == "pow" and call["exponent"] == 3:
        at_x, at_b = passes.numbers(call["self"])
        return None if may_be_masked(at_x, at_b) else (at_x + at_b).mul_(at_x).addcmul_(at_b, at_b)
    if call.name == "rsqrt":
        at_x, at_b = passes.numbers(out)
        return None if may_be_masked(at_x, at_b) else -(at_x * at_b).square_() / (at_x + at_b)
    return None


def of_product(call: Call, out: Value, passes: Passes) -> list[Term]:
    """Δ(ab) = ā·Δb + Δa·b̄: for whatever is quadratic, the secant is the tangent half way."""
    middles = {v: replace(v, held=_finite(passes.middle(v))) for v in call.varying}
    own = {middle: value for value, middle in middles.items()}
    halfway = replace(call, args=substituted(call.args, Value, lambda v: middles.get(v, v)))
    return [(own[s], path) for s, path in rules.freeze(halfway, out, passes.context).terms]


def of_normalising(call: Call, out: Value, passes: Passes, scale: Value) -> list[Term]:
    """The product of a value and a `scale` that is the reciprocal of its size."""
    (source,) = (value for value in call.values if value is not scale)
    by_source, by_scale = _scaled_product(passes.ends(source), passes.ends(scale))
    return [
        times(source, _finite(by_source), out.shape),
        times(scale, _finite(by_scale), out.shape),
    ]


def of_quotient(call: Call, out: Value, passes: Passes) -> list[Term]:
    """The product of the top and the reciprocal of the bottom."""
    top, bottom = call["self"], call["other"]
    at_x, at_b = (end.reciprocal() for end in passes.ends(bottom))
    by_top, by_inverse = _scaled_product(passes.ends(top), (at_x, at_b))
    terms = [
        times(top, _finite(by_top), out.shape),
        times(bottom, _finite(-by_inverse * at_x * at_b), out.shape),
    ]
    # A quotient by zero, which the model selects away later, has no slopes.
    return corrected(call, out, terms, passes) if may_be_masked(at_x, at_b) else terms


def of_softmax(call: Call, out: Value, passes: Passes) -> list[Term]:
    """With L the logarithmic mean of the two distributions, Δp = L·Δlog p, and that sums to 0."""
    source = call["self"]
    axes = reduced_axes(call) if call.name == "logsumexp" else reduced_axes(call)[-1:]
    ends = passes.ends(source)
    masked = is_masked(ends[0]) if may_be_masked(ends[0]) else None
    if call.name == "_masked_softmax":
        masked = torch.add(*passes.numbers(out)) == 0
    at_x, at_b = (
        _log_softmax(z if masked is None else z.masked_fill(masked, -torch.inf), axes) for z in ends
    )
    weights = _logarithmic_mean(at_x, at_b)
    if call.name == "logsumexp":
        shares = _finite(weights / weights.sum(axes, keepdim=True))
        return [(source, scaled(source.shape, shares) + summed_to(source.shape, axes, out.shape))]
    if call.name == "_log_softmax":
        return log_softmax_terms(call, weights)
    if passes.decides and axes:
        # Each entry of a line that one pass masks whole would undo the others' huge changes.
        shift = ends[0].amax(axes, keepdim=True) - ends[1].amax(axes, keepdim=True)
        if (is_shifted := shift.abs() > _MASK).any():
            terms = softmax_terms(call, weights.masked_fill_(is_shifted, 0))
            return corrected(call, out, terms, passes)
    return softmax_terms(call, weights)


def of_absolute_sum(call: Call, out: Value, passes: Passes) -> list[Term]:
    source, (at_x, at_b) = call["self"], passes.ends(call["self"])
    slopes = scaled(source.shape, _finite((at_x + at_b) / (at_x.abs() + at_b.abs())))
    return [(source, slopes + summed_to(source.shape, reduced_axes(call), out.shape))]


def of_norm(call: Call, out: Value, passes: Passes, norm: Standardising) -> Frozen:
    """The product of the centred input c and the scale s = (mean(c²) + ε)^(−1/2)."""
    ends = map(norm.statistics, passes.ends(call["input"]))
    (centred_x, _, scale_x), (centred_b, _, scale_b) = ends
    scale, by_scale = _scaled_product((centred_x, centred_b), (scale_x, scale_b))
    # Δs = −(s·s′)² / (s + s′) · Δmean(c²), and Δmean(c²) = mean((c + c′)·Δc).
    by_variance = (scale_x * scale_b / scale) * (scale_x * scale_b / (scale_x + scale_b))
    return norm.frozen(call, out, scale, (by_scale.mul_(by_variance), centred_x.add_(centred_b)))


def _scaled_product(values: Ends, scales: Ends) -> tuple[Tensor, Tensor]:
    """The slopes of value · scale in each, where the scale is a reciprocal.

    They are the means of the two ends, unless one scale is many times the other. A norm gives a
    zero vector a scale of 1/√ε, and such slopes would multiply from layer to layer. So there the
    scale's mean leans to the smaller end, and the value's to the other, which keeps the sum.
    """
    ratio = (scales[0] / scales[1]).nan_to_num_(1.0, 1.0, 1.0)
    ratio = ratio.where(ratio > 0, 1)
    of_x, of_b = ((_UNEVEN * r).clamp_(max=1).square_() / 2 for r in (1 / ratio, ratio))
    of_x, of_b = of_x.where(of_b == 0.5, 1 - of_b), of_b.where(of_x == 0.5, 1 - of_x)
    return of_x * scales[0] + of_b * scales[1], (of_b * values[0]).addcmul_(of_x, values[1])


def is_quotient(call: Call) -> bool:
    return call.name == "div" and len(call.varying) == 2 and not call.args.get("rounding_mode")


def _logarithmic_mean(first: Tensor, second: Tensor) -> Tensor:
    """(p − q) / (log p − log q), from the two logarithms."""
    gap = (first - second).abs_().clamp_(min=torch.finfo(first.dtype).tiny).neg_()
    return torch.maximum(first, second).exp_().mul_(gap.expm1().div_(gap)).nan_to_num_(0.0)


def _log_softmax(z: Tensor, axes: list[int]) -> Tensor:
    if len(axes) > 1:
        return z - z.logsumexp(axes, keepdim=True)
    return z.log_softmax(axes[0] if axes else 0)


def _finite(numbers: Tensor) -> Tensor:
    return numbers.nan_to_num_(0.0, 0.0, 0.0)

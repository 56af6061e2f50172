"""Activations: the chord slope f(z)/z, or the tangent f′(z)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.quiver import Scale
from knowmat.trace.rules.base import (
    Context,
    rule,
    spread,
    times,
    warn_of_straight_through,
    without_masked_units,
)
from knowmat.trace.rules.derivative import by_tangent, unit_slopes
from knowmat.trace.tape import Call, Frozen, Value

_NEAR_ZERO = 1e-3
_BOUNDS = {"clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum", "fmax", "fmin"}
# Their chords are bounded, so looking for a steep one would be a wasted pass.
_THROUGH_ORIGIN = {"gelu", "silu", "hardswish", "tanh", "mish", "elu"}


@rule("masked", "relu")
def _relu(call: Call, out: Value, context: Context) -> Frozen:
    sides = context.numbers(0.0), context.numbers(1.0)
    return Frozen([(call["self"], [Scale(out.shape, out.shape, call["on"], sides, call["on"])])])


@rule(
    "nonlinear",
    """hardswish log_sigmoid_forward _prelu_kernel rrelu_with_noise floor_divide huber_loss
    smooth_l1_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits""",
)
def elementwise(call: Call, out: Value, context: Context) -> Frozen:
    """f(z) for one varying z; any other arguments are constants."""
    if len(call.varying) > 1:
        return by_tangent(call, out, context)
    (source,) = call.varying
    z = context.numbers(source).expand(out.shape)
    slope = partial(unit_slopes, call, out, context, source)
    if (sides := _sides(call, context)) is None:
        return frozen_unit(call, source, z, context.numbers(out), slope, context)
    # Chord and tangent coincide. The derivative is free of rounding, and settles z = 0.
    arrow = Scale(out.shape, out.shape, slope(), sides, z > 0)
    return Frozen([(source, [*spread(source.shape, out.shape), arrow])])


@rule(
    "nonlinear",
    """fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine""",
)
def _staircase(call: Call, out: Value, context: Context) -> Frozen:
    """Its derivative is zero. What autograd gives is a stand-in for training."""
    source = call["self"]
    observing = "observer_on" in call.args and call["observer_on"].tensor.any()
    if call.varying != [source] or observing:
        raise UnsupportedOperation(
            f"{call.place} takes its scale from the input. Switch the observers off, with "
            "model.apply(torch.ao.quantization.disable_observer)."
        )
    if context.tangent:
        warn_of_straight_through(call, context)
    z = context.numbers(source)
    return frozen_unit(call, source, z, context.numbers(out), lambda: torch.zeros_like(z), context)


def frozen_unit(
    call: Call, source: Value, z: Tensor, y: Tensor, slope: Callable[[], Tensor], context: Context
) -> Frozen:
    """The chord or the tangent of units with inputs `z`, outputs `y` and derivative `slope()`."""
    shape, bias, curved, steepness = tuple(y.shape), None, False, 0.0
    if context.tangent:
        factor = slope()
        bias = y - factor * z.nan_to_num(torch.nan, 0.0, 0.0)
    else:
        # An infinite z is a masked unit, and a constant.
        level = (z == 0) | z.isinf()
        if level.any():
            factor = torch.where(z == 0, slope(), y / z.masked_fill(level, torch.inf))
            bias = torch.where(level, y, 0)
        else:
            factor = y / z
        curved = not context.curved and not _is_derivative(factor, slope)
        if call.name not in _THROUGH_ORIGIN:
            steepness = float((factor.detach().abs() * (z.abs() < _NEAR_ZERO)).max())
    if not factor.isfinite().all():
        factor = without_masked_units(call, factor, y)
        bias = None if bias is None else bias.nan_to_num(0.0, 0.0, 0.0)
    return Frozen([times(source, factor, shape)], bias, curved, steepness)


def _is_derivative(factor: Tensor, slope: Callable[[], Tensor]) -> bool:
    try:
        return torch.allclose(factor, slope(), rtol=4 * torch.finfo(factor.dtype).eps, atol=0)
    except UnsupportedOperation:  # A chord needs no derivative.
        return False


def _sides(call: Call, context: Context) -> tuple[Tensor, Tensor] | None:
    """The slopes left and right of zero, if the operation is two half-lines through the origin."""
    name, args = call.name, call.args
    low, high = args.get("min", args.get("min_val")), args.get("max", args.get("max_val"))
    if name in ("maximum", "fmax", "minimum", "fmin"):
        constant = next((value for value in call.values if not value.varying), None)
        low, high = (constant, None) if "max" in name else (None, constant)
    sides: tuple[Value | float, float]
    if name == "threshold" and args["threshold"] == args["value"] == 0:
        sides = 0, 1
    elif name == "leaky_relu":
        sides = args["negative_slope"], 1
    elif name == "_prelu_kernel" and not args["weight"].varying:
        sides = args["weight"], 1
    elif name == "rrelu_with_noise":
        sides = (args["lower"] + args["upper"]) / 2, 1
    elif name == "abs":
        sides = -1, 1
    elif name in _BOUNDS and _is_zero(low) and high in (None, torch.inf):
        sides = 0, 1
    elif name in _BOUNDS and _is_zero(high) and low in (None, -torch.inf):
        sides = 1, 0
    else:
        return None
    return context.numbers(sides[0]), context.numbers(sides[1])


def _is_zero(bound: Value | float | None) -> bool:
    if isinstance(bound, Value):
        return not bound.varying and not bound.decided and not bound.tensor.any()
    return bound == 0

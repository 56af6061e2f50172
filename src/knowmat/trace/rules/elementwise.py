"""Activations: the chord (f(z) − f(0))/z, the paper's chord f(z)/z, or the tangent f′(z)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.quiver import Scale
from knowmat.trace.rules.base import (
    Context,
    has_large_bias,
    rule,
    scaled,
    spread,
    times,
    warn_of_straight_through,
    without_masked_units,
)
from knowmat.trace.rules.derivative import Map, by_tangent, unit_slopes, with_argument
from knowmat.trace.rules.resting import BOUNDS, resting
from knowmat.trace.tape import Call, Frozen, Value

STAIRCASES = {
    "fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", "_fused_moving_avg_obs_fq_helper",
    "_fake_quantize_learnable_per_tensor_affine", "_fake_quantize_learnable_per_channel_affine",
}  # fmt: skip
_NEAR_ZERO = 0.1
# f(0) is 0 and their chords are bounded, so neither needs a look.
_THROUGH_ORIGIN = {"gelu", "silu", "hardswish", "tanh", "mish", "elu"}
# How far rounding may move f(z) − f(0), in units of the last place of f(0).
_ROUNDINGS = 4


@dataclass(frozen=True, eq=False)
class Units:
    """An elementwise function, its derivative, and the inputs and outputs that it had."""

    function: Map
    derivative: Map
    z: Tensor
    y: Tensor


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
    if is_square(call) and has_large_bias(out, context) and z.square().sum().isfinite():
        path = scaled(out.shape, z) + scaled(out.shape, context.numbers(2.0))
        return Frozen([(source, path)], taken_off=(z, z))
    slope = partial(unit_slopes, call, out, context, source)
    if (sides := _sides(call, context)) is None:
        function = partial(with_argument, call, out, context, source)
        return frozen_units(call, source, Units(function, slope, z, context.numbers(out)), context)
    # Chord and tangent coincide. The derivative is free of rounding, and settles z = 0.
    arrow = Scale(out.shape, out.shape, slope(z), sides, z > 0)
    return Frozen([(source, [*spread(source.shape, out.shape), arrow])])


def is_square(call: Call) -> bool:
    return call.name == "pow" and call["exponent"] == 2


def refuse_observer(call: Call) -> None:
    observing = "observer_on" in call.args and call["observer_on"].tensor.any()
    if call.varying != [call["self"]] or observing:
        raise UnsupportedOperation(
            f"{call.place} takes its scale from the input. Switch the observers off, with "
            "model.apply(torch.ao.quantization.disable_observer)."
        )


@rule("nonlinear", " ".join(STAIRCASES))
def _staircase(call: Call, out: Value, context: Context) -> Frozen:
    """Its derivative is zero. What autograd gives is a stand-in for training."""
    source = call["self"]
    refuse_observer(call)
    if context.tangent:
        warn_of_straight_through(call, context)
    # Zero is always one of a quantiser's levels.
    units = Units(torch.zeros_like, torch.zeros_like, context.numbers(source), context.numbers(out))
    return frozen_units(call, source, units, context)


def frozen_units(call: Call, source: Value, units: Units, context: Context) -> Frozen:
    """The chord or the tangent of each unit."""
    z, y, curved, steepness = units.z, units.y, False, 0.0
    bias: Tensor | None
    if context.tangent:
        factor, bias = _tangent(units)
    else:
        factor, bias = _chord(call, source, units, context)
        curved = not context.curved and not _is_derivative(factor, units)
        if call.name not in _THROUGH_ORIGIN:
            steepness = float((factor.detach().abs() * (z.abs() < _NEAR_ZERO)).max())
    if not factor.isfinite().all():
        factor = without_masked_units(call, factor, y)
        bias = None if bias is None else bias.nan_to_num(0.0, 0.0, 0.0)
    return Frozen([times(source, factor, tuple(y.shape))], bias, curved, steepness)


def _chord(
    call: Call, source: Value, units: Units, context: Context
) -> tuple[Tensor, Tensor | None]:
    if context.paper or call.name in _THROUGH_ORIGIN:
        return _chord_from_origin(units)
    origin = torch.zeros_like(units.z)
    # Cross entropy's value at zero is only a cap on its logarithm.
    of_chances = call.name == "binary_cross_entropy"
    start = origin + torch.nan if of_chances else units.function(origin)
    if not start.any():
        return _chord_from_origin(units)
    lacking = ~start.isfinite()
    if lacking.any() and (rest := resting(source, context, elementwise)) is not None:
        # Not across zero, where such a function has its pole.
        moves = (rest > 0) & (rest < 1) if of_chances else lacking & (rest * units.z > 0)
        origin = rest.where(moves, 0)
        start = units.function(rest.where(moves, units.z)).where(moves, start)
    return _chord_from(origin, start, units, torch.finfo(source.dtype).eps)


def _tangent(units: Units) -> tuple[Tensor, Tensor]:
    factor = units.derivative(units.z)
    return factor, units.y - factor * units.z.nan_to_num(torch.nan, 0.0, 0.0)


def _chord_from_origin(units: Units) -> tuple[Tensor, Tensor | None]:
    z, y = units.z, units.y
    level = (z == 0) | z.isinf()  # An infinite z is a masked unit, and a constant.
    if not level.any():
        return y / z, None
    factor = torch.where(z == 0, units.derivative(z), y / z.masked_fill(level, torch.inf))
    return factor, torch.where(level, y, 0)


def _chord_from(origin: Tensor, start: Tensor, units: Units, eps: float) -> tuple[Tensor, Tensor]:
    """The chord from f(`origin`) = `start`. Where that does not exist, the tangent."""
    exists = start.isfinite()
    if not exists.any():
        return _tangent(units)
    z, y, start = units.z.nan_to_num(torch.nan, 0.0, 0.0), units.y, start.where(exists, 0)
    rise, run = y - start, z - origin
    # A short chord's rise is mostly rounding. The derivative half way is its slope without that.
    try:
        middle = units.derivative(z.where(~exists, (z + origin) / 2))
    except UnsupportedOperation:  # Elsewhere a chord needs no derivative.
        if not (exists & (run != 0)).all():
            raise
        return rise / run, start - rise / run * origin
    rounding = _ROUNDINGS * eps * (start.abs() + (middle * origin).abs())
    by_derivative = ((middle * run - rise).abs() <= rounding) | (run == 0) | ~exists
    factor = torch.where(by_derivative, middle, rise / run.masked_fill(by_derivative, 1))
    factor = factor.masked_fill(units.z.isinf(), 0)
    return factor, torch.where(by_derivative | (origin != 0), y - factor * z, start)


def _is_derivative(factor: Tensor, units: Units) -> bool:
    try:
        slopes = units.derivative(units.z)
        return torch.allclose(factor, slopes, rtol=4 * torch.finfo(factor.dtype).eps, atol=0)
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
    elif name in BOUNDS and _is_zero(low) and high in (None, torch.inf):
        sides = 0, 1
    elif name in BOUNDS and _is_zero(high) and low in (None, -torch.inf):
        sides = 1, 0
    else:
        return None
    return context.numbers(sides[0]), context.numbers(sides[1])


def _is_zero(bound: Value | float | None) -> bool:
    if isinstance(bound, Value):
        return not bound.varying and not bound.decided and not bound.tensor.any()
    return bound == 0

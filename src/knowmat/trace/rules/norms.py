"""Normalisation layers: centring stays linear, and the scale 1/σ is frozen."""

import math
from collections.abc import Sequence

from torch import Tensor

from knowmat.quiver import Shape
from knowmat.trace.rules.base import (
    Context,
    kept,
    reduced_axes,
    refusal,
    reshaped,
    rule,
    scaled,
    spread,
    summed,
    summed_to,
    tangent_to,
)
from knowmat.trace.rules.derivative import by_tangent, vjp_of, with_argument
from knowmat.trace.tape import Call, Frozen, Term, Value


def _parameters(call: Call, shape: Shape, context: Context) -> tuple[Tensor, Tensor | None]:
    """The layer's gain and shift, in a shape that broadcasts."""
    weight, bias = call["weight"], call["bias"]
    gain = context.numbers(1.0) if weight is None else context.numbers(weight).reshape(shape)
    return gain, None if bias is None else context.numbers(bias).reshape(shape)


def _eps(call: Call) -> float:
    return call["eps" if "eps" in call.args else "epsilon"]


def _per_channel(out: Value) -> Shape:
    return (-1, *(1,) * (len(out.shape) - 2))


@rule(
    "product",
    """native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training _batch_norm_no_update""",
)
def _batch_norm(call: Call, out: Value, context: Context) -> Frozen:
    if call.varying != [call["input"]] or out is not call.outputs[0]:
        return _unusual(call, out, context)
    shape = _per_channel(out)
    gain, shift = _parameters(call, shape, context)
    if call.args.get("training"):  # No running statistics: this is how instance norm arrives.
        axes = [0, *range(2, len(out.shape))]
        return _normalised(call, out, out.shape, axes, gain, shift, context)
    mean, variance = (context.numbers(call[n]).view(shape) for n in ("running_mean", "running_var"))
    factor = gain * (variance + _eps(call)).rsqrt()
    bias = -mean * factor if shift is None else shift - mean * factor
    return Frozen([(call["input"], scaled(out.shape, factor))], bias)


@rule("nonlinear", "native_layer_norm")
def _layer_norm(call: Call, out: Value, context: Context) -> Frozen:
    if call.varying != [call["input"]] or out is not call.outputs[0]:
        return _unusual(call, out, context)
    shape = tuple(call["normalized_shape"])
    axes = range(len(out.shape) - len(shape), len(out.shape))
    return _normalised(call, out, out.shape, axes, *_parameters(call, shape, context), context)


@rule("nonlinear", "native_group_norm")
def _group_norm(call: Call, out: Value, context: Context) -> Frozen:
    if call.varying != [call["input"]] or out is not call.outputs[0]:
        return _unusual(call, out, context)
    grouped = (call["N"], call["group"], math.prod(out.shape[1:]) // call["group"])
    gain, shift = _parameters(call, _per_channel(out), context)
    return _normalised(call, out, grouped, [2], gain, shift, context)


def _unusual(call: Call, out: Value, context: Context) -> Frozen:
    if out is not call.outputs[0]:
        raise refusal(call.place, " where its statistics are used")
    return by_tangent(call, out, context)


def _normalised(
    call: Call,
    out: Value,
    shape: Shape,
    axes: Sequence[int],
    gain: Tensor,
    shift: Tensor | None,
    context: Context,
) -> Frozen:
    """Standardise over `axes` of the input seen in `shape`, then apply gain and shift."""
    source, small = call["input"], kept(shape, axes)
    count = math.prod(shape) // math.prod(small)
    z = context.numbers(source).reshape(shape)
    centred = z - z.mean(list(axes), keepdim=True)
    variance = centred.square().mean(list(axes), keepdim=True)
    scale = (variance + _eps(call)).rsqrt()
    own = call.outputs[2]
    if own.dtype == context.dtype and math.prod(own.shape) == scale.numel():
        # Kernels round the variance differently, so take the forward pass's own 1/σ.
        scale = scale + (own.tensor.reshape(small) - scale).detach()
    enter, leave = reshaped(source.shape, shape), reshaped(shape, out.shape)
    mean = summed(shape, axes) + scaled(small, context.numbers(-1 / count)) + spread(small, shape)
    middles = [[], mean]
    if context.tangent:
        unit = centred * scale
        along = scaled(shape, unit) + summed(shape, axes) + spread(small, shape)
        middles.append(along + scaled(shape, unit / -count))
    # The parts of the centring meet in a value of their own, so the scales apply once.
    inner = Call("centre", {}, None, frozen=Frozen([(source, enter + path) for path in middles]))
    centre = Value(shape, source.dtype, True, call=inner)
    inner.outputs.append(centre)
    terms: list[Term] = [(centre, scaled(shape, scale) + leave + scaled(out.shape, gain))]
    if context.tangent:
        # x̂ − (x̂ − x̂·mean(x̂²)): what the derivative misses of the output.
        missed = (unit * variance * scale.square()).reshape(out.shape) * gain
        return Frozen(terms, missed if shift is None else missed + shift, inner=(inner,))
    return Frozen(terms, shift, curved=True, inner=(inner,))


@rule("nonlinear", "linalg_vector_norm norm std var std_mean var_mean")
def _statistic(call: Call, out: Value, context: Context) -> Frozen:
    """A homogeneous statistic. By Euler's identity its chord is its gradient over its degree."""
    source, axes = call["self"], reduced_axes(call)
    if 0 in (call.args.get("ord"), call.args.get("p")):  # It counts the numbers that are not zero.
        return Frozen([], context.numbers(out))
    gradient = vjp_of(
        lambda z: with_argument(call, out, context, source, z), context.numbers(source)
    )(context.zeros(out.shape) + 1)
    squared = call.name.startswith("var") and out is call.outputs[0]
    halved = squared and not context.tangent
    path = scaled(source.shape, (gradient / 2 if halved else gradient).nan_to_num(0.0))
    path += summed_to(source.shape, axes, out.shape)
    if halved or not squared:
        return Frozen([(source, path)], curved=halved)
    return tangent_to([(source, path)], out, context)

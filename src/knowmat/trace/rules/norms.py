"""Normalisation layers: centring stays linear, and the scale 1/σ is frozen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from knowmat.trace.tape import Call, Frozen, Value


def _parameters(call: Call, shape: Shape, context: Context) -> tuple[Tensor, Tensor | None]:
    """The layer's gain and shift, in a shape that broadcasts."""
    weight, bias = call["weight"], call["bias"]
    gain = context.numbers(1.0) if weight is None else context.numbers(weight).reshape(shape)
    return gain, None if bias is None else context.numbers(bias).reshape(shape)


def _eps(call: Call) -> float:
    return call["eps" if "eps" in call.args else "epsilon"]


def _per_channel(out: Value) -> Shape:
    return (-1, *(1,) * (len(out.shape) - 2))


@dataclass(frozen=True, eq=False)
class Standardising:
    """A layer that standardises over `axes` of its input in `shape`, then scales and shifts."""

    shape: Shape
    axes: Sequence[int]
    eps: float
    gain: Tensor
    shift: Tensor | None

    def statistics(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The centred input, its variance, and 1/σ."""
        z = z.reshape(self.shape)
        centred = z - z.mean(list(self.axes), keepdim=True)
        variance = centred.square().mean(list(self.axes), keepdim=True)
        return centred, variance, (variance + self.eps).rsqrt()

    def frozen(
        self, call: Call, out: Value, scale: Tensor, less: tuple[Tensor, Tensor] | None
    ) -> Frozen:
        """gain · scale · (z − mean(z) − u · mean(v · z)), for `less` = (u, v). It has no shift."""
        source, shape, axes = call["input"], self.shape, self.axes
        small = kept(shape, axes)
        count = math.prod(shape) // math.prod(small)
        enter, leave = reshaped(source.shape, shape), reshaped(shape, out.shape)
        mean = summed(shape, axes) + scaled(small, scale.new_tensor(-1 / count))
        middles = [[], mean + spread(small, shape)]
        if less is not None:
            along = scaled(shape, less[1]) + summed(shape, axes) + spread(small, shape)
            middles.append(along + scaled(shape, less[0] / -count))
        # The parts of the centring meet in a value of their own, so the scales apply once.
        inner = Call("centre", {}, None, frozen=Frozen([(source, enter + p) for p in middles]))
        centre = Value(shape, source.dtype, True, call=inner)
        inner.outputs.append(centre)
        path = scaled(shape, scale) + leave + scaled(out.shape, self.gain)
        return Frozen([(centre, path)], inner=(inner,))


def standardising(call: Call, out: Value, context: Context) -> Standardising | None:
    """None unless `out` is the result of such a layer with constant weights."""
    if call.varying != [call.args.get("input")] or out is not call.outputs[0]:
        return None
    shape, rank, weights = out.shape, len(out.shape), _per_channel(out)
    if call.name == "native_layer_norm":
        weights = tuple(call["normalized_shape"])
        axes = list(range(rank - len(weights), rank))
    elif call.name == "native_group_norm":
        shape, axes = (call["N"], call["group"], math.prod(shape[1:]) // call["group"]), [2]
    elif "batch_norm" in call.name and call.args.get("training"):
        axes = [0, *range(2, rank)]  # No running statistics: this is how instance norm arrives.
    else:
        return None
    return Standardising(shape, axes, _eps(call), *_parameters(call, weights, context))


@rule(
    "product",
    """native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training _batch_norm_no_update""",
)
def _batch_norm(call: Call, out: Value, context: Context) -> Frozen:
    if call.varying != [call["input"]] or out is not call.outputs[0] or call.args.get("training"):
        return _normalised(call, out, context)
    shape = _per_channel(out)
    gain, shift = _parameters(call, shape, context)
    mean, variance = (context.numbers(call[n]).view(shape) for n in ("running_mean", "running_var"))
    factor = gain * (variance + _eps(call)).rsqrt()
    bias = -mean * factor if shift is None else shift - mean * factor
    return Frozen([(call["input"], scaled(out.shape, factor))], bias)


@rule("nonlinear", "native_layer_norm native_group_norm")
def _normalised(call: Call, out: Value, context: Context) -> Frozen:
    if out is not call.outputs[0]:
        raise refusal(call.place, " where its statistics are used")
    if (norm := standardising(call, out, context)) is None:
        return by_tangent(call, out, context)
    centred, variance, scale = norm.statistics(context.numbers(call["input"]))
    own = call.outputs[2]
    if own.dtype == context.dtype and math.prod(own.shape) == scale.numel():
        # Kernels round the variance differently, so take the forward pass's own 1/σ.
        scale = scale + (own.tensor.reshape(scale.shape) - scale).detach()
    if not context.tangent:
        return replace(norm.frozen(call, out, scale, None), bias=norm.shift, curved=True)
    unit = centred * scale
    # x̂ − (x̂ − x̂·mean(x̂²)): what the derivative misses of the output.
    missed = (unit * variance * scale.square()).reshape(out.shape) * norm.gain
    bias = missed if norm.shift is None else missed + norm.shift
    return replace(norm.frozen(call, out, scale, (unit, unit)), bias=bias)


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

"""Average and maximum pooling."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from knowmat.quiver import Conv, Gather, Shape
from knowmat.trace.rules.affine import linear
from knowmat.trace.rules.base import Context, reshaped, rule, scaled, summed_to
from knowmat.trace.rules.movement import placed
from knowmat.trace.tape import Call, Frozen, Value


def per_axis(setting: Sequence[int] | int, axes: int) -> Shape:
    """A kernel size, stride, padding or dilation with one entry for each spatial axis."""
    sizes = (setting,) if isinstance(setting, int) else tuple(setting)
    return sizes * axes if len(sizes) == 1 else sizes


def _axes(call: Call) -> int:
    return 3 if "3d" in call.name else 2


def _geometry(call: Call) -> tuple[Shape, Shape, Shape, Shape]:
    """Kernel, stride, padding and dilation."""
    kernel, padding, dilation = call["kernel_size"], call["padding"], call.args.get("dilation", 1)
    sizes = kernel, call["stride"] or kernel, padding, dilation
    return tuple(per_axis(size, _axes(call)) for size in sizes)  # type: ignore[return-value]


def _tiled_mean(source: Value, out: Value, axes: int, context: Context) -> Frozen:
    """Means of windows that tile the input: a reshape and a sum."""
    if source.shape == out.shape:
        return Frozen([(source, [])])
    tiled = list(source.shape[:-axes])
    for size, count in zip(source.shape[-axes:], out.shape[-axes:], strict=True):
        tiled += [count, size // count]
    shape, within = tuple(tiled), range(len(tiled) - 2 * axes + 1, len(tiled), 2)
    share = context.numbers(math.prod(out.shape) / math.prod(source.shape))
    path = reshaped(source.shape, shape) + summed_to(shape, within, out.shape)
    return Frozen([(source, path + scaled(out.shape, share))])


@rule("affine", "_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(call: Call, out: Value, context: Context) -> Frozen:
    source = call["self"]
    if any(size % count for size, count in zip(source.shape, out.shape, strict=True)):
        return linear(call, out, context)
    return _tiled_mean(source, out, _axes(call), context)


@rule("affine", "avg_pool2d avg_pool3d")
def _average(call: Call, out: Value, context: Context) -> Frozen:
    source, axes = call["self"], _axes(call)
    kernel, stride, padding, dilation = _geometry(call)
    space, windows = source.shape[-axes:], out.shape[-axes:]
    covered = tuple(k * n for k, n in zip(kernel, windows, strict=True))
    if kernel == stride and covered == space and not (any(padding) or call["divisor_override"]):
        return _tiled_mean(source, out, axes, context)

    # Window sums are a convolution of each channel with ones; `ceil_mode` needs more zeros.
    reach = [(n - 1) * s + k - 2 * p for n, s, k, p in zip(windows, stride, kernel, padding)]  # noqa: B905
    channels = source.shape[-axes - 1]
    lead = (math.prod(source.shape[: -axes - 1]), channels)
    before, padded = (*lead, *space), (*lead, *map(max, space, reach))
    after = (*lead, *windows)
    ones = context.zeros((channels, 1, *kernel)) + 1
    sums = Conv(padded, after, ones, stride, padding, dilation, False, (0,) * axes, channels)
    # Each window's divisor, whatever the options: its mean of ones over its count of them.
    flat = context.zeros((1, 1, *space)) + 1
    counts = call.run(lambda _: flat, divisor_override=1)[0]
    share = (call.run(lambda _: flat)[0] / counts)[0, 0]
    path = [*reshaped(source.shape, before), *placed(before, padded, [0] * len(before)), sums]
    return Frozen([(source, path + reshaped(after, out.shape) + scaled(out.shape, share))])


@rule(
    "nonlinear",
    """max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d""",
)
def _maximum(call: Call, out: Value, context: Context) -> Frozen:
    shape, axes = call["self"].shape, _axes(call)
    planes = torch.arange(math.prod(shape[:-axes]), device=context.device)
    corners = planes.view(*shape[:-axes], *(1,) * axes) * math.prod(shape[-axes:])
    windows = None
    if "fractional" not in call.name:
        geometry = None if "adaptive" in call.name else _geometry(call)
        windows = partial(_windows, corners, shape[-axes:], out.shape[-axes:], geometry)
    arrow = Gather(shape, out.shape, call.outputs[1].tensor + corners, windows)
    return Frozen([(call["self"], [arrow])])


def _windows(
    corners: Tensor, space: Shape, counts: Shape, geometry: tuple[Shape, ...] | None
) -> Tensor:
    """The flat positions in each window, (*output, window size), with -1 for padding."""
    axes = len(space)
    position, inside = torch.tensor(0), torch.tensor(True)
    for axis, (size, count) in enumerate(zip(space, counts, strict=True)):
        window = torch.arange(count)[:, None]
        if geometry is None:
            first, end = window * size // count, -(-(window + 1) * size // count)
            along = first + torch.arange(int((end - first).max()))
        else:
            kernel, stride, padding, dilation = (setting[axis] for setting in geometry)
            along = window * stride - padding + torch.arange(kernel) * dilation
            end = window * 0 + size
        shape = [1] * (2 * axes)
        shape[axis], shape[axes + axis] = along.shape
        position = position * size + along.view(shape)
        inside = inside & ((along >= 0) & (along < end)).view(shape)
    position, inside = (t.flatten(axes).to(corners.device) for t in (position, inside))
    return torch.where(inside, corners[..., None] + position, -1)

"""Sampling an image at grids, boxes and offsets.

Positions that follow the input select among pixels, so they are frozen as attention weights are.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from knowmat.quiver import Gather, Operator, View
from knowmat.trace.rules.affine import linear_in
from knowmat.trace.rules.base import Context, rule, scaled, summed_to, tangent_to
from knowmat.trace.rules.derivative import (
    by_tangent,
    derivative,
    partial_derivative,
    vjp_of,
    warn_of_tangent,
    with_argument,
)
from knowmat.trace.rules.fused import Arguments
from knowmat.trace.tape import Call, Frozen, Term, Value


@rule("nonlinear", "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def _grid_sample(call: Call, out: Value, context: Context) -> Frozen:
    image, grid = call.values
    terms = linear_in(call, out, context, [image]).terms
    if grid.varying and (context.tangent or not image.varying):
        warn_of_tangent(call, context)
        return tangent_to([*terms, _through_grid(call, out, context)], out, context)
    return Frozen(terms, curved=grid.varying)


def _through_grid(call: Call, out: Value, context: Context) -> Term:
    """Each output follows one point's coordinates. With channels as samples, one pull has all."""
    image, grid = call.values
    channels = image.shape[1]
    planes = context.numbers(image).flatten(0, 1)[:, None].clone()
    points = context.numbers(grid).repeat_interleave(channels, 0)
    name = next(name for name, argument in call.args.items() if argument is image)
    pull = vjp_of(lambda at: call.run(lambda _: at, **{name: planes})[0], points)
    shape = (*out.shape, grid.shape[-1])
    slopes = pull(context.zeros((len(planes), 1, *out.shape[2:])) + 1).view(shape)
    path = [View.of(grid.shape, lambda t: t[:, None].expand(shape)), *scaled(shape, slopes)]
    return grid, path + summed_to(shape, [len(out.shape)], out.shape)


@rule("nonlinear", "torchvision::roi_align torchvision::ps_roi_align")
def _regions(call: Call, out: Value, context: Context) -> Frozen:
    """Autograd has no derivative in the boxes, so they are frozen under every rule."""
    form = linear_in(call, out, context, [call["input"]])
    return replace(form, curved=call["rois"].varying)


@rule("nonlinear", "torchvision::ps_roi_pool")
def _region_means(call: Call, out: Value, context: Context) -> Frozen:
    """Pooling rounds its boxes, so the derivative in them is zero."""
    image = call["input"]
    if not image.varying:
        return Frozen([], context.numbers(out))
    forward = partial(with_argument, call, out, context, image)
    # The forward kernel leaves out the last row and column, and the backward kernel does not.
    backward = vjp_of(lambda z: forward(z[..., :-1, :-1]), context.zeros(image.shape))
    return Frozen([(image, [Operator(image.shape, out.shape, forward, backward)])])


@rule("nonlinear", "torchvision::roi_pool")
def _region_maxima(call: Call, out: Value, context: Context) -> Frozen:
    image, winners = call["input"], call.outputs[1].tensor.long()
    if not image.varying:
        return Frozen([], context.numbers(out))
    samples = call["rois"].tensor[:, :1].long()
    planes = samples * image.shape[1] + torch.arange(image.shape[1], device=context.device)
    index = planes[..., None, None] * math.prod(image.shape[2:]) + winners.clamp(min=0)
    path = [Gather(image.shape, out.shape, index), *scaled(out.shape, winners >= 0)]
    return Frozen([(image, path)])


@rule("nonlinear", "torchvision::deform_conv2d")
def _deformable(call: Call, out: Value, context: Context) -> Frozen:
    image, call = call["input"], replace(call, function=_deformable_in_steps)
    if context.tangent:
        return derivative(call, out, context)
    if not image.varying or call["bias"].varying:
        return by_tangent(call, out, context)
    shift = context.numbers(call["bias"]).view(-1, 1, 1)
    term = partial_derivative(call, out, context, image)
    return Frozen([term], shift, curved=len(call.varying) > 1)


def _deformable_in_steps(args: Arguments) -> Tensor:
    """`deform_conv2d`, in operations that autograd can differentiate twice and batch."""
    image, weight, offset = args["input"], args["weight"], args["offset"]
    (samples, _, height, width), space = image.shape, offset.shape[2:]
    taps = (samples, args["offset_groups"], 1, *weight.shape[2:], *space)
    down, right = offset.unflatten(1, (-1, 2)).unbind(2)

    def undeformed(axis: int, letter: str) -> Tensor:
        tap = torch.arange(weight.shape[2 + axis]) * args[f"dilation_{letter}"]
        window = torch.arange(space[axis]) * args[f"stride_{letter}"] - args[f"pad_{letter}"]
        return (tap[:, None] + window).to(offset)

    y = down.reshape(taps) + undeformed(0, "h")[:, None, :, None]
    x = right.reshape(taps) + undeformed(1, "w")[:, None, :]
    pixels = image.reshape(samples, args["offset_groups"], -1, height * width)
    top, left = y.detach().floor(), x.detach().floor()
    corners = []
    for row, row_share in ((top, top + 1 - y), (top + 1, y - top)):
        for column, column_share in ((left, left + 1 - x), (left + 1, x - left)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = ((row.long() * width + column.long()) * inside).flatten(3)
            found = pixels.gather(3, index.expand(-1, -1, pixels.shape[2], -1))
            corners.append(found * (row_share * column_share * inside).flatten(3))
    columns = sum(corners[1:], corners[0])
    if args["use_mask"]:
        columns = columns * args["mask"].reshape(taps).flatten(3)
    kernels = weight.reshape(args["groups"], -1, weight[0].numel())
    out = kernels @ columns.reshape(samples, args["groups"], -1, math.prod(space))
    return out.reshape(samples, -1, *space) + args["bias"].view(-1, 1, 1)

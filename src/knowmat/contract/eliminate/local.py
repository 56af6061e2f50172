"""Arrows that act on each position alone.

One axis of a vertex holds its features, and the other axes, flattened, are its positions. A vertex
with one feature needs no such axis, and gets the number that follows its last.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from knowmat.core.pytorch import matmul
from knowmat.quiver import Adjoint, Arrow, Conv, Identity, MatMul, Scale, Shape, View


@dataclass(frozen=True)
class Local:
    """An arrow's pull, for some of the positions.

    Attributes:
        pull: takes a stack, (positions, rows, features), and which positions those are. A stack of
            one position stands for them all.
        work: multiply-adds of a matrix product, for one row at one position.
        varies: whether it differs between positions.
    """

    pull: Callable[[Tensor, slice], Tensor]
    work: int = 0
    varies: bool = False


def weight_layer(arrow: Arrow) -> tuple[int, Tensor] | None:
    """For one matrix that serves all positions: the axis of the features, and its pull's matrix."""
    if isinstance(arrow, MatMul):
        weight, last = arrow.weight, len(arrow.source) - 1
        if weight.ndim == 3 and (len(weight) == 1 or weight.stride(0) == 0):
            weight = weight[0]
        if weight.ndim == 2:
            return (last - 1, weight) if arrow.left else (last, weight.T)
    if isinstance(arrow, Conv) and arrow.groups == 1 and not arrow.transposed:
        pointwise = {*arrow.weight.shape[2:], *arrow.stride} == {1} and not any(arrow.padding)
        return (1, arrow.weight.flatten(1)) if pointwise else None
    return None


def feature_axes(shape: Shape, positions: int) -> list[int]:
    """The axes that would leave this many positions."""
    size = math.prod(shape)
    if size == positions:
        return [len(shape)]
    return [axis for axis, length in enumerate(shape) if length * positions == size]


def features_last(tensor: Tensor, axis: int) -> Tensor:
    return tensor[..., None] if axis == tensor.ndim else tensor.movedim(axis, -1)


def as_local(arrow: Arrow, source_axis: int, target_axis: int, positions: int) -> Local | None:
    """None unless each position of the source goes to the same position of the target alone."""
    if isinstance(arrow, View):
        taken = _taken(_numbers(arrow), source_axis, target_axis, positions)
        width = math.prod(arrow.source) // positions
        return None if taken is None else Local(partial(_put_back, taken, width))
    if isinstance(arrow, Adjoint) and isinstance(arrow.arrow, View):
        taken = _taken(_numbers(arrow.arrow), target_axis, source_axis, positions)
        width = math.prod(arrow.source) // positions
        return None if taken is None else Local(lambda g, _: g[..., taken].expand(-1, -1, width))
    if source_axis != target_axis:
        return None
    if isinstance(arrow, Identity):
        return Local(lambda g, _: g)
    if isinstance(arrow, Scale):
        return _scaling(features_last(arrow.factor.expand(arrow.target), target_axis))
    layer = weight_layer(arrow)
    if layer is not None and layer[0] == target_axis:
        return Local(partial(_times, layer[1]), work=layer[1].numel())
    return None


def _times(matrix: Tensor, g: Tensor, _: slice) -> Tensor:
    return matmul(g.flatten(0, 1), matrix.to(g)).unflatten(0, g.shape[:2])


def _scaling(factor: Tensor) -> Local:
    """`factor` is (*positions, features), and may be a broadcast."""
    *places, _ = factor.shape
    if all(length == 1 or factor.stride(axis) == 0 for axis, length in enumerate(places)):
        shared = factor[(0,) * len(places)]
        return Local(lambda g, _: g * shared)
    if factor.stride(-1) == 0:
        factor = factor[..., :1]

    def pull(g: Tensor, some: slice) -> Tensor:
        # Flattening the whole factor would copy it, unless its features lie last.
        index = torch.arange(some.start, some.stop, device=factor.device)
        along = []
        for length in reversed(places):
            along.append(index % length)
            index = index // length
        return g * factor[tuple(reversed(along))][:, None]

    return Local(pull, varies=True)


def _put_back(taken: slice, width: int, g: Tensor, _: slice) -> Tensor:
    if len(range(width)[taken]) < g.shape[-1]:
        g = g.sum(-1, keepdim=True)
    if g.shape[-1] == width:
        return g
    whole = g.new_zeros(*g.shape[:-1], width)
    whole[..., taken] = g
    return whole


_ViewNumbers = tuple[Shape, Shape, Shape, Shape, int]


def _numbers(view: View) -> _ViewNumbers:
    return view.source, view.target, view.order, view.strides, view.offset


@lru_cache(1024)  # A model's layers repeat their views.
def _taken(view: _ViewNumbers, source_axis: int, target_axis: int, positions: int) -> slice | None:
    """The features that a view takes at every position. A single one may be repeated."""
    source = view[0]
    width = math.prod(source) // positions
    numbered = torch.arange(positions * width, device="cpu")
    laid = torch.empty(source, dtype=numbered.dtype, device="cpu")
    features_last(laid, source_axis).copy_(numbered.view(features_last(laid, source_axis).shape))
    found = features_last(View(*view).push(laid[None])[0], target_axis).reshape(positions, -1)
    first, last = int(found[0, 0]), int(found[0, -1])
    step = max(1, (last - first) // max(1, found.shape[1] - 1))
    taken = slice(first, last + 1, step)
    expected = numbered.view(positions, width)[:, taken]
    fits = expected.shape[1] in (1, found.shape[1])
    return taken if fits and bool((found == expected).all()) else None

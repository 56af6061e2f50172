"""Convolutions and matrix products in the one form that a stencil step takes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.quiver import Conv, MatMul, Shape

_FEW_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Stencil:
    """An arrow's two ends as (groups, batch, positions, channels); a *cell* is all but the last.

    The pull is: source[g, n, p, i] = Σ over taps t and channels o of
    weights[g, t, o, i] · target[g, n, taps[p, t], o], where a tap of -1 falls outside.

    Attributes:
        patch: if not empty, the source's positions are patches of this size, and its channels are
            all the units of a patch.
    """

    arrow: Conv | MatMul
    groups: int
    batch: int
    taps: np.ndarray
    weights: Tensor
    patch: Shape = ()

    @staticmethod
    def of(arrow: Conv | MatMul, device: torch.device) -> "Stencil":
        weight = arrow.weight.detach().to(device)
        if isinstance(arrow, MatMul):
            weight = weight if arrow.left else weight.mT
            weight = weight.reshape(-1, 1, *weight.shape[-2:])
            taps = np.arange(arrow.source[-1 if arrow.left else -2], dtype=np.int32)
            return Stencil(arrow, len(weight), 1, taps[:, None], weight)
        axes = axes_of(arrow)
        patch: Shape = ()
        if _gains_by_patches(arrow):
            (weight, axes), patch = _in_patches(weight, axes), tuple(arrow.stride)
        weight = weight.flatten(2).unflatten(0, (arrow.groups, -1))
        weight = weight.permute((0, 3, 2, 1) if arrow.transposed else (0, 3, 1, 2))
        return Stencil(arrow, arrow.groups, arrow.source[0], taps_of(axes), weight, patch)

    def cells(self, tensor: Tensor) -> Tensor:
        """A tensor in the shape of the target, as contiguous (cells, channels)."""
        if isinstance(self.arrow, MatMul):
            laid = tensor.mT if self.arrow.left else tensor
        else:
            laid = tensor.unflatten(1, (self.groups, -1)).transpose(0, 1).movedim(2, -1)
        return laid.contiguous().view(-1, laid.shape[-1])

    def source_cells(self, tensor: Tensor) -> Tensor:
        """`cells` for a tensor in the shape of the source."""
        return self.cells(_fold(tensor, self.patch) if self.patch else tensor)

    def uncells(self, tensor: Tensor) -> Tensor:
        """The inverse of `source_cells`."""
        shape = self.arrow.source
        if self.patch:
            counts = [-(-size // side) for size, side in zip(shape[2:], self.patch, strict=True)]
            laid, last = tensor.view(self.batch, *counts, -1, *self.patch), len(counts) + 1
            space = [axis for k in range(1, last) for axis in (k, last + k)]
            whole = laid.permute(0, last, *space).reshape(
                *shape[:2], *np.multiply(counts, self.patch)
            )
            return whole[tuple(map(slice, shape))]
        if isinstance(self.arrow, Conv):
            laid = tensor.view(self.groups, self.batch, *shape[2:], -1)
            return laid.movedim(-1, 2).transpose(0, 1).flatten(1, 2)
        if self.arrow.left:
            return tensor.view(*shape[:-2], shape[-1], shape[-2]).mT
        return tensor.view(shape)

    def gain(self, factor: Tensor) -> Tensor | None:
        """A factor at the target end in a shape that multiplies `weights`, if it is per channel."""
        if factor.numel() == 1:
            return factor.reshape(())
        arrow = self.arrow
        shape: Shape = (1,) * (len(arrow.target) - factor.ndim) + tuple(factor.shape)
        axis = 1 if isinstance(arrow, Conv) else -2 if arrow.left else -1
        if shape[axis] != factor.numel():
            return None
        return factor.reshape(self.groups if isinstance(arrow, Conv) else 1, 1, -1, 1)

    def packed(self, gain: Tensor | None) -> tuple[Tensor, int]:
        """Contiguous float32 weights, (groups · taps, o, i), and the bytes that took."""
        weights = self.weights
        if gain is None and weights.dtype == torch.float32 and weights.is_contiguous():
            return weights.flatten(0, 1), 0
        # Rows a power of two apart would all compete for the same few cache sets.
        width = weights.shape[-1]
        padded = width + 16 if width % 128 == 0 else width
        out = torch.empty(*weights.shape[:-1], padded, dtype=torch.float32, device=weights.device)
        out[..., :width] = weights
        if gain is not None:
            out[..., :width] *= gain
        return out.flatten(0, 1), out.nbytes


class Axis(NamedTuple):
    """A convolution along one axis of space."""

    source: int
    target: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    transposed: bool


def axes_of(conv: Conv) -> tuple[Axis, ...]:
    sizes = conv.source[2:], conv.target[2:], conv.weight.shape[2:]
    along = zip(*sizes, conv.stride, conv.padding, conv.dilation, strict=True)
    return tuple(Axis._make((*numbers, conv.transposed)) for numbers in along)


def _gains_by_patches(conv: Conv) -> bool:
    """A strided stem has too few channels to fill a tile, and most of its taps meet nothing."""
    sides = zip(conv.stride, conv.weight.shape[2:], conv.dilation, strict=True)
    is_plain = all(stride <= kernel and dilation == 1 for stride, kernel, dilation in sides)
    is_narrow = conv.groups == 1 and conv.source[1] <= _FEW_CHANNELS
    is_large = max(conv.stride) > 1 and max(conv.weight.shape[2:]) > 3  # Or padding costs too much.
    return is_plain and is_narrow and is_large and not conv.transposed


def _in_patches(weight: Tensor, axes: tuple[Axis, ...]) -> tuple[Tensor, tuple[Axis, ...]]:
    """The same convolution with a stride of 1, on a source folded by the old strides."""
    before = [zeros for axis in reversed(axes) for zeros in (-axis.padding % axis.stride, 0)]
    weight = _fold(F.pad(weight, before), tuple(axis.stride for axis in axes))
    return weight, tuple(
        axis._replace(
            source=-(-axis.source // axis.stride),
            kernel=kernel,
            stride=1,
            padding=-(-axis.padding // axis.stride),
        )
        for axis, kernel in zip(axes, weight.shape[2:], strict=True)
    )


def _fold(tensor: Tensor, patch: Shape) -> Tensor:
    """(N, channels, *space) as (N, channels · a patch's positions, *patches), padded with zeros."""
    sides = list(zip(tensor.shape[2:], patch, strict=True))
    tensor = F.pad(tensor, [zeros for size, side in reversed(sides) for zeros in (0, -size % side)])
    split = tensor.reshape(
        *tensor.shape[:2], *(n for size, side in sides for n in (-(-size // side), side))
    )
    inner, outer = range(3, split.ndim, 2), range(2, split.ndim, 2)
    return split.permute(0, 1, *inner, *outer).flatten(1, 1 + len(patch))


def taps_of(axes: tuple[Axis, ...]) -> np.ndarray:
    """(source positions, kernel offsets): the target position that each pair meets, or -1."""
    taps = np.zeros((1, 1), np.int32)
    for axis in axes:
        here = np.arange(axis.source, dtype=np.int32)[:, None]
        shift = np.arange(axis.kernel, dtype=np.int32) * axis.dilation - axis.padding
        along = here * axis.stride + shift if axis.transposed else (here - shift) // axis.stride
        meets = (along >= 0) & (along < axis.target)
        if not axis.transposed:
            meets &= along * axis.stride + shift == here
        before = taps[:, None, :, None]
        taps = np.where((before >= 0) & meets[:, None], before * axis.target + along[:, None], -1)
        taps = taps.reshape(len(before) * axis.source, -1)
    return taps

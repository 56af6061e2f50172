"""Arrows that carry a weight tensor. Half-precision weights are widened only while in use.

A weight may lie on another device than the stack, which then travels there and back.
"""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from knowmat.core.pytorch import matmul
from knowmat.quiver.arrow import Arrow, Shape

_WIDE_HEAD = 4096
# For few lines, widening a whole weight into fresh memory takes longer than the product.
_FEW_LINES, _WIDENED_AT_ONCE = 1024, 1 << 22


@dataclass(frozen=True, eq=False)
class MatMul(Arrow):
    """`source @ weight`, or `weight @ source` if `left`. All are matrices, or all are batches."""

    weight: Tensor
    left: bool = False

    def push(self, v: Tensor) -> Tensor:
        return self._times(self.weight, v.to(self.weight.device)).to(v.device)

    def pull(self, g: Tensor) -> Tensor:
        weight = self.weight
        if self._is_wide_head and g.is_cpu and weight.is_cpu and not torch.is_grad_enabled():
            # A row reads few of a vocabulary's outputs, and needs only their weights.
            used = g.flatten(0, -2).abs().amax(0).nonzero()[:, 0]
            if 0 < 8 * len(used) < weight.shape[1]:
                weight, g = weight[:, used], g[..., used]
        return self._times(weight.mT, g.to(weight.device)).to(g.device)

    @property
    def _is_wide_head(self) -> bool:
        if self.left or self.weight.ndim != 2:
            return False
        return self.weight.shape[1] >= max(8 * self.weight.shape[0], _WIDE_HEAD)

    def _times(self, weight: Tensor, v: Tensor) -> Tensor:
        if self.left:
            weight, v = weight.mT, v.mT
        # Rows join the free axis: broadcasting the weight over them would copy it R times.
        if weight.ndim == 2:
            out = _widening_product(v.reshape(-1, v.shape[-1]), weight).unflatten(0, v.shape[:-1])
        else:
            out = torch.bmm(v.transpose(0, 1).flatten(1, 2), weight.to(v.dtype))
            out = out.unflatten(1, (len(v), -1)).transpose(0, 1)
        return out.mT if self.left else out

    @property
    def cost(self) -> int:
        return math.prod(self.target) * self.source[-2 if self.left else -1]


def _widening_product(lines: Tensor, weight: Tensor) -> Tensor:
    """`lines @ weight`, in the dtype of `lines`."""
    is_worth_it = weight.numel() > _WIDENED_AT_ONCE and len(lines) <= _FEW_LINES
    if weight.dtype == lines.dtype or not (is_worth_it and lines.is_cpu) or torch.is_grad_enabled():
        return matmul(lines, weight.to(lines.dtype))
    by_columns = weight.stride(1) > weight.stride(0)
    stored = weight.T if by_columns else weight
    step = max(1, _WIDENED_AT_ONCE // stored.shape[1])
    room = lines.new_empty(step, stored.shape[1])
    parts = (room[: len(part)].copy_(part) for part in stored.split(step))
    if by_columns:
        lines = lines.contiguous()
        return torch.cat([matmul(lines, part.T) for part in parts], 1)
    return reduce(Tensor.add_, map(matmul, lines.split(step, 1), parts))


@dataclass(frozen=True, eq=False)
class Conv(Arrow):
    """A convolution of (N, channels, *space), with the arguments of `aten.convolution`."""

    weight: Tensor
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    def push(self, v: Tensor) -> Tensor:
        out = torch.ops.aten.convolution(
            v.flatten(0, 1).to(self.weight.device), self.weight.to(v.dtype), None, *self._geometry
        )
        return out.unflatten(0, (len(v), -1)).to(v.device)

    def pull(self, g: Tensor) -> Tensor:
        stack = g.flatten(0, 1).to(self.weight.device)
        # Only the shape and the memory format of this stand-in for the input are read.
        like = stack.new_empty(1).expand(len(stack), *self.source[1:])
        out = torch.ops.aten.convolution_backward(
            stack, like, self.weight.to(g.dtype), None, *self._geometry, (True, False, False)
        )[0]
        return out.unflatten(0, (len(g), -1)).to(g.device)

    @property
    def _geometry(self) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
        spacing = self.stride, self.padding, self.dilation
        return *spacing, self.transposed, self.output_padding, self.groups

    @property
    def cost(self) -> int:
        return math.prod(self.source if self.transposed else self.target) * self.weight[0].numel()

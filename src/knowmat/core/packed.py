"""Weight layers whose float32 weights are put once into the order that oneDNN's kernels read.

PyTorch does that anew in every call, which for one sample takes about as long as the product.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.core import pytorch

_ONEDNN: Any = torch.ops.mkldnn
_IS_USABLE = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
)
_LAST = torch.channels_last
_LANES = 16


class Geometry(NamedTuple):
    """Of a convolution of images."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def can_pack(weight: Tensor) -> bool:
    return _IS_USABLE and weight.is_cpu and weight.dtype == torch.float32


def product(weight: Tensor, rows: int) -> Callable[[Tensor | None, Tensor], Tensor]:
    """(bias, x) -> x @ weight + bias. The order suits about `rows` rows, and serves any number."""
    if not pytorch.PREFERS_ONEDNN:  # MKL takes half as long again over a transposed weight.
        plain = weight.contiguous()
        return lambda bias, x: torch.mm(x, plain) if bias is None else torch.addmm(bias, x, plain)
    packed = _ONEDNN._reorder_linear_weight(weight.T.contiguous(), rows)
    linear = _ONEDNN._linear_pointwise.default
    return lambda bias, x: linear(x.contiguous(), packed, bias, "none", [], "")


def convolution(
    weight: Tensor, geometry: Geometry, shape: tuple[int, ...]
) -> Callable[..., Tensor]:
    """(bias, relu, x, other=None) -> the convolution of x, plus `other`, through a ReLU if asked.

    Args:
        shape: about that of x.
    """
    stride, padding, dilation, groups = geometry
    if not can_pack(weight):

        def plain(
            bias: Tensor | None, relu: bool, x: Tensor, other: Tensor | None = None
        ) -> Tensor:
            out = F.conv2d(x, weight, bias, *geometry)
            out = out if other is None else out.add_(other)
            return out.relu_() if relu else out

        return plain
    spacing = padding, stride, dilation, groups
    packed = _ONEDNN._reorder_convolution_weight(_last(weight), *spacing, shape)
    convolve = _ONEDNN._convolution_pointwise

    def run(bias: Tensor | None, relu: bool, x: Tensor, other: Tensor | None = None) -> Tensor:
        if other is None:
            last = "relu" if relu else "none"
            return convolve.default(_last(x), packed, bias, *spacing, last, [], "")
        given = _last(x), _last(other), packed, bias
        return convolve.binary(*given, *spacing, "add", 1.0, "relu" if relu else None, [], "")

    return run


def transposed(
    weight: Tensor, geometry: Geometry, source: tuple[int, ...], target: tuple[int, ...]
) -> Callable[[Tensor], Tensor]:
    """The transpose of a convolution from images of shape `source` to those of shape `target`."""
    stride, padding, dilation, groups = geometry
    axes = zip(source[2:], target[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    extra = [n - ((m - 1) * s - 2 * p + d * (k - 1) + 1) for n, m, k, s, p, d in axes]
    if not can_pack(weight):
        return lambda g: F.conv_transpose2d(
            g, weight, None, stride, padding, extra, groups, dilation
        )
    if source[1] < _LANES and math.prod(stride) > 1 and groups == math.prod(dilation) == 1:
        return _by_phases(weight, geometry, source, target)
    spacing = padding, extra, stride, dilation, groups
    packed = _ONEDNN._reorder_convolution_transpose_weight(_last(weight), *spacing, target)
    convolve = _ONEDNN._convolution_transpose_pointwise.default
    return lambda g: convolve(_last(g), packed, None, *spacing, "none", [], "")


def _by_phases(
    weight: Tensor, geometry: Geometry, source: tuple[int, ...], target: tuple[int, ...]
) -> Callable[[Tensor], Tensor]:
    """A stem's three channels would leave most of a vector empty.

    So each place within the stride gets channels of its own, in a convolution with no stride.
    """
    (down, across), (top, left) = geometry.stride, geometry.padding
    outputs, channels, height, width = weight.shape
    tall, wide = -(-height // down), -(-width // across)
    phases = F.pad(weight, (0, wide * across - width, 0, tall * down - height))
    phases = phases.reshape(outputs, channels, tall, down, wide, across).permute(1, 3, 5, 0, 2, 4)
    whole = Geometry((1, 1), (tall - 1, wide - 1), (1, 1), 1)
    convolve = convolution(phases.flatten(0, 2).flip(2, 3), whole, target)

    def run(g: Tensor) -> Tensor:
        out = convolve(None, False, g).unflatten(1, (channels, down, across))
        out = out.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)
        below, right = top + source[2] - out.shape[2], left + source[3] - out.shape[3]
        return F.pad(out, (-left, right, -top, below))

    return run


def _last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=_LAST)

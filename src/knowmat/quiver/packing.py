"""Quicker arrows for a quiver whose weights never change: folded with their norms, and packed."""

from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from knowmat.core import packed
from knowmat.core.packed import Geometry
from knowmat.core.pytorch import storage_key
from knowmat.quiver.arrow import Arrow, Identity, Scale, Shape
from knowmat.quiver.biases import Biases
from knowmat.quiver.graph import Edge, Quiver
from knowmat.quiver.moves import Gather
from knowmat.quiver.weights import Conv, MatMul

# A smaller matrix stays in the cache, where its order does not matter.
_LEAST_WEIGHTS = 1 << 16


class Packing:
    """Keeps each layer's packed weights, from their first use on.

    Args:
        constant: the keys of the storages whose numbers never change.
    """

    def __init__(self, constant: Container[int | None]) -> None:
        self._constant = constant
        self._layers: dict[Hashable, Callable[..., Tensor]] = {}

    def folds(self, weight: Tensor) -> bool:
        """Whether it is a kernel that a norm can be folded into."""
        is_kernel = weight.ndim == 4 and weight.dtype == torch.float32
        return is_kernel and storage_key(weight) in self._constant

    def packs(self, weight: Tensor) -> bool:
        """Whether it is a matrix that gains from packing."""
        is_large = weight.ndim == 2 and weight.numel() >= _LEAST_WEIGHTS
        return is_large and packed.can_pack(weight) and storage_key(weight) in self._constant

    def product(self, weight: Tensor, rows: int) -> Callable[..., Tensor]:
        return self._kept(packed.product, weight, None, (), rows)

    def convolution(
        self, weight: Tensor, gain: Tensor | None, geometry: Geometry, shape: Shape
    ) -> Callable[..., Tensor]:
        """`gain` is a factor for each output channel."""
        return self._kept(packed.convolution, weight, gain, geometry, geometry, shape)

    def transposed(self, conv: Conv, gain: Tensor | None) -> Callable[..., Tensor]:
        geometry = Geometry(conv.stride, conv.padding, conv.dilation, conv.groups)
        key, shapes = (geometry, conv.source[1:]), (conv.source, conv.target)
        return self._kept(packed.transposed, conv.weight, gain, key, geometry, *shapes)

    def _kept(
        self, pack: Callable[..., Any], weight: Tensor, gain: Tensor | None, key: Any, *args: Any
    ) -> Callable[..., Tensor]:
        gains = None if gain is None else gain.cpu().numpy().tobytes()
        key = pack, weight.data_ptr(), weight.shape, weight.stride(), gains, key
        if (layer := self._layers.get(key)) is None:
            weight = weight if gain is None else weight * gain.view(-1, 1, 1, 1)
            layer = self._layers[key] = pack(weight, *args)
        return layer

    def applied_to(self, quiver: Quiver, fold: bool) -> Quiver:
        """The same map on the same vertices.

        Args:
            fold: a convolution's vertex may hold the result of the norm after it.
        """
        changed: dict[Edge, Arrow] = {}
        biases = dict(quiver.biases.stored if isinstance(quiver.biases, Biases) else quiver.biases)
        for edge in quiver.edges:
            arrow = edge.arrow
            if type(arrow) is MatMul and not arrow.left and self.packs(arrow.weight):
                changed[edge] = _PackedMatMul(arrow.source, arrow.target, arrow.weight, False, self)
            elif type(arrow) is Conv and not arrow.transposed and self.folds(arrow.weight):
                gain = None
                if fold and (norm := _norm_after(quiver, edge)):
                    assert isinstance(norm.arrow, Scale)
                    gain, changed[norm] = norm.arrow.factor, Identity(arrow.target, arrow.target)
                    if edge.target in biases:
                        biases[edge.target] = quiver.biases[edge.target] * gain
                changed[edge] = _PackedConv(**vars(arrow), packing=self, gain=gain)
            elif type(arrow) is Gather and "max_pool2d" in edge.operation and len(arrow.source) > 3:
                changed[edge] = _Pool(arrow.source, arrow.target, arrow.index, arrow.windows)
        edges = [
            replace(edge, arrow=changed[edge]) if edge in changed else edge for edge in quiver.edges
        ]
        return replace(quiver, edges=tuple(edges), biases=Biases(biases))


def _norm_after(quiver: Quiver, edge: Edge) -> Edge | None:
    """The edge of a batch norm with running statistics, if nothing else meets the edge's end."""
    readers = quiver.outgoing[edge.target]
    if len(readers) != 1 or len(quiver.incoming[edge.target]) > 1:
        return None
    scale = readers[0].arrow
    if "batch_norm" not in readers[0].operation or not isinstance(scale, Scale):
        return None
    return readers[0] if scale.factor.shape == (edge.arrow.target[1], 1, 1) else None


@dataclass(frozen=True, eq=False)
class _PackedMatMul(MatMul):
    packing: Any = None

    def push(self, v: Tensor) -> Tensor:
        return self._through(self.weight, v)

    def pull(self, g: Tensor) -> Tensor:
        return super().pull(g) if self._is_wide_head else self._through(self.weight.T, g)

    def _through(self, weight: Tensor, stack: Tensor) -> Tensor:
        rows = stack.reshape(-1, stack.shape[-1])
        return self.packing.product(weight, len(rows))(None, rows).view(*stack.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class _PackedConv(Conv):
    """A convolution, times `gain` for each of its output channels."""

    packing: Packing
    gain: Tensor | None

    def push(self, v: Tensor) -> Tensor:
        return super().push(v) if self.gain is None else super().push(v) * self.gain

    def pull(self, g: Tensor) -> Tensor:
        return self.packing.transposed(self, self.gain)(g.flatten(0, 1)).unflatten(0, (len(g), -1))


class _Pool(Gather):
    """A maximum within each channel. Its pull keeps the channels-last order of its neighbours."""

    def pull(self, g: Tensor) -> Tensor:
        images, channels, height, width = self.source
        corners = torch.arange(images * channels, device=g.device).view(images, 1, channels)
        index = self.index.flatten(2).mT - corners * (height * width)
        out = g.new_zeros(len(g), images, height * width, channels)
        out.scatter_add_(2, index.expand(len(g), -1, -1, -1), g.flatten(3).mT)
        return out.mT.unflatten(3, (height, width))

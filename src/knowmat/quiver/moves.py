"""Arrows that move numbers without changing them. They work on any dtype."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from knowmat.quiver.arrow import Adjoint, Arrow, Identity, Scale, Shape

Geometry = tuple[Shape, Shape, int]
"""A tensor's shape, strides and offset in its storage."""


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def memory_order(strides: Sequence[int]) -> Shape:
    """Axes from the slowest in memory to the fastest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def is_packed(tensor: Tensor) -> bool:
    """Whether the tensor's elements lie side by side in some order, none of them twice."""
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor.stride())).is_contiguous()


def _stacked(axes: Sequence[int]) -> list[int]:
    return [0, *(axis + 1 for axis in axes)]


def _inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


@dataclass(frozen=True, eq=False)
class View(Arrow):
    """`as_strided` of the source, whose axes lie in memory in `order`.

    Every reshape, transpose, slice, broadcast and sliding window is one of these.
    """

    order: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def reshape(source: Shape, target: Shape) -> "View":
        return View(source, target, tuple(range(len(source))), contiguous_strides(target))

    @staticmethod
    def of(source: Shape, take: Callable[[Tensor], Tensor]) -> "View":
        """The view that `take` makes of a contiguous tensor."""
        view = take(torch.empty(source, device="meta"))
        order = tuple(range(len(source)))
        return View(source, tuple(view.shape), order, view.stride(), int(view.storage_offset()))

    @staticmethod
    def within(outer: Geometry, inner: Geometry) -> "View | None":
        """One tensor as a view of another in the same storage, if strides can say that."""
        (source, steps, start), (target, strides, offset) = outer, inner
        order = memory_order(steps)
        broadcast = [source[axis] for axis in order if source[axis] > 1 and not steps[axis]]
        # Axes that follow one another in memory make one run: its length, step, and step if packed.
        runs: list[tuple[int, int, int]] = []
        packed = math.prod(broadcast)
        for axis in (axis for axis in reversed(order) if source[axis] > 1 and steps[axis]):
            if runs and steps[axis] == runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0] * source[axis], *runs[-1][1:]
            else:
                runs.append((source[axis], steps[axis], packed))
            packed *= source[axis]
        reach = [0] * len(runs)
        found: list[int] = []  # The offset, then the strides.
        for count, distance in [(2, offset - start), *zip(target, strides, strict=True)]:
            left, moved = distance if count > 1 else 0, 0
            for number, (_, step, packed) in reversed(list(enumerate(runs))):
                along, left = divmod(left, step)
                reach[number] += along * (count - 1)
                moved += along * packed
            if left or moved < 0:
                return None
            # Strides cannot tell broadcast axes apart. Those of one length keep their order.
            if found and count > 1 and not distance and count in broadcast:
                moved = math.prod(map(abs, broadcast[broadcast.index(count) + 1 :]))
                broadcast[broadcast.index(count)] *= -1
            found.append(moved if count > 1 else distance)
        if any(far >= run[0] for far, run in zip(reach, runs, strict=True)):
            return None
        return View(source, target, order, tuple(found[1:]), found[0])

    @cached_property
    def repeated(self) -> list[int]:
        """Target axes along which one source number is broadcast."""
        return [a for a, n in enumerate(self.target) if n > 1 and self.strides[a] == 0]

    @cached_property
    def overlaps(self) -> bool:
        """Whether windows may share source numbers, broadcasting apart."""
        extent = 1
        for stride, size in sorted(zip(self.strides, self._unrepeated, strict=True)):
            if size > 1 and stride < extent:
                return True
            extent += (size - 1) * stride
        return False

    @cached_property
    def _unrepeated(self) -> Shape:
        return tuple(1 if a in self.repeated else n for a, n in enumerate(self.target))

    @cached_property
    def _axes(self) -> Shape | None:
        """The target's memory order, if the view takes each source number once."""
        whole = math.prod(self._unrepeated) == math.prod(self.source) and not self.overlaps
        return memory_order(self.strides) if whole else None

    @cached_property
    def _is_reshape(self) -> bool:
        """The commonest view: the same numbers in the same order."""
        ends = (self.order, self.source), (self._axes or (), self.target)
        long_axes = ([axis for axis in order if shape[axis] > 1] for order, shape in ends)
        return not (self.partial or self.repeated) and all(a == sorted(a) for a in long_axes)

    def laid_out(self, v: Tensor) -> Tensor:
        """The stack, in the layout from which `push` takes a window with no copy."""
        laid = v.permute(_stacked(self.order))
        return v if laid.is_contiguous() else laid.contiguous().permute(self._from_memory)

    @cached_property
    def _from_memory(self) -> list[int]:
        return _stacked(_inverse(self.order))

    def push(self, v: Tensor) -> Tensor:
        if self._is_reshape:
            return v.reshape(v.shape[0], *self.target)
        laid = v.permute(_stacked(self.order))
        if self._axes is None:
            return self._window(laid.contiguous(), self.target)
        # `reshape` copies only where it must, so a channels-last stack stays as it lies.
        laid = laid.reshape(len(v), *(self._unrepeated[axis] for axis in self._axes))
        return laid.permute(_stacked(_inverse(self._axes))).expand(len(v), *self.target)

    def pull(self, g: Tensor) -> Tensor:
        if self._is_reshape:
            return g.reshape(g.shape[0], *self.source)
        if self._axes is None:
            zeros = g.new_zeros(self._memory_shape(g))
            return self.pull_onto(zeros.permute(self._from_memory), g)
        laid = self._summed(g).permute(_stacked(self._axes)).reshape(self._memory_shape(g))
        return laid.permute(self._from_memory)

    @property
    def partial(self) -> bool:
        """Whether `pull` has to start from zeros, so that `pull_onto` saves a pass."""
        return self._axes is None

    def pull_onto(self, total: Tensor, g: Tensor) -> Tensor:
        """`total + pull(g)`, overwriting `total` where its layout allows."""
        laid = total.permute(_stacked(self.order)).contiguous()
        if self.overlaps:
            positions = torch.arange(laid[0].numel(), device=g.device)
            index = positions.as_strided(self.target, self.strides, self.offset).flatten()
            laid.view(len(g), -1).index_add_(1, index, g.reshape(len(g), -1))
        else:
            self._window(laid, self._unrepeated).add_(self._summed(g))
        return laid.permute(self._from_memory)

    def _memory_shape(self, g: Tensor) -> Shape:
        return (len(g), *(self.source[axis] for axis in self.order))

    def _summed(self, g: Tensor) -> Tensor:
        return g.sum([axis + 1 for axis in self.repeated], keepdim=True) if self.repeated else g

    def _window(self, laid: Tensor, shape: Shape) -> Tensor:
        strides = (math.prod(self.source), *self.strides)
        return laid.as_strided((len(laid), *shape), strides, laid.storage_offset() + self.offset)


@dataclass(frozen=True, eq=False)
class Gather(Arrow):
    """target = source.flatten()[index], with `index` in the target's shape.

    A maximum also keeps `windows`, which lists what it chose from: flat source positions of shape
    (*target, window size), with -1 for padding.
    """

    index: Tensor
    windows: Callable[[], Tensor] | None = None

    def push(self, v: Tensor) -> Tensor:
        index = self.index.flatten().expand(len(v), -1)
        return v.reshape(len(v), -1).gather(1, index).reshape(len(v), *self.target)

    def pull(self, g: Tensor) -> Tensor:
        return self.pull_onto(g.new_zeros(len(g), *self.source), g)

    def pull_onto(self, total: Tensor, g: Tensor) -> Tensor:
        """`total + pull(g)`, overwriting `total` where its layout allows."""
        flat = total.contiguous().view(len(g), -1)
        flat.scatter_add_(1, self.index.flatten().expand(len(g), -1), g.reshape(len(g), -1))
        return flat.view(len(g), *self.source)


def is_distinct_view(arrow: Arrow) -> bool:
    """Whether it is a view that takes no number twice. Its transpose is then a padding."""
    return isinstance(arrow, View) and not arrow.repeated and not arrow.overlaps


def moved_labels(arrow: Arrow, labels: Tensor) -> Tensor | None:
    """A stack of labels, carried along with their units. None if the arrow mixes units."""
    if isinstance(arrow, Scale):
        # A boolean factor that is no activation says which of several sources fills a unit.
        selects = arrow.factor.dtype is torch.bool and arrow.sides is None
        return labels * arrow.factor if selects else labels
    if isinstance(arrow, Adjoint):
        is_move = is_distinct_view(arrow.arrow)
    elif isinstance(arrow, Gather):
        # A maximum stands for its whole window, wherever in it the winner was.
        is_move = arrow.windows is None
    else:
        is_move = isinstance(arrow, Identity | View)
    return arrow.push(labels) if is_move else None

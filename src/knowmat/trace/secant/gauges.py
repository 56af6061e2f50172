"""Carrying a change that no slope accounts for, such as the jump at a decision.

A gauge is a linear map that takes the changes of some values to 1, for each of some groups of
their entries. Times the change to be carried, it is a correction of rank one in each group. An
entry's share of it is in proportion to the square of its own change.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.quiver import Arrow, Shape
from knowmat.trace.rules.base import applied, reshaped, scaled, spread, summed, summed_to, times
from knowmat.trace.secant.discrete import is_discrete
from knowmat.trace.secant.passes import Passes
from knowmat.trace.tape import Term, Value


@dataclass(frozen=True, eq=False)
class Gauge:
    """`terms` give `counts`: in each place, how many of its groups have changed."""

    terms: list[Term]
    counts: Tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.counts.shape)

    def through(self, *arrows: Arrow) -> "Gauge":
        """After arrows that only move or add up its places."""
        counts = self.counts[None]
        for arrow in arrows:
            counts = arrow.push(counts)
        return Gauge([(source, [*path, *arrows]) for source, path in self.terms], counts[0])

    def followed_by(self, axes: int) -> "Gauge":
        """With so many more axes of size 1."""
        return self.through(*reshaped(self.shape, (*self.shape, *(1,) * axes)))

    def summed(self, axes: Sequence[int]) -> "Gauge":
        """The axes stay, at size 1."""
        return self.through(*summed(self.shape, axes))

    def pooled(self) -> "Gauge":
        """One number for all its groups."""
        return self.through(*summed_to(self.shape, range(len(self.shape)), ()))


def by_entry(sources: Sequence[Value], shape: Shape, passes: Passes) -> Gauge:
    """For the arguments of an elementwise operation, which broadcast to `shape`."""
    sizes, units = _sizes(sources, passes)
    weights, on = _weights(torch.stack([size.expand(shape) for size in sizes]), [0])
    each = zip(sources, weights, units, strict=True)
    return Gauge([times(source, own / unit, shape) for source, own, unit in each], on[0])


def by_difference(first: list[Term], second: list[Term], shape: Shape, passes: Passes) -> Gauge:
    """For a comparison of two sums of terms, which only sees their difference."""
    ends = [applied(terms, passes.change, shape, passes.context) for terms in (first, second)]
    (weights,), (on,) = _weights((ends[0] - ends[1])[None], [0])
    signed = ((first, weights), (second, -weights))
    return Gauge([(s, path + scaled(shape, w)) for terms, w in signed for s, path in terms], on)


def by_line(
    sources: Sequence[Value],
    shapes: Sequence[Shape],
    axes: Sequence[int],
    passes: Passes,
    among: Tensor | None = None,
) -> Gauge:
    """For an operation along `axes` of the sources, seen in `shapes`. The axes stay at size 1.

    Args:
        among: the entries of a lone source that count, if not all.
    """
    if not axes:
        return by_entry(sources, shapes[0], passes)
    sizes, units = _sizes(sources, passes)
    sizes = sizes if among is None else [sizes[0] * among]
    lines = [size.reshape(shape) for size, shape in zip(sizes, shapes, strict=True)]
    largest = torch.stack([line.abs().amax(list(axes), keepdim=True) for line in lines]).amax(0)
    on = _has_inverse(largest)
    lines = [line / largest.where(on, 1) for line in lines]  # So that no square overflows.
    total = sum(line.square().sum(list(axes), keepdim=True) for line in lines) * largest
    terms: list[Term] = []
    for source, line, unit, shape in zip(sources, lines, units, shapes, strict=True):
        weights = (line / total.where(on, 1)).reshape(source.shape) / unit
        path = scaled(source.shape, weights) + reshaped(source.shape, shape) + summed(shape, axes)
        terms.append((source, path))
    return Gauge(terms, on.to(total))


def by_block(sources: Sequence[Value], count: int, passes: Passes) -> Gauge:
    """(count, 1). Each source is cut into `count` equal runs."""
    shapes = [(count, math.prod(source.shape) // count) for source in sources]
    return by_line(sources, shapes, [1], passes)


def any_of(gauges: Sequence[Gauge], shape: Shape) -> Gauge:
    """1 where any of them has changed. They broadcast to `shape`."""
    counts = torch.stack([gauge.counts.expand(shape) for gauge in gauges]).sum(0)
    terms = carrying(counts.sign(), gauges, 0)
    assert terms is not None
    return Gauge(terms, counts.sign())


def carrying(change: Tensor, gauges: Sequence[Gauge], noise: Tensor | float) -> list[Term] | None:
    """Terms that give `change`. The gauges broadcast against it, and share each entry equally.

    None if an entry is over `noise` where no gauge's group has changed.
    """
    shape = tuple(change.shape)
    counts = sum((gauge.counts for gauge in gauges), torch.zeros_like(change))
    if ((change.abs() > noise) & (counts == 0)).any():
        return None
    share = scaled(shape, change / counts.clamp(min=1))
    return [(s, path + spread(g.shape, shape) + share) for g in gauges for s, path in g.terms]


def _sizes(sources: Sequence[Value], passes: Passes) -> tuple[list[Tensor], list[Tensor | int]]:
    """Each source's change as a product. How far apart two ids are says nothing, so theirs is 1."""
    sizes: list[Tensor] = []
    units: list[Tensor | int] = []
    for source in sources:
        change = passes.change(source)
        sizes.append((change != 0).to(change) if is_discrete(source) else change)
        units.append(change.where(change != 0, 1) if is_discrete(source) else 1)
    return sizes, units


def _has_inverse(size: Tensor) -> Tensor:
    """A subnormal change counts as none, since its inverse overflows."""
    return size >= torch.finfo(size.dtype).tiny


def _weights(change: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """change / Σ change² along `axes`, and where that sum is not zero."""
    largest = change.abs().amax(axes, keepdim=True)
    on = _has_inverse(largest)
    unit = change / largest.where(on, 1)  # So that the squares neither overflow nor vanish.
    return unit / (unit.square().sum(axes, keepdim=True) * largest).where(on, 1), on.to(change)

"""Carrying a change that no slope accounts for, such as the jump at a decision.

A gauge is a linear map that takes the changes of some values to 1, for each of some groups of
their entries. Times the change to be carried, it is a correction of rank one in each group. An
entry's share of it is in proportion to the square of its own change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.quiver import Arrow, Shape
from knowmat.trace.rules.base import reshaped, scaled, spread, summed, times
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

    def viewed(self, shape: Shape) -> "Gauge":
        return self._then(reshaped(self.shape, shape), self.counts.reshape(shape))

    def summed(self, axes: Sequence[int]) -> "Gauge":
        """The axes stay, at size 1."""
        counts = self.counts.sum(list(axes), keepdim=True) if axes else self.counts
        return self._then(summed(self.shape, axes), counts)

    def pooled(self) -> "Gauge":
        """One number for all its groups."""
        return self.summed(range(len(self.shape))).viewed(())

    def _then(self, arrows: list[Arrow], counts: Tensor) -> "Gauge":
        return Gauge([(source, path + arrows) for source, path in self.terms], counts)


def by_entry(sources: Sequence[Value], shape: Shape, passes: Passes) -> Gauge:
    """For the arguments of an elementwise operation, which broadcast to `shape`."""
    weights, on = _weights(torch.stack([passes.change(s).expand(shape) for s in sources]), [0])
    return Gauge([times(s, w, shape) for s, w in zip(sources, weights, strict=True)], on[0])


def by_difference(first: Value, second: Value, shape: Shape, passes: Passes) -> Gauge:
    """For a comparison, which only sees the difference of its arguments."""
    change = (passes.change(first) - passes.change(second)).expand(shape)
    weights, on = _weights(change[None], [0])
    return Gauge([times(first, weights[0], shape), times(second, -weights[0], shape)], on[0])


def by_line(source: Value, axes: Sequence[int], passes: Passes) -> Gauge:
    """For an operation along `axes`, which stay at size 1."""
    if not axes:
        return by_entry([source], source.shape, passes)
    weights, on = _weights(passes.change(source), list(axes))
    return Gauge([(source, scaled(source.shape, weights) + summed(source.shape, axes))], on)


def by_block(sources: Sequence[Value], count: int, passes: Passes) -> Gauge:
    """(count, 1). Each source is cut into `count` equal runs."""
    changes = [passes.change(source).reshape(count, -1) for source in sources]
    weights, on = _weights(torch.cat(changes, 1), [1])
    terms: list[Term] = []
    for source, own in zip(sources, weights.split([c.shape[1] for c in changes], 1), strict=True):
        shape = tuple(own.shape)
        path = reshaped(source.shape, shape) + scaled(shape, own) + summed(shape, [1])
        terms.append((source, path))
    return Gauge(terms, on)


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


def _weights(change: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """change / Σ change² along `axes`, and where that sum is not zero."""
    largest = change.abs().amax(axes, keepdim=True)
    on = largest > 0
    unit = change / largest.where(on, 1)  # So that the squares neither overflow nor vanish.
    return unit / (unit.square().sum(axes, keepdim=True) * largest).where(on, 1), on

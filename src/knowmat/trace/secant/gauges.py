"""Carrying a change that no slope accounts for, such as the jump at a decision.

A gauge is a linear map that takes the changes of some values to 1, for each of some groups of
their entries. Times the change to be carried, it is a correction of rank one in each group. An
entry's share of it is in proportion to the square of its own change.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.quiver import Shape
from knowmat.trace.rules.base import kept, reshaped, scaled, spread, summed, times
from knowmat.trace.secant.passes import Passes
from knowmat.trace.tape import Term, Value


@dataclass(frozen=True, eq=False)
class Gauge:
    """`terms` give 1 in the groups that are `on`, and 0 in the others."""

    terms: list[Term]
    on: Tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.on.shape)

    def only(self, mask: Tensor) -> "Gauge":
        terms = [(source, path + scaled(self.shape, mask)) for source, path in self.terms]
        return Gauge(terms, self.on & mask)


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
    """For an operation along `axes`."""
    if not axes:
        return by_entry([source], source.shape, passes)
    weights, on = _weights(passes.change(source), list(axes))
    path = scaled(source.shape, weights) + summed(source.shape, axes)
    return Gauge([(source, path)], on.view(kept(source.shape, axes)))


def by_block(sources: Sequence[Value], count: int, passes: Passes) -> Gauge:
    """Each source is cut into `count` equal runs."""
    changes = [passes.change(source).reshape(count, -1) for source in sources]
    weights, on = _weights(torch.cat(changes, 1), [1])
    terms: list[Term] = []
    for source, own in zip(sources, weights.split([c.shape[1] for c in changes], 1), strict=True):
        shape = tuple(own.shape)
        terms.append(
            (source, reshaped(source.shape, shape) + scaled(shape, own) + summed(shape, [1]))
        )
    passes.pools = True
    return Gauge(terms, on)


def block_counts(shape: Shape, others: Sequence[Shape]) -> Iterator[int]:
    """The numbers of runs that leading axes of `shape` make and the others allow, largest first."""
    for count in sorted({math.prod(shape[:end]) for end in range(len(shape) + 1)}, reverse=True):
        if all(math.prod(other) % count == 0 for other in others):
            yield count


def carrying(
    change: Tensor, gauges: Sequence[Gauge], passes: Passes, noise: Tensor | float
) -> list[Term] | None:
    """Terms that give `change`, each entry from the gauges of the smallest group that it is in.

    Groups are matched by broadcasting, or else as leading axes. A match counts only if a gauge is
    on wherever the change is over `noise`. None if there is no such match.
    """
    shape, needed = tuple(change.shape), change.abs() > noise
    if all(_broadcasts(gauge.shape, shape) for gauge in gauges):
        counts = sum((gauge.on for gauge in gauges), torch.zeros_like(change))
        if not (needed & (counts == 0)).any():
            share = scaled(shape, change / counts.clamp(min=1))
            passes.pools |= any(len(gauge.shape) < len(shape) for gauge in gauges)
            return [(s, p + spread(g.shape, shape) + share) for g in gauges for s, p in g.terms]
    finest = max((gauge.shape for gauge in gauges), key=math.prod)
    for count in block_counts(finest, [shape, *(gauge.shape for gauge in gauges)]):
        counts = torch.cat([gauge.on.reshape(count, -1) for gauge in gauges], 1).sum(1, True)
        if (needed.reshape(count, -1) & (counts == 0)).any():
            continue
        shares = change.reshape(count, -1) / counts.clamp(min=1)
        blocks, terms = tuple(shares.shape), []
        leave = spread((count, 1), blocks) + scaled(blocks, shares) + reshaped(blocks, shape)
        for gauge in gauges:
            own = count, gauge.on.numel() // count
            enter = reshaped(gauge.shape, own) + summed(own, [1])
            terms += [(source, path + enter + leave) for source, path in gauge.terms]
        passes.pools = True
        return terms
    return None


def _weights(change: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """change / Σ change² along `axes`, and where that sum is not zero."""
    largest = change.abs().amax(axes, keepdim=True)
    on = largest > 0
    unit = change / largest.where(on, 1)  # So that the squares neither overflow nor vanish.
    return unit / (unit.square().sum(axes, keepdim=True) * largest).where(on, 1), on


def _broadcasts(shape: Shape, target: Shape) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, other) for size, other in sizes)

"""The walls of one layer along a segment: when the next is met, and what crossing it changes.

A layer owns a copy of its arrow and edits it in place. It reads `lines`, of shape (3, n): the
layer's inputs at the segment's start, at the zero input, and their rates along the segment, all
under the current region's affine map.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from knowmat.quiver import Edge, Gather, Scale

START, BIAS, RATE = range(3)


@dataclass(frozen=True)
class Change:
    """Output `unit` of an arrow gains Σ weights[k] · input[sources[k]]."""

    unit: int
    sources: list[int]
    weights: list[float]


class Units:
    """ReLU-like units. Each has a wall where its input is zero."""

    def __init__(self, edge: Edge, dtype: torch.dtype) -> None:
        arrow = edge.arrow
        assert isinstance(arrow, Scale) and arrow.sides is not None and arrow.on is not None
        shape = arrow.target
        self._left, self._right, self._factor = (
            part.to(dtype).expand(shape).flatten().clone() for part in (*arrow.sides, arrow.factor)
        )
        self.state = arrow.on.flatten().clone()
        own = replace(arrow, factor=self._factor.view(shape), on=self.state.view(shape))
        self.edge = replace(edge, arrow=own)

    def times(self, lines: Tensor) -> Tensor:
        """When each unit meets its wall; infinity if it is moving away."""
        start, rate = lines[START], lines[RATE]
        noise = _noise(rate)
        # At exactly zero a unit may have a slope of its own, which it gives up on either side.
        falling = (rate < -noise) & (self.state | (self._factor != self._left))
        times = torch.where(falling | ((rate > noise) & ~self.state), -start / rate, math.inf)
        # A unit whose input has died stays at zero, which counts as off.
        return times.masked_fill_(self.state & (rate == 0) & (start == 0), 0)

    def cross(self, unit: int, lines: Tensor, until: float) -> Change:
        on = bool(lines[RATE, unit] > 0)
        return self._set(unit, on, float((self._right if on else self._left)[unit]))

    def finish(self, edge: Edge) -> Iterator[Change]:
        """Adopt the pattern of another trace's edge, a unit at a time."""
        other = Units(edge, self._factor.dtype)
        differ = (self.state != other.state) | (self._factor != other._factor)
        for unit in differ.nonzero()[:, 0].tolist():
            yield self._set(unit, bool(other.state[unit]), float(other._factor[unit]))

    def _set(self, unit: int, on: bool, slope: float) -> Change:
        change = Change(unit, [unit], [slope - float(self._factor[unit])])
        self.state[unit], self._factor[unit] = on, slope
        return change


class Windows:
    """Maxima. Each has a wall where a rival meets its winner."""

    def __init__(self, edge: Edge) -> None:
        arrow = edge.arrow
        assert isinstance(arrow, Gather) and arrow.windows is not None
        windows = arrow.windows()
        self.state = arrow.index.flatten().clone()
        self._rivals = windows.reshape(len(self.state), -1)
        own = replace(arrow, index=self.state.view(arrow.target), windows=lambda: windows)
        self.edge = replace(edge, arrow=own)

    def times(self, lines: Tensor) -> Tensor:
        """When each window's winner is overtaken; infinity if never."""
        return self._overtaking(lines, slice(None)).amin(1)

    def cross(self, unit: int, lines: Tensor, until: float) -> Change:
        """Of the rivals that draw level by `until`, the fastest wins."""
        rivals = self._rivals[unit][self._overtaking(lines, slice(unit, unit + 1))[0] <= until]
        return self._set(unit, int(rivals[lines[RATE, rivals].argmax()]))

    def finish(self, edge: Edge) -> Iterator[Change]:
        """Adopt the winners of another trace's edge, a window at a time."""
        assert isinstance(edge.arrow, Gather)
        winners = edge.arrow.index.flatten()
        for unit in (winners != self.state).nonzero()[:, 0].tolist():
            yield self._set(unit, int(winners[unit]))

    def _overtaking(self, lines: Tensor, part: slice) -> Tensor:
        rivals, winners = self._rivals[part], self.state[part, None]
        behind = lines[START][winners] - lines[START][rivals]
        gaining = lines[RATE][rivals] - lines[RATE][winners]
        real = (gaining > _noise(lines[RATE])) & (rivals >= 0)
        return torch.where(real, behind / gaining, math.inf)

    def _set(self, unit: int, winner: int) -> Change:
        change = Change(unit, [winner, int(self.state[unit])], [1.0, -1.0])
        self.state[unit] = winner
        return change


def _noise(rate: Tensor) -> Tensor:
    """Rates below this are rounding, and would put walls at arbitrary places."""
    return 16 * torch.finfo(rate.dtype).eps * rate.abs().max()

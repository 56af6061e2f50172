"""Walk a segment wall by wall, and split M(y) − M(x) into a smooth part and rank-one jumps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from knowmat.analysis.arguments import check_ends
from knowmat.analysis.pattern import awake_windows, distance, is_units, is_windows, traced_ends
from knowmat.analysis.walls import BIAS, RATE, START, Change, Units, Windows
from knowmat.contract.traced import Traced
from knowmat.core.arguments import whole
from knowmat.core.errors import Inexact, TooLarge, UnsupportedOperation
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.memory import allocate
from knowmat.core.outputs import Model
from knowmat.core.pytorch import exact, widest
from knowmat.quiver import Adjoint, Arrow, Operator, Quiver
from knowmat.trace.result import Trace

_BUFFERED = 32
# Roundings that the self-checks allow, relative to the largest value in play.
_ROUNDINGS = 1024
# Changes that are no crossings, such as those of windows that are off, allowed for each crossing.
_IDLE = 10


@dataclass(frozen=True, eq=False, repr=False)
class Crossings:
    """The segment from x to y. `smooth + jumps` is M(y) − M(x).

    Attributes:
        count: the walls crossed: units that changed side, and pooling windows their winner.
        hamming: the Hamming distance between the ends, which is at most `count`.
        smooth: (C, d + 1), [J̄·diag(y − x) | 0] for the segment's mean Jacobian J̄. These are the
            integrated gradients against the baseline x, and their rows sum to Ψ(y) − Ψ(x).
        jumps: (C, d + 1), the sum of one rank-one term for each wall. Its rows sum to zero.
    """

    count: int
    hamming: int
    smooth: Tensor
    jumps: Tensor

    def __repr__(self) -> str:
        return f"<Crossings of {self.count} walls, Hamming distance {self.hamming}>"


@leaves_as_found
def crossings(model: Model, x: Tensor, y: Tensor, *, limit: int = 10_000) -> Crossings:
    """Walk from x to y exactly, through the activation regions of a ReLU-like model.

    Args:
        x, y: single samples of one shape, as for `matrix`.
        limit: the most walls to cross. Each costs about five passes through the model.
    """
    check_ends(model, x, y)
    limit = whole(limit, "limit", 0)
    first, second = traced_ends(model, x, y)
    if first.branched or second.branched:
        raise UnsupportedOperation(
            "The model's Python control flow depends on its input, so the segment may meet walls "
            "that cannot be seen. Pass a function that follows one branch."
        )
    hamming = distance(first, second)
    if hamming > limit:
        raise _too_many(f"at least {hamming:,}", limit)
    with exact(x.device):
        walk = _Walk(first, second, limit)
        walk.run()
        walk.sums.check(first, second)
    return Crossings(walk.count, hamming, walk.sums.smooth, walk.sums.jumps)


def _too_many(walls: str, limit: int) -> TooLarge:
    return TooLarge(
        f"The segment crosses {walls} walls, and the limit is {limit:,}. Move y nearer to x, or "
        "raise limit=. knowmat.hamming and knowmat.displacement work at any size."
    )


class _Walk:
    """The current region's quiver, edited one wall at a time, in float64."""

    def __init__(self, first: Trace, second: Trace, limit: int) -> None:
        self._second, self._limit = second, limit
        dtype = widest(first.x)
        x, y = (end.x.flatten().to(dtype) for end in (first, second))
        self._inputs = torch.stack([x, torch.zeros_like(x), y - x])
        self.sums = _Sums(first, self._inputs)
        self.count = 0

        edges = [replace(e, arrow=_widened(e.arrow, first.x.dtype)) for e in first.quiver.edges]
        self._layers: dict[int, Units | Windows] = {}
        for number, edge in enumerate(edges):
            if is_units(edge) or is_windows(edge):
                self._layers[number] = Units(edge, dtype) if is_units(edge) else Windows(edge)
                edges[number] = self._layers[number].edge
        self._quiver = replace(first.quiver, edges=tuple(edges))
        # Each layer's state when it was last seen; -1 for a window that has been off so far.
        self._seen = {
            n: torch.full_like(layer.state.long(), -1) for n, layer in self._layers.items()
        }
        self._count_crossed()

    def run(self) -> None:
        length = float(self._inputs[RATE].abs().max())
        if not length or not self._layers:
            return
        # Walls nearer than rounding can tell apart are met at once.
        instant = 64 * torch.finfo(self._inputs.dtype).eps
        instant *= 1 + float(self._inputs[START].abs().max()) / length
        now, changes = 0.0, 0
        while True:
            lines = self._lines()
            due = {n: layer.times(lines[n]).min(0) for n, layer in self._layers.items()}
            soonest = max(now, min(float(time) for time, _ in due.values()))
            if soonest >= 1 - instant:
                break
            if soonest > now + instant:
                self._count_crossed()
            now = soonest
            # Of simultaneous walls the earliest layer's comes first: it moves the later ones.
            number = next(n for n, (time, _) in due.items() if float(time) <= now + instant)
            change = self._layers[number].cross(int(due[number][1]), lines[number], now + instant)
            self._jump(number, change, lines[number], now)
            changes += 1
            if changes > _IDLE * (self._limit + 100):
                raise _too_many(f"more than {self._limit:,}", self._limit)
        self._count_crossed()
        self._arrive()
        self._count_crossed()

    def _arrive(self) -> None:
        """Cross the walls that y lies on, to the side that the model's own pass took."""
        lines = self._lines()
        for number, layer in self._layers.items():
            own, moved = lines[number], False
            ends = own[START] + own[RATE]
            allowed = _ROUNDINGS * self._second.eps * float(own.abs().max())
            for change in layer.finish(self._second.quiver.edges[number]):
                if abs(float(ends[change.sources] @ ends.new_tensor(change.weights))) > allowed:
                    raise Inexact(
                        f"The walk arrived in another region than y's, at {layer.edge.place}. Try "
                        "float64; if the error stays, it is a fault in knowmat: please report it."
                    )
                moved |= self._jump(number, change, own, 1.0)
            if moved:
                lines = self._lines()

    def _lines(self) -> dict[int, Tensor]:
        sources = {layer.edge.source for layer in self._layers.values()}
        found: dict[int, Tensor] = {}

        def keep(vertex: int, stack: Tensor) -> None:
            if vertex in sources:
                found[vertex] = stack.reshape(3, -1)

        self._quiver.push(self._inputs.view(3, *self._quiver.shapes[0]), 2, keep)
        return {number: found[layer.edge.source] for number, layer in self._layers.items()}

    def _jump(self, number: int, change: Change, lines: Tensor, time: float) -> bool:
        """Add one wall's dyad: the unit's effect on the outputs, times its new dependence on x.

        Returns whether the unit's affine form changed at all.
        """
        quiver, edge = self._quiver, self._layers[number].edge
        weights = lines.new_tensor(change.weights)
        bias = lines[BIAS, change.sources] @ weights
        seed = lines.new_zeros(lines.shape[1])
        seed[change.sources] = weights
        before = tuple(e for e in quiver.edges if e.target <= edge.source)
        upstream = Quiver(quiver.shapes[: edge.source + 1], before)
        normal = upstream.pull(seed.view(1, *edge.arrow.source)).flatten()
        if not normal.any() and not bias:
            return False
        unit = lines.new_zeros(math.prod(edge.arrow.target))
        unit[change.unit] = 1
        downstream = replace(quiver, biases={edge.target: unit.view(edge.arrow.target)})
        effect = downstream.push(self._inputs[BIAS].view(1, *quiver.shapes[0]), 1).flatten()
        self.sums.add(effect, normal, bias, time)
        return True

    def _count_crossed(self) -> None:
        """Count what differs from the last region. Windows that are off keep their last winner."""
        awake = awake_windows(self._quiver, self._inputs.device)
        for number, layer in self._layers.items():
            seen = self._seen[number]
            state = layer.state.long()
            state = torch.where(awake[number].flatten(), state, seen) if number in awake else state
            self.count += int(((state != seen) & (seen >= 0)).count_nonzero())
            seen.copy_(state)
        if self.count > self._limit:
            raise _too_many(f"more than {self._limit:,}", self._limit)


class _Sums:
    """`smooth` and `jumps`, which take their rank-one terms several at a time."""

    def __init__(self, first: Trace, inputs: Tensor) -> None:
        self._x, self._step = inputs[START], inputs[RATE]
        rows = first.output.numel()
        way_out = "Choose a few outputs, as in `lambda x: model(x)[:, [281, 285]]`."
        both = allocate((2, rows, len(self._x) + 1), first.x, way_out).zero_()
        self.smooth, self.jumps = both
        slope = Traced(first, list(range(rows)), "auto", None)
        index = torch.arange(rows, device=first.x.device)
        slope.rows(index, self.smooth[:, :-1], self._step.to(first.x.dtype))
        self._pending: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, effect: Tensor, normal: Tensor, bias: Tensor, time: float) -> None:
        """At `time`, J gains effect ⊗ normal and the bias column gains effect · bias."""
        jump = torch.cat([normal * (self._x + time * self._step), bias[None]])
        self._pending.append((effect, jump, (1 - time) * normal * self._step))
        if len(self._pending) == _BUFFERED:
            self._flush()

    def check(self, first: Trace, second: Trace) -> None:
        """Compare the total with the two ends' own matrices, on a random vector."""
        self._flush()
        noise = torch.rand(len(self._x), generator=torch.Generator().manual_seed(0))
        probe = (2 * noise - 1).to(first.x)
        ends = [
            end.quiver.push((end.x * probe.view(end.x.shape))[None], 1).flatten()
            for end in (first, second)
        ]
        probe = torch.cat([probe, probe.new_ones(1)])
        terms = torch.stack([self.smooth @ probe, self.jumps @ probe, ends[0], -ends[1]])
        size = terms.abs().max() + max(m.norm(dim=1).max() for m in (self.smooth, self.jumps))
        error = terms.sum(0).abs().max()
        if not error <= math.sqrt(first.eps) * size:
            raise Inexact(
                f"Smooth part plus jumps misses M(y) − M(x) by {error:.3g} on a random probe. The "
                "model must be one fixed function; if it is, try float64, and please report this."
            )

    def _flush(self) -> None:
        if self._pending:
            effects, jumps, slopes = (
                torch.stack(part).to(self.jumps.dtype) for part in zip(*self._pending, strict=True)
            )
            self.jumps.addmm_(effects.T, jumps)
            self.smooth[:, :-1].addmm_(effects.T, slopes)
            self._pending.clear()


def _widened(arrow: Arrow, dtype: torch.dtype) -> Arrow:
    """An arrow that takes float64. All do, but for operators, which know their own dtype only."""

    def cast(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda v: function(v.to(dtype)).to(v.dtype)

    if isinstance(arrow, Adjoint):
        return Adjoint.of(_widened(arrow.arrow, dtype))
    if isinstance(arrow, Operator):
        return replace(arrow, forward=cast(arrow.forward), backward=cast(arrow.backward))
    return arrow

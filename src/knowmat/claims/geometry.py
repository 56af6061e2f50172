"""Claims about the matrices at two inputs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from knowmat.analysis.crossings import crossings
from knowmat.analysis.displacement import displacement
from knowmat.analysis.pattern import hamming
from knowmat.analysis.regions import class_region
from knowmat.claims.findings import Inapplicable, Measured, relative, worst
from knowmat.claims.subject import Subject, gradients, matrix


def split(s: Subject) -> Measured:
    found = displacement(s.matrix, s.far)
    change = s.far.dense() - s.dense
    visible = (s(s.far.input) - s(s.x))[:, None].expand_as(change) / change.shape[1]
    invisible, size = change - visible, change.norm()
    norms = torch.stack([size, visible.norm(), invisible.norm()])
    errors = (
        relative(norms.new_tensor([found.d_matrix, found.visible, found.invisible]), norms),
        relative(norms[1:].norm(), size),
        relative(change.sum(1), visible.sum(1), size * math.sqrt(change.shape[1])),
    )
    return Measured(worst(*errors), s.tolerance)


def one_region(s: Subject) -> Measured:
    y = s.inside(1e-2 * s.noise())
    expected = s.matrix.effective()
    expected[:, :-1] *= (y - s.x).flatten()
    expected[:, -1] = 0
    error = relative(matrix(s.model, y).dense() - s.dense, expected)
    return Measured(error, s.tolerance_of(expected))


def coherence(count: int, s: Subject) -> Measured:
    index = s.coordinates(count)
    direction = s.x.new_zeros(s.x.numel())
    # Signs that all raise the first output bring A as near to its bound as it can come.
    direction[index] = s.noise().abs().mean() * s.matrix.effective()[0, index].sign().add(0.1)
    y = s.inside(direction.reshape(s.x.shape))
    tolerance = s.tolerance_of(s(y) - s(s.x))
    value = displacement(s.matrix, matrix(s.model, y)).coherence
    if count == 1:
        return Measured(abs(value - 1), tolerance)
    note = f"A = {value:.3g} with k = {len(index)}"
    return Measured(worst(0.0, value / len(index) - 1), tolerance, note)


def convexity(s: Subject) -> Measured:
    start, y = s(s.x), s.far.input
    if len(start) < 2 or (start == start.max()).sum() > 1:
        raise Inapplicable("needs one output that is larger than the others")
    while s(y).argmax() != start.argmax():
        y = (s.x + y) / 2
    end, other = s(y), matrix(s.model, y).dense()
    errors, inside = [], True
    for t in (0.0, 0.25, 0.5, 0.75, 1.0):
        mixture = s.dense.lerp(other, t)
        errors.append(relative(mixture.sum(1), start.lerp(end, t), mixture.abs().sum(1).norm()))
        inside &= bool(mixture.isfinite().all()) and class_region(mixture) == int(start.argmax())
    return Measured(worst(*errors), s.tolerance, holds=inside)


@dataclass
class Segment:
    """A segment from x across a few walls, walked once for all the claims about it."""

    s: Subject

    @cached_property
    def y(self) -> Tensor:
        s = self.s
        s.require_germ()
        s.require_dependence()
        wanted, direction = 30 if s.is_small else 6, 1e-2 * s.noise()
        for _ in range(12):
            walls = hamming(s.model, s.x, s.x + direction)
            if wanted / 2 <= walls <= 2 * wanted or (walls < wanted and direction.std() > 10):
                break
            direction = direction * min(4, wanted / max(walls, 1))
        return s.x + direction

    @cached_property
    def walk(self) -> Any:
        walk = crossings(self.s.model, self.s.x, self.y)
        if not walk.count:
            raise Inapplicable("no wall was found near this input")
        return walk

    def smooth_plus_jumps(self) -> Measured:
        change = matrix(self.s.model, self.y).dense() - self.s.dense
        error = relative(self.walk.smooth + self.walk.jumps, change)
        return Measured(error, self.s.tolerance_of(change), f"over {self.walk.count} crossings")

    def invisible_jumps(self) -> Measured:
        change = self.s(self.y) - self.s(self.s.x)
        sums = self.walk.jumps.sum(1)
        errors = float(sums.norm() / change.norm()), relative(self.walk.smooth.sum(1), change)
        return Measured(worst(*errors), self.s.tolerance_of(change))

    def integrated_gradients(self) -> Measured:
        """Against the trapezoid rule on autograd's gradients, for a random mixture of the rows."""
        s, step, smooth = self.s, self.y - self.s.x, self.walk.smooth
        s.require_autograd()
        cells, mix = 256 if s.is_small else 24, s.random(1, len(smooth))
        total, variation, last = torch.zeros_like(step.flatten()), 0.0, None
        for node in range(cells + 1):
            now = gradients(s.model, s.x + step * node / cells, mix)[1][0] * step.flatten()
            if last is not None:
                total += (last + now) / (2 * cells)
                variation += float((now - last).norm())
            last = now
        expected = torch.cat([total, total.new_zeros(1)])
        # A jump inside a cell costs the rule at most half the cell's width times the jump.
        tolerance = s.tolerance + variation / cells / float(expected.norm())
        note = f"the limit is the error bound of a quadrature with {cells} cells"
        return Measured(relative(mix[0] @ smooth, expected), tolerance, note)

    def hamming_bound(self) -> Measured:
        count, distance = self._counts()
        return Measured(max(0, distance - count), 0, f"{distance} ≤ {count}")

    def parity(self) -> Measured:
        self.s.require_germ()
        if self.s.pools:
            raise Inapplicable("needs a model without max pooling")
        count, distance = self._counts()
        return Measured((count - distance) % 2, 0, f"{distance} and {count}")

    def _counts(self) -> tuple[int, int]:
        return self.walk.count, hamming(self.s.model, self.s.x, self.y)

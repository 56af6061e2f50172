"""The squared norm of a difference, from a few of its row combinations.

A few heavy directions of the output space are treated exactly, and the rest is probed with random
unit vectors until the 95% interval is narrow enough. The directions come from the matrices' heads;
if those leave too much variance, the probes so far serve as a pilot sketch that finds better ones,
and fresh probes start again (as in Hutch++, Meyer et al., 2021).
"""

import math

import torch
from torch import Tensor

from knowmat.analysis.difference import Difference, Squares, add_squares

_ROUND = 32
_DIRECTIONS = 8
# Forward products cost several rows each, so a pilot pays only against this many more probes.
_PILOT_PAYS = 128


def estimate(difference: Difference, known: float, rtol: float, seed: int) -> Squares:
    """Estimate √(known + ‖difference‖²) to `rtol`; exactly, where that takes no more rows."""
    count = difference.a.shape[0]
    if count <= 2 * _ROUND:
        return difference.exact()
    generator = torch.Generator().manual_seed(seed)
    heads = [m.slope.head() for m in (difference.a, difference.b)]
    budget = count
    if heads[0] is not None and heads[1] is not None:
        budget = (heads[0].shape[1] + heads[1].shape[1]) // 2
    if budget <= 2 * _ROUND:
        return difference.exact()

    probes = _Probes(difference, _heavy_directions(heads, count, generator), generator)
    sketch = probes.draw(_ROUND - len(probes.directions), keep=True)
    piloted = False
    while (wanted := probes.shortfall(known, rtol)) > 0:
        if wanted > _PILOT_PAYS and not piloted:
            found = _pilot_directions(difference, sketch)
            directions = torch.linalg.qr(torch.cat([probes.directions, found]).T).Q.T
            probes, piloted = _Probes(difference, directions, generator), True
            probes.draw(2 * _ROUND - len(directions))
        elif wanted > budget or len(probes.values) > budget:
            return difference.exact()
        else:
            probes.draw(min(4, math.ceil(wanted / _ROUND)) * _ROUND)
    return probes.squares()


class _Probes:
    """Exact rows along orthonormal `directions`, (k, C), and random ones across them."""

    def __init__(self, difference: Difference, directions: Tensor, generator: torch.Generator):
        self.directions = directions
        self.values: list[float] = []
        self._difference, self._generator = difference, generator
        self._exact, self._probed = difference.zeros(), difference.zeros()
        self._sizes = [0.0, 0.0]

    def draw(self, count: int, keep: bool = False) -> Tensor:
        """Add `count` probes. Returns their rows if `keep`, as many as fit in one block."""
        known, width = self.directions.shape
        probes = torch.randn(count, width, dtype=torch.float64, generator=self._generator)
        probes -= probes @ self.directions.T @ self.directions
        probes *= math.sqrt(width - known) / probes.norm(dim=1, keepdim=True)
        # The directions ride in the first batch, which would otherwise have idle lanes.
        pending = 0 if self.values else known
        kept = torch.zeros(0)
        for u in torch.cat([self.directions[:pending], probes]).split(self._difference.block):
            rows, norms = self._difference.pull(u)
            split = min(pending, len(u))
            pending -= split
            add_squares(self._exact, rows[:split])
            add_squares(self._probed, rows[split:])
            self.values += [float(row.to(self._exact).square().sum()) for row in rows[split:]]
            self._sizes[0] += float(norms[:split].square().sum())
            self._sizes[1] += float(norms[split:].square().sum())
            if keep and len(u) - split > len(kept):
                kept = rows[split:]
        return kept

    def shortfall(self, known: float, rtol: float) -> float:
        """About how many more probes the interval needs, to lie within `rtol` of the estimate."""
        exact, (_, mean, high) = known + float(self._exact.sum()), self._rest()
        if not mean:
            return 0
        allowed = (1 + rtol) ** 2 * (exact + mean) - exact
        return len(self.values) * ((math.log(high / mean) / math.log(allowed / mean)) ** 2 - 1)

    def squares(self) -> Squares:
        count, exact, (low, _, high) = len(self.values), float(self._exact.sum()), self._rest()
        size = self._sizes[0] + self._sizes[1] / count
        return Squares(self._exact + self._probed / count, size, (exact + low, exact + high))

    def _rest(self) -> tuple[float, float, float]:
        """The probes' mean between its limits. Squares are skewed, so Student's t is on the log."""
        from scipy.special import stdtrit

        values = torch.tensor(self.values, dtype=torch.float64)
        count, mean = len(values), float(values.mean())
        if not mean:
            return 0.0, 0.0, 0.0
        factor = math.exp(stdtrit(count - 1, 0.975) * float((values / mean).std()) / count**0.5)
        return mean / factor, mean, mean * factor


def _heavy_directions(heads: list[Tensor | None], count: int, generator: torch.Generator) -> Tensor:
    """Nearly the heads' top left singular vectors, as orthonormal rows, by subspace iteration."""
    scaled = [(head / head.norm()).cpu() for head in heads if head is not None and head.any()]
    if not scaled:
        return torch.zeros(0, count, dtype=torch.float64)
    joined = torch.cat([head.float() for head in scaled], 1)
    basis = torch.randn(count, _DIRECTIONS, dtype=torch.float32, generator=generator)
    for _ in range(6):
        basis = torch.linalg.qr(joined @ (joined.T @ basis)).Q
    return torch.linalg.qr(basis.double()).Q.T


def _pilot_directions(difference: Difference, sketch: Tensor) -> Tensor:
    """The images, (k, C), of the top right singular vectors of some random rows."""
    sketch = sketch / sketch.abs().max().clamp(min=torch.finfo(sketch.dtype).tiny)
    top = torch.linalg.eigh((sketch @ sketch.T).cpu().double())[1][:, -_DIRECTIONS:]
    return difference.push(top.T.to(sketch) @ sketch)

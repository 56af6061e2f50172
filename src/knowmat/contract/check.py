"""The self-check, which every computed row passes before a user sees it.

A row must sum to the logit that the user's own model gave. Sums cannot see a misplaced column, so
the row must also agree, on a random probe, with the quiver run forwards.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from knowmat.core.errors import Inexact, InvalidInput, warn
from knowmat.quiver import Adjoint, Arrow, Conv, Operator, Quiver
from knowmat.trace.freeze import Trace

# Roundings allowed for the sum of a row's absolute values, and for the root of the summed squares
# of all its units' contributions, which also sees cancellation inside the network.
_ROW_ROUNDINGS = 4
_UNIT_ROUNDINGS = 32
_LARGE = 1e-3
_WHOSE_FAULT = (
    "A rule given to register_rule may not match its operation; otherwise this is a fault in "
    'knowmat: try backend="dense" and float64, and please report it.'
)


class Check:
    """The expected values for a quiver whose output is (samples, C).

    Attributes:
        x, probe: (samples, d).
        logits, bias: (samples, C). The bias is the image of a zero input, never a remainder.
    """

    def __init__(self, trace: Trace, quiver: Quiver, logits: Tensor) -> None:
        self._trace, self._quiver = trace, quiver
        self.x, self.logits = trace.x.reshape(len(logits), -1), logits
        noise = torch.rand(self.x.shape, generator=torch.Generator().manual_seed(0))
        self.probe = (2 * noise - 1).to(self.x)
        pushed = quiver.push(self._stack(torch.zeros_like(self.x), self.probe), affine=1)
        self.bias, self._probed = pushed[0].clone(), pushed[1].clone()
        if not pushed.isfinite().all():
            raise InvalidInput(
                "The frozen model gives NaN or infinity, though the model's own output is finite. "
                "Look for NaN or infinity in the weights of units that are off at this input."
            )
        largest = trace.output.reshape(len(logits), -1).abs().amax(1, keepdim=True)
        self._largest = torch.where(largest > 0, largest, 1)
        self.residuals: Tensor | None = None

    def rows(self, sums: Tensor, index: Tensor) -> None:
        """Check the rows `index`, given their sums from `measure_and_scale`."""
        expected = [t[:, index] for t in (self.logits, self.bias, self._probed)]
        error = self._verify(
            sums, expected, lambda row: self._seed(index[row]), lambda row: f"Row {int(index[row])}"
        )
        self._note_residuals(error)

    def cuts(self, totals: Tensor, sizes: Tensor, index: Tensor) -> None:
        """Check, for the rows `index` of one sample, that each cut gives the logit.

        Args:
            totals: (cuts, rows), the contributions of a cut's units and of the biases after it.
            sizes: the same, in absolute values.
        """
        errors = (totals - self.logits[:, index]).abs()
        allowed = _ROW_ROUNDINGS * self._trace.eps * sizes + torch.finfo(errors.dtype).tiny
        doubtful = (~(errors <= allowed).all(0)).nonzero()[:, 0].tolist()
        units = self._unit_sizes() if doubtful else {}
        for row in doubtful:
            spread = self._spread(self._seed(index[row]), units)[0]
            excess = errors[:, row] - allowed[:, row] - _UNIT_ROUNDINGS * self._trace.eps * spread
            if not (excess <= 0).all():
                raise Inexact(
                    f"A layer's contributions and the later biases miss the logit of row "
                    f"{int(index[row])} by {errors[:, row].max():.3g}, which rounding does not "
                    f"explain. {_WHOSE_FAULT}"
                )
        self._note_residuals(errors.amax(0, keepdim=True))

    def _seed(self, row: Tensor) -> Tensor:
        return (torch.arange(self.logits.shape[1]).to(row) == row).to(self.x)

    def _note_residuals(self, error: Tensor) -> None:
        residuals = (error / self._largest).amax(1)
        seen = self.residuals
        self.residuals = residuals if seen is None else torch.maximum(seen, residuals)
        limit, worst = max(_LARGE, 16 * self._trace.eps), float(residuals.max())
        if worst > limit and (seen is None or seen.max() <= limit):
            self._warn_of_rounding(worst)

    def _warn_of_rounding(self, residual: float) -> None:
        fix = "Use float64."
        if steepest := self._trace.steepest:
            fix = (
                f"The steepest layer is {steepest[0]}, with a slope of {steepest[1]:.1e}. "
                'Use float64, or rule="tangent".'
            )
        warn(
            f"Rows sum to the logits only to {residual:.1e} of the largest. Rounding explains "
            f"it: large entries cancel. {fix}"
        )

    def products(self, sums: Tensor, u: Tensor) -> None:
        """Check the rows of `u @ J`."""
        expected = [t @ u.T for t in (self.logits, self.bias, self._probed)]
        sums[1] += (self.logits.abs() + self.bias.abs()) @ u.abs().T
        sums[3] += self._probed.abs() @ u.abs().T
        self._verify(sums, expected, u.__getitem__, lambda _: "A combination of rows")

    def _verify(
        self,
        sums: Tensor,
        expected: list[Tensor],
        seed: Callable[[int], Tensor],
        name: Callable[[int], str],
    ) -> Tensor:
        logits, bias, probed = expected
        errors = torch.stack([sums[0] + bias - logits, sums[2] - probed]).abs()
        sizes = torch.stack([sums[1] + bias.abs(), sums[3]])
        # The model may round more coarsely than the quiver, which alone takes part in the probe.
        eps = errors.new_tensor([self._trace.eps, torch.finfo(errors.dtype).eps]).view(2, 1, 1)
        allowed = _ROW_ROUNDINGS * eps * sizes + torch.finfo(errors.dtype).tiny
        passed = (errors <= allowed).flatten(0, 1).all(0)  # NaN does not pass.
        doubtful = (~passed).nonzero()[:, 0].tolist()
        units = self._unit_sizes() if doubtful else {}
        for row in doubtful:
            spread = _UNIT_ROUNDINGS * eps[:, 0] * self._spread(seed(row), units)[:, None]
            failed = ~(errors[:, :, row] <= allowed[:, :, row] + spread)
            if failed.any():
                test, sample = failed.nonzero()[0].tolist()
                what = ("misses its logit", "disagrees with the forward map on a random probe")
                raise Inexact(
                    f"{name(row)} {what[test]} by {errors[test, sample, row]:.3g}, where rounding "
                    f"explains {allowed[test, sample, row] + spread[test, 0]:.3g}. {_WHOSE_FAULT}"
                )
        return errors[0]

    def _stack(self, *vectors: Tensor) -> Tensor:
        return torch.stack(vectors).view(len(vectors), *self._quiver.shapes[0])

    def _unit_sizes(self) -> dict[int, Tensor]:
        """The size of each unit in the passes behind the two sums: at x or zero, and the probe."""
        units: dict[int, Tensor] = {}

        def note(vertex: int, stack: Tensor) -> None:
            size = torch.stack([torch.maximum(stack[0].abs(), stack[1].abs()), stack[2]])
            window = max(
                (_pool_size(edge.arrow) for edge in self._quiver.incoming[vertex]), default=1
            )
            units[vertex] = (size * max(1, window / _UNIT_ROUNDINGS)).nan_to_num()
            for edge in self._quiver.incoming[vertex]:
                if isinstance(edge.arrow, Operator):
                    units[vertex] = units[vertex].maximum(_hidden_sizes(edge.arrow, size))

        self._quiver.push(self._stack(self.x, torch.zeros_like(self.x), self.probe), 2, note)
        return units

    def _spread(self, seed: Tensor, units: dict[int, Tensor]) -> Tensor:
        """How far independent relative errors of 1 in every unit would move a row's two sums."""
        total = torch.zeros(2, dtype=torch.float64)

        def add(vertex: int, pulled: Tensor) -> None:
            total.add_((pulled * units[vertex]).reshape(2, -1).cpu().double().square().sum(1))

        self._quiver.pull(seed.expand(1, *self.logits.shape), add)
        return total.sqrt().to(self.x)


def measure_and_scale(rows: Tensor, x: Tensor, probe: Tensor, scale: Tensor | None) -> Tensor:
    """Σ J·x, Σ|J·x|, Σ J·probe and Σ|J·probe|, as (4, samples, rows); then J is scaled in place.

    `rows` is (samples, rows, d), and the vectors are (samples, d).
    """
    sums = rows.new_empty(4, *rows.shape[:2])
    room = (1 << 18) if rows.device.type == "cpu" else (1 << 24)
    count = max(1, room // rows.shape[2])
    group = max(1, count // rows.shape[1])
    for sample in range(0, len(rows), group):
        some = slice(sample, sample + group)
        for first in range(0, rows.shape[1], count):
            part = some, slice(first, first + count)
            for slot, vector in ((0, x), (2, probe)):
                # `sum` adds pairwise, so its error does not grow with d as a dot product's does.
                terms = rows[part] * vector[some, None]
                torch.sum(terms, -1, out=sums[slot][part])
                torch.sum(terms.abs_(), -1, out=sums[slot + 1][part])
            if scale is not None:
                rows[part].mul_(scale[some, None])
    return sums


def _pool_size(arrow: Arrow) -> float:
    """How many terms a pooling arrow adds in turn. Equal terms all round the same way."""
    if isinstance(arrow, Conv) and arrow.weight.shape[1] == 1:
        return arrow.weight[0].numel()
    if isinstance(arrow, Adjoint | Operator):
        return math.prod(arrow.source) / math.prod(arrow.target)
    return 1


def _hidden_sizes(operator: Operator, size: Tensor) -> Tensor:
    """The size of what cancels inside an operator, whose outputs have this `size` in two passes.

    An FFT or a solve errs in each output by a share of all of them. How many roundings that is
    shows in how far its push is from its pull's transpose. More than a third of the digits is a
    fault, and is not excused.
    """
    generator, eps = torch.Generator().manual_seed(0), torch.finfo(size.dtype).eps
    v = torch.randn(4, *operator.source, generator=generator).to(size)
    g = torch.randn(4, *operator.target, generator=generator).to(size)
    pushed = (g * operator.push(v)).reshape(4, -1).cpu().double()
    pulled = (v * operator.pull(g)).reshape(4, -1).cpu().double()
    roundings = (pushed.sum(1) - pulled.sum(1)).norm() / (eps * pushed.norm())
    typical = size.reshape(2, -1).square().mean(1).sqrt().view(2, *(1,) * len(operator.target))
    factor = float(roundings.nan_to_num().clamp(1, eps ** (-1 / 3)))
    return (size.maximum(typical) * factor).nan_to_num(posinf=0.0)

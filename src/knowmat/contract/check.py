"""The self-check, which every computed row passes before a user sees it.

A row must sum to the logit that the user's own model gave. Sums cannot see a misplaced column, so
rows must also agree, on a random probe, with the quiver run forwards. `probed.py` says which do.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from knowmat.contract.last_constants import last_constants
from knowmat.core.errors import Inexact, InvalidInput, warn
from knowmat.quiver import Adjoint, Arrow, Conv, Gather, Operator, Quiver, View
from knowmat.trace.lost_paths import NO_PATH
from knowmat.trace.result import Trace
from knowmat.trace.tape import Place

# Roundings allowed for the sum of a row's absolute values, and for the root of the summed squares
# of all its units' contributions, which also sees cancellation inside the network.
_ROW_ROUNDINGS = 4
_UNIT_ROUNDINGS = 32
# A miss of these shares of the largest output gets a warning, and is refused.
_LARGE, _TOO_LARGE = 1e-3, 1e-2
_STEEP = 2  # A smooth function has no such chord near zero.
_WHOSE_FAULT = (
    "A rule given to register_rule may not match its operation; otherwise this is a fault in "
    'knowmat: try backend="dense" and float64, and please report it.'
)


class Check:
    """The expected values for a quiver whose output is (samples, C).

    Attributes:
        x: (samples, d).
        logits: (samples, C).
        largest: (samples, 1), the largest output, which residuals are relative to.
    """

    def __init__(self, trace: Trace, quiver: Quiver, logits: Tensor) -> None:
        self._trace, self._quiver = trace, quiver
        self.x, self.logits = trace.x.reshape(len(logits), -1), logits
        # A row keeps the first bias that it gets, from its own pull or from a push of zero. It is
        # never a remainder.
        self._bias, self._bias_size = logits.new_zeros(2, *logits.shape)
        self._has_bias = logits.new_zeros(logits.shape[1], dtype=torch.bool)
        self._has_every_bias = not quiver.biases  # Known without waiting for the device.
        self._probed: Tensor | None = None
        largest = trace.output.reshape(len(logits), -1).abs().amax(1, keepdim=True)
        if trace.start is not None:
            largest = largest.maximum(trace.start.reshape(len(logits), -1).abs().amax(1, True))
        self.largest = torch.where(largest > 0, largest, 1)
        self.residuals: Tensor | None = None

    @cached_property
    def probe(self) -> Tensor:
        """(samples, d)."""
        noise = torch.rand(self.x.shape, generator=torch.Generator().manual_seed(0))
        return (2 * noise - 1).to(self.x)

    @property
    def is_probe_pushed(self) -> bool:
        return self._probed is not None

    def known_bias(self, index: Tensor | slice) -> Tensor | None:
        is_known = self._has_every_bias or self._has_bias[index].all()
        return self._bias[:, index] if is_known else None

    def bias(self, index: Tensor | slice = slice(None)) -> Tensor:
        """The bias column, (samples, rows). It takes a push, unless these rows have theirs."""
        if self.known_bias(index) is None:
            bias = self._push(torch.zeros_like(self.x), affine=1)
            self._keep_bias(slice(None), bias, bias.abs())
            self._has_every_bias = True
        return self._bias[:, index]

    def rows(self, sums: Tensor, index: Tensor, pulled_bias: Tensor | None = None) -> None:
        """Check the rows `index`.

        Args:
            sums: from `measure_and_scale`, with or without the probe's.
            pulled_bias: what the back end's `pull_rows` returned.
        """
        is_pulled = pulled_bias is not None and bool(pulled_bias.isfinite().all())
        if pulled_bias is not None and is_pulled:
            self._keep_bias(index, *pulled_bias)
        probed = self._pushed_probe()[:, index] if len(sums) == 4 else None
        bias = self._bias[:, index] if is_pulled else self.bias(index)
        if self.residuals is None and not sums[1].any():
            self._warn_of_zeros()
        # Added up in another order, a row's entries give a sum that differs by about this much.
        noise = 2 * torch.finfo(sums.dtype).eps * sums[1] / math.sqrt(self.x.shape[1])
        sums[1] += self._bias_size[:, index]
        error = self._verify(
            sums,
            (self.logits[:, index] - bias, probed),
            lambda row: self._seed(index[row]),
            lambda row: f"Row {int(index[row])}",
            self.logits[:, index].abs() * math.sqrt(self._copies_of_output),
        )
        self._note_residuals(error, sums[1], noise)

    @cached_property
    def _copies_of_output(self) -> int:
        """How many of the last vertices each hold a row's logit, as one of their units."""
        quiver, count = self._quiver, 1
        vertex = quiver.output
        while vertex not in quiver.biases and len(edges := quiver.incoming[vertex]) == 1:
            if not isinstance(edges[0].arrow, View | Gather):
                break
            vertex, count = edges[0].source, count + 1
        return count

    def _warn_of_zeros(self) -> None:
        """Where the path is there but has no slope. Tracing has warned if there is none."""
        has_path = 0 in self._quiver.last_reader
        if has_path and self._trace.start is None and not self._pushed_probe().any():
            warn(f"{NO_PATH} Look for a layer whose units are all off, or all flat as rounding is.")

    def _pushed_probe(self) -> Tensor:
        """Never in one stack with the bias, whose rounding would then depend on the probing."""
        if self._probed is None:
            self._probed = self._push(self.probe, affine=0).clone()
        return self._probed

    def _push(self, v: Tensor, affine: int) -> Tensor:
        pushed = self._quiver.push(self._stack(v), affine=affine)
        _check_finite(pushed)
        return pushed[0]

    def _keep_bias(self, index: Tensor | slice, bias: Tensor, size: Tensor) -> None:
        had = self._has_bias[index]
        self._bias[:, index] = torch.where(had, self._bias[:, index], bias)
        self._bias_size[:, index] = torch.where(had, self._bias_size[:, index], size)
        self._has_bias[index] = torch.ones_like(had)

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
        self._note_residuals(errors.amax(0, keepdim=True), sizes.amax(0, keepdim=True))

    def _seed(self, row: Tensor) -> Tensor:
        return (torch.arange(self.logits.shape[1]).to(row) == row).to(self.x)

    def _note_residuals(self, error: Tensor, sizes: Tensor, noise: Tensor | float = 0) -> None:
        residuals, seen = (error / self.largest).amax(1), self.residuals
        limit = max(_LARGE, 16 * self._trace.eps)
        if ((error + noise) / self.largest).max() > limit:
            self._refuse_large(error + noise, sizes)
            if (worst := residuals.max()) > limit and (seen is None or seen.max() <= limit):
                warn(f"Rows sum to the logits only to {worst:.1e} of the largest. {self._advice()}")
        self.count(residuals)

    def count(self, residuals: Tensor | None) -> None:
        """Keep the larger of each sample's residual and this one."""
        if residuals is not None:
            seen = self.residuals
            self.residuals = residuals if seen is None else torch.maximum(seen, residuals)

    def _refuse_large(self, error: Tensor, sizes: Tensor) -> None:
        """Rounding is no excuse for a row that does not sum to its logit.

        Args:
            sizes: the sums of each row's absolute values.
        """
        limit, worst = max(_TOO_LARGE, 32 * self._trace.eps), float((error / self.largest).max())
        if worst <= limit:
            return
        constants = last_constants(self._quiver, self.x).amax(1, keepdim=True)
        allowed = limit * self.largest.maximum(constants)
        if self._trace.output.numel() == len(self.logits) and not self._steepest:
            # A lone output passes through zero. There the model's own value is mere rounding.
            allowed = allowed.maximum(2 * _ROW_ROUNDINGS * self._trace.eps * sizes)
        if (error > allowed).any():
            raise Inexact(
                f"A row misses its logit by {worst:.2g} times the largest. {self._advice()}"
            )

    @property
    def _steepest(self) -> tuple[Place, float] | None:
        steepest = self._trace.steepest
        return steepest if steepest and steepest[1] > _STEEP else None

    def _advice(self) -> str:
        fix = "Run the model in float64."
        if steepest := self._steepest:
            fix = (
                f"The steepest layer is {steepest[0]}, with a slope of {steepest[1]:.1e}. "
                "Run the model in float64, or use another rule."
            )
        return f"Rounding explains it: large entries cancel. {fix}"

    def products(self, sums: Tensor, u: Tensor) -> None:
        """Check the rows of `u @ J`."""
        probed, bias = self._pushed_probe(), self.bias()
        sums[1] += (self.logits.abs() + bias.abs() + self._bias_size) @ u.abs().T
        sums[3] += probed.abs() @ u.abs().T
        expected = (self.logits - bias) @ u.T, probed @ u.T
        error = self._verify(sums, expected, u.__getitem__, lambda _: "A combination of rows")
        weights = u.abs().sum(1).clamp(min=torch.finfo(u.dtype).tiny)
        self._refuse_large(error / weights, sums[1] / weights)

    def _verify(
        self,
        sums: Tensor,
        expected: tuple[Tensor, Tensor | None],
        seed: Callable[[int], Tensor],
        name: Callable[[int], str],
        least_spread: Tensor | float = 0,
    ) -> Tensor:
        """Compare J·x, and J·probe if it was taken, with what they should be.

        Args:
            least_spread: a part of each row's `_spread`, which takes passes to find in full.
        """
        tests = len(sums) // 2
        errors = (sums[::2] - torch.stack([e for e in expected if e is not None])).abs()
        # The model may round more coarsely than the quiver, which alone takes part in the probe.
        own = self._trace.eps, torch.finfo(errors.dtype).eps
        eps = torch.stack([errors.new_full((1, 1), number) for number in own[:tests]])
        allowed = _ROW_ROUNDINGS * eps * sums[1::2] + torch.finfo(errors.dtype).tiny
        certain = allowed.clone()
        certain[0] += _UNIT_ROUNDINGS * own[0] * least_spread
        passed = (errors <= certain).flatten(0, 1).all(0)  # NaN does not pass.
        doubtful = (~passed).nonzero()[:, 0].tolist()
        units = self._unit_sizes() if doubtful else {}
        for row in doubtful:
            spread = _UNIT_ROUNDINGS * eps[:, 0] * self._spread(seed(row), units)[:tests, None]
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
            other = self._trace.levels.get(vertex, stack[1]).to(stack)
            size = torch.stack([torch.maximum(stack[0].abs(), other.abs()), stack[2]])
            window = max(
                (_pool_size(edge.arrow) for edge in self._quiver.incoming[vertex]), default=1
            )
            units[vertex] = (size * max(1, window / _UNIT_ROUNDINGS)).nan_to_num()
            for edge in self._quiver.incoming[vertex]:
                if isinstance(edge.arrow, Operator):
                    units[vertex] = units[vertex].maximum(_hidden_sizes(edge.arrow, size))

        stack = self._stack(self.x, torch.zeros_like(self.x), self.probe)
        _check_finite(self._quiver.push(stack, 2, note)[1:])
        return units

    def _spread(self, seed: Tensor, units: dict[int, Tensor]) -> Tensor:
        """How far independent relative errors of 1 in every unit would move a row's two sums."""
        total = torch.zeros(2, dtype=torch.float64)

        def add(vertex: int, pulled: Tensor) -> None:
            total.add_((pulled * units[vertex]).reshape(2, -1).cpu().double().square().sum(1))

        self._quiver.pull(seed.expand(1, *self.logits.shape), add)
        return total.sqrt().to(self.x)


def _check_finite(pushed: Tensor) -> None:
    if not pushed.isfinite().all():
        raise InvalidInput(
            "The frozen model gives NaN or infinity, though the model's own output is finite. "
            "Look for NaN or infinity in the weights of units that are off at this input."
        )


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

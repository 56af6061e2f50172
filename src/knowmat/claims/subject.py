"""The model under audit: a float64 copy, a few of its outputs, and inputs near a given one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from knowmat.analysis.pattern import hamming
from knowmat.api import functions
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.claims.findings import EXACT, Inapplicable, relative
from knowmat.core.copying import copied
from knowmat.core.errors import Inexact, InvalidInput, TooLarge
from knowmat.core.memory import free_memory, readable
from knowmat.core.outputs import logits_of
from knowmat.core.pytorch import wide_device
from knowmat.trace.record import record

ROWS = 4
"""Every claim holds row by row, so the rows of the largest outputs stand for the rest."""
matrix = partial(functions.matrix, rule="paper")
"""The claims are the paper's, so they are about its own slope."""
_SELECTIONS = {"amax", "amin", "max", "min", "topk", "sort", "median", "kthvalue"}


class Outputs(nn.Module):
    """Some of a model's outputs, for the first sample of a batch."""

    def __init__(self, model: nn.Module, classes: Sequence[int]) -> None:
        super().__init__()
        self.model, self.classes, self.training = model, list(classes), model.training

    def forward(self, x: Tensor) -> Tensor:
        return logits_of(self.model(x)).flatten()[self.classes]


class Subject:
    """The model under audit, with its input, its matrix and the tolerance of the checks.

    Attributes:
        given, given_x: the chosen outputs of the user's own model, and the user's own input.
        model, x: the float64 copy, and the input moved off every wall and zero.
    """

    def __init__(self, model: nn.Module, x: Tensor, seed: int) -> None:
        self.seed = seed
        self.generator = torch.Generator().manual_seed(seed % 2**64)
        # Refuses a bad input, training mode and unknown operations, with their own messages.
        whole = matrix(model, x, classes=f"top{ROWS}", rule="tangent")
        self.given, self.given_x = Outputs(model, whole.classes), x.detach().clone()
        self.bytes = 8 * sum(parameter.numel() for parameter in model.parameters())
        self.reserve(1.5)
        device = wide_device(self.given_x.device)
        self.model = copied(self.given).to(device).double().requires_grad_(False)
        self.x = self.given_x.to(device).double()
        self._size = float(self.x.square().mean().sqrt()) or 1.0
        self.x = self.x + 1e-3 * self.noise().abs()
        try:
            calls = record(self.model, self.x).calls
        except (RuntimeError, InvalidInput) as error:
            raise InvalidInput(
                f"The audit runs in float64, and this model does not: {error}. Remove fixed "
                "dtypes, such as x.float(), from its forward pass, or export it in float64."
            ) from error
        values = [value for call in calls for value in call.outputs if value.varying]
        eps = max((torch.finfo(value.dtype).eps for value in values), default=0.0)
        self.tolerance = EXACT if eps < EXACT else eps**0.5
        """Wider than `EXACT` where the model's own code casts to a narrower type."""
        self.pools = any("max_pool" in call.name or call.name in _SELECTIONS for call in calls)
        self.is_small = sum(torch.Size(value.shape).numel() for value in values) < 1e6
        # With no matrix to audit, every claim would be "not applicable" and the audit would pass.
        try:
            with suppress(Inexact):  # That is a verdict, which the claims report.
                _ = self.dense
        except InvalidInput as error:
            raise InvalidInput(
                f"The audit moves x by about 0.1%, and has no matrix there. {error} Give an input "
                "that lies further inside the model's domain."
            ) from error

    @cached_property
    def matrix(self) -> KnowledgeMatrix:
        return matrix(self.model, self.x)

    @cached_property
    def dense(self) -> Tensor:
        return self.matrix.dense()

    @cached_property
    def far(self) -> KnowledgeMatrix:
        """The matrix at another input, many walls away."""
        return matrix(self.model, self.x + 0.1 * self.noise().abs())

    def __call__(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return self.model(x.clone())

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float64).to(self.x.device)

    def noise(self) -> Tensor:
        """A random direction with the shape and typical size of x."""
        return self._size * self.random(*self.x.shape)

    def coordinates(self, count: int) -> Tensor:
        """Up to `count` random input coordinates, of those that the outputs depend on."""
        self.require_dependence()
        live = self.dense[:, :-1].abs().sum(0).nonzero().flatten()
        return live[torch.randperm(len(live), generator=self.generator)[:count]]

    def require_dependence(self) -> None:
        if not self.dense[:, :-1].any():
            raise Inapplicable("the outputs do not depend on the input here")

    def require_germ(self) -> None:
        if not self.matrix.is_germ:
            raise Inapplicable("needs a ReLU-like model")

    def require_autograd(self) -> None:
        if not self._autograd_is_right:
            raise Inapplicable("autograd misses part of this model, as it does after detach()")

    @cached_property
    def _autograd_is_right(self) -> bool:
        """Whether autograd, the oracle of several claims, agrees with a finite difference."""
        step = (1e-7 if self.tolerance == EXACT else 1e-3) * self.noise()
        change = (self(self.x + step) - self(self.x - step)) / 2
        jacobian = gradients(self.model, self.x, torch.eye(len(change)))[1]
        return relative(jacobian @ step.flatten(), change) < 0.05

    def inside(self, direction: Tensor) -> Tensor:
        """A point along `direction` in the same activation region as x."""
        self.require_germ()
        for _ in range(24):
            walls = hamming(self.model, self.x, self.x + direction)
            if not walls:
                return self.x + direction
            direction = direction / (2 + walls)
        raise Inapplicable("the input lies on a wall that no small change leaves")

    def tolerance_of(self, change: Tensor) -> float:
        """For an error relative to a small `change` of the outputs, which magnifies rounding."""
        size = self.dense.abs().sum(1).norm()
        tolerance = self.tolerance * max(1, 1e-4 * float(size / change.norm()))
        if not tolerance < 1e-2:
            raise TooLarge("its activation regions are too small to resolve in float64")
        return tolerance

    def reserve(self, copies: float) -> None:
        if (need := copies * self.bytes) > (free := free_memory(self.given_x.device)):
            raise TooLarge(
                f"Float64 copies of the model need {readable(need)}, and {readable(free)} of "
                "memory is free. Audit a smaller model of the same family."
            )


def gradients(model: Callable[[Tensor], Tensor], x: Tensor, mixes: Tensor) -> tuple[Tensor, Tensor]:
    """By autograd alone: the outputs (C,), and `mixes @ J`, (R, d)."""
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        y = model(x.clone())
        if not y.requires_grad:
            raise Inapplicable("autograd cannot reach the input through this model")
        rows = [torch.autograd.grad(y, x, u.to(y), retain_graph=True)[0].flatten() for u in mixes]
    return y.detach(), torch.stack(rows)


def autograd_matrix(model: Callable[[Tensor], Tensor], x: Tensor, count: int) -> Tensor:
    """Gradient × input, with the remainder in the last column."""
    y, jacobian = gradients(model, x, torch.eye(count))
    device = wide_device(x.device)
    rows = jacobian.to(device).double() * x.flatten().to(device)
    return torch.cat([rows, (y.to(device) - rows.sum(1))[:, None]], 1)

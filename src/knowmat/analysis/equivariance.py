"""How far a model's matrices are from transforming as tensors under a symmetry of its input."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knowmat.analysis.arguments import check_plain_rule
from knowmat.api.functions import matrix
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model, logits_of, own_model

Action = Callable[[Tensor], Tensor] | Tensor | np.ndarray
_ROWS = 16


@dataclass(frozen=True)
class EquivarianceDefect:
    """Relative errors ‖A − B‖ / max(‖A‖, ‖B‖) in three laws, each 0 where its law holds.

    Attributes:
        matrix: M(πx)·(π ⊕ 1) = ρ·M(x). An equivariant model obeys it if π permutes coordinates.
        effective: the same law for [J | c]. An equivariant model obeys it for any linear π.
        logits: Ψ(πx) = ρ·Ψ(x), which says whether the model is equivariant at x at all.
    """

    matrix: float
    effective: float
    logits: float


@leaves_as_found
def equivariance_defect(
    model: Model,
    x: Tensor,
    input_action: Action,
    output_action: Action | None = None,
    *,
    rule: str = "chord",
) -> EquivarianceDefect:
    """Compare the matrices at x and at πx, row block by row block.

    Args:
        model, x, rule: as for `matrix`.
        input_action: π. A linear function of tensors shaped like x, or a (d, d) matrix.
        output_action: ρ. A linear function of tensors shaped like the model's output, or a (C, C)
            matrix. None is the identity, which tests invariance.
    """
    check_plain_rule(rule, "equivariance_defect")
    before = matrix(model, x, rule=rule)
    x = before.input
    pi = _Linear("input_action", input_action, x.to(before.bias.dtype))
    after = matrix(model, pi(x).to(x).reshape(x.shape), rule=rule)
    rho = None
    if output_action is not None:
        with torch.no_grad():
            shape = logits_of(own_model(model)(x.clone())).shape
        rho = _Linear("output_action", output_action, before.logits.reshape(shape))

    blocks = (part for block in after.blocks(effective=True) for part in block.split(_ROWS))
    originals = (part for block in before.blocks(effective=True) for part in block.split(_ROWS))
    plain, effective, logits = _RelativeError(), _RelativeError(), _RelativeError()
    first = 0
    for left in blocks:
        if rho is None:
            right = next(originals)
        else:
            unit = left.new_zeros(len(left), before.shape[0])
            unit.diagonal(first).fill_(1)
            mix = rho.transposed(unit)
            right = torch.cat([before.slope.pull(mix), mix @ before.bias[:, None]], 1)
        for gap in (plain, effective):
            gap.add(left[:, -1], right[:, -1])
        effective.add(pi.transposed(left[:, :-1]), right[:, :-1])
        plain.add(pi.transposed(left[:, :-1] * after.x), right[:, :-1] * before.x)
        first += len(left)
    logits.add(after.logits, before.logits if rho is None else rho(before.logits))
    return EquivarianceDefect(plain.relative, effective.relative, logits.relative)


class _RelativeError:
    def __init__(self) -> None:
        self._squares = torch.zeros(3, dtype=torch.float64)

    def add(self, a: Tensor, b: Tensor) -> None:
        a, b = a.cpu().double(), b.cpu().double()
        self._squares += torch.stack([t.square().sum() for t in (a - b, a, b)])

    @property
    def relative(self) -> float:
        difference, *sizes = self._squares.sqrt().tolist()
        return difference / max(sizes) if difference else 0.0


class _Linear:
    """An action on flat vectors, checked to be linear, with its transpose from autograd."""

    @torch.inference_mode(False)
    def __init__(self, name: str, action: Action, like: Tensor) -> None:
        self._name, self._action, self._like = name, action, like
        size = like.numel()
        if isinstance(action, Tensor | np.ndarray):
            table = action.detach() if isinstance(action, Tensor) else torch.tensor(action.copy())
            if table.shape != (size, size):
                raise self._refusal(f"is a matrix of shape {tuple(table.shape)}")
            table = table.to(like).clone()
            self._action = lambda v: (table @ v.flatten()).reshape(v.shape)
        generator = torch.Generator().manual_seed(0)
        a, b, u = torch.randn(3, size, generator=generator).to(like)
        image = self(b)
        self._probe = a.clone().requires_grad_()
        with torch.enable_grad():
            try:
                self._image = self(self._probe)
            except RuntimeError as error:
                raise self._refusal("is not written in PyTorch operations") from error
        if not self._image.requires_grad:
            raise self._refusal("is not written in PyTorch operations")
        # An affine or nonlinear action differs at b from the linear map that autograd finds at a.
        gap = abs(u @ image - self.transposed(u[None])[0] @ b)
        if not gap <= torch.finfo(like.dtype).eps ** 0.5 * image.norm():
            raise self._refusal("is not linear")

    def __call__(self, vector: Tensor) -> Tensor:
        if not callable(self._action):
            raise self._refusal(f"is a {type(self._action).__name__}")
        image = self._action(vector.to(self._like).reshape(self._like.shape).clone())
        if not isinstance(image, Tensor) or image.shape != self._like.shape:
            raise self._refusal("does not return a tensor of the shape that it is given")
        return image.flatten().to(self._like)

    def transposed(self, rows: Tensor) -> Tensor:
        """`rows @ A`: (R, n) -> (R, n)."""
        grad = torch.autograd.grad
        return torch.stack([grad(self._image, self._probe, u, retain_graph=True)[0] for u in rows])

    def _refusal(self, cause: str) -> InvalidInput:
        size = self._like.numel()
        return InvalidInput(
            f"{self._name} {cause}. Give a linear function of tensors of shape "
            f"{tuple(self._like.shape)}, such as `lambda t: t.flip(-1)`, or a matrix "
            f"of {size} × {size}."
        )

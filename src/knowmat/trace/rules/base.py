"""The table of rules, and the pieces that rules are written with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation, warn
from knowmat.quiver import Adjoint, Arrow, Scale, Shape, View
from knowmat.trace.tape import Call, Frozen, Place, Term, Value

LARGE = 1 << 18
"""From this many numbers, saving a tensor's memory is worth a little more work."""


@dataclass(frozen=True)
class Role:
    """How gate-like a value is, for choosing which factor of a product to freeze.

    Attributes:
        rank: one of the constants in `gates`; the lower one is frozen.
        root: the value that this one is an elementwise function of.
        steps: the nonlinear calls between the root and this value.
        softmax: the value is a softmax's weights, moved or scaled at most.
    """

    rank: int
    root: Value
    steps: frozenset[Call] = frozenset()
    softmax: bool = False


@dataclass(eq=False)
class Context:
    """What a rule knows besides its call.

    Attributes:
        paper: a chord starts at the origin, and not at the function's own value for zero.
        slopes_only: a tangent may leave out what it misses.
        curved: J is already not the Jacobian.
        attends: a softmax that multiplies a constant matrix is frozen, as attention weights are.
        warned: what `warn_once` has warned of.
    """

    dtype: torch.dtype
    device: torch.device
    tangent: bool
    paper: bool = False
    slopes_only: bool = False
    curved: bool = False
    attends: bool = True
    roles: dict[Value, Role] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)

    def warn_once(self, subject: str, message: str) -> None:
        if subject not in self.warned:
            self.warned.add(subject)
            warn(message)

    def numbers(self, item: Value | float) -> Tensor:
        """A value's or a scalar's numbers, in the quiver's dtype."""
        if isinstance(item, Value):
            return item.tensor.to(self.device, self.dtype)
        return torch.tensor(item, dtype=self.dtype, device=self.device)

    def zeros(self, shape: Shape) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)


Freezer = Callable[[Call, Value, Context], Frozen]
Kind = Literal["affine", "masked", "product", "nonlinear"]

RULES: dict[str, tuple[Freezer, Kind]] = {}


def rule(kind: Kind, names: str) -> Callable[[Freezer], Freezer]:
    """Register a rule for the aten operations in `names`.

    The kind says when the recorder keeps the activations for it: never for "affine", always for
    "nonlinear", and for "product" unless the one varying argument enters linearly. For "masked"
    it keeps only `output > 0`, as the argument "on": a ninth of the memory, for the commonest case.
    """

    def register(freezer: Freezer) -> Freezer:
        RULES.update(dict.fromkeys(names.split(), (freezer, kind)))
        return freezer

    return register


def is_linear(name: str) -> bool:
    """Whether the operation is linear in each argument alone."""
    return name in RULES and RULES[name][1] in ("affine", "product")


def refusal(place: Place | None, why: str = "") -> UnsupportedOperation:
    return UnsupportedOperation(
        f"There is no rule for {place}{why}, and the output depends on the input through it. "
        "Give it one with knowmat.register_rule."
    )


def infinite_slope(place: Place | None) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"{place} has an infinite slope at this input, on the way to the output. Add a "
        "small constant to its argument, or move the input off that point."
    )


def without_masked_units(call: Call, factor: Tensor, y: Tensor) -> Tensor:
    """Zero the slopes of units whose own output is not finite; refuse any other such slope.

    The model's output is finite, so those units are selected away later, as in
    `where(z > 0, log(z), z)`.
    """
    factor = torch.where(y.isfinite(), factor, 0)
    if not factor.isfinite().all():
        raise infinite_slope(call.place)
    return factor


def warn_of_straight_through(call: Call, context: Context) -> None:
    context.warn_once(
        "straight through",
        f'{call.place} is a straight-through step. rule="tangent" takes its true derivative, which '
        "is zero for rounding, while autograd passes the gradient on, so the two differ. Use "
        'rule="chord" to follow the rounded values.',
    )


def varies(item: Any) -> bool:
    return isinstance(item, Value) and item.varying


def reshaped(source: Shape, target: Shape) -> list[Arrow]:
    return [] if source == target else [View.reshape(source, target)]


def spread(source: Shape, target: Shape) -> list[Arrow]:
    """Broadcasting."""
    return [] if source == target else [View.of(source, lambda t: t.expand(target))]


def scaled(shape: Shape, factor: Tensor) -> list[Arrow]:
    return [Scale(shape, shape, factor)]


def kept(shape: Shape, axes: Sequence[int]) -> Shape:
    """The shape of a reduction over `axes`, with those axes left at size 1."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def summed(shape: Shape, axes: Sequence[int]) -> list[Arrow]:
    """The sum over `axes`, which stay at size 1."""
    return [Adjoint.of(arrow) for arrow in spread(kept(shape, axes), shape)]


def summed_to(shape: Shape, axes: Sequence[int], target: Shape) -> list[Arrow]:
    """The sum over `axes`, in the shape `target`."""
    return summed(shape, axes) + reshaped(kept(shape, axes), target)


def reduced_axes(call: Call) -> list[int]:
    """The axes that a reduction's `dim` argument names; all of them if it names none."""
    rank, dim = len(call["self"].shape), call.args.get("dim")
    dims = [dim] if isinstance(dim, int) else dim
    return sorted(d % rank for d in dims) if dims and rank else list(range(rank))


def times(value: Value, factor: Tensor, shape: Shape) -> Term:
    """`value * factor`, broadcast to `shape`."""
    return value, spread(value.shape, shape) + scaled(shape, factor)


def applied(
    terms: list[Term], numbers: Callable[[Value], Tensor], shape: Shape, context: Context
) -> Tensor:
    """The sum of the terms, on these numbers."""
    total = context.zeros(shape)
    for value, path in terms:
        stack = numbers(value)[None]
        for arrow in path:
            stack = arrow.push(stack)
        total = total + stack[0]
    return total


def has_large_bias(out: Value, context: Context) -> bool:
    """Whether a product's tangent should keep its bias as two factors."""
    return context.tangent and not context.slopes_only and math.prod(out.shape) >= LARGE


def tangent_to(terms: list[Term], out: Value, context: Context) -> Frozen:
    """The affine map with this linear part that agrees with the operation at the input."""

    def finite(value: Value) -> Tensor:
        return context.numbers(value).nan_to_num(torch.nan, 0.0, 0.0)

    if context.slopes_only:
        return Frozen(terms)
    return Frozen(terms, context.numbers(out) - applied(terms, finite, out.shape, context))

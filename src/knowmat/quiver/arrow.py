"""What an arrow is, and the arrows that need no indexing and no weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Arrow:
    """A linear map from tensors of shape `source` to tensors of shape `target`.

    `push` and `pull` take a stack of R tensors, in any memory layout. They leave it unchanged, and
    may return a view of it.
    """

    source: Shape
    target: Shape

    def push(self, v: Tensor) -> Tensor:
        """The map: (R, *source) -> (R, *target)."""
        raise NotImplementedError

    def pull(self, g: Tensor) -> Tensor:
        """Its transpose: (R, *target) -> (R, *source)."""
        raise NotImplementedError

    @property
    def cost(self) -> int:
        """Multiply-adds for one row."""
        return math.prod(self.target)


class Identity(Arrow):
    """A summand that enters its sum as it is."""

    def push(self, v: Tensor) -> Tensor:
        return v

    def pull(self, g: Tensor) -> Tensor:
        return g


@dataclass(frozen=True, eq=False)
class Scale(Arrow):
    """A diagonal map. `factor` broadcasts against the shape, and is boolean for a mask.

    A ReLU-like layer also keeps `sides`, its slopes left and right of zero, and `on`, which marks
    the units that are right of zero.
    """

    factor: Tensor
    sides: tuple[Tensor, Tensor] | None = None
    on: Tensor | None = None

    def push(self, v: Tensor) -> Tensor:
        return v * self.factor

    def pull(self, g: Tensor) -> Tensor:
        return g * self.factor


@dataclass(frozen=True, eq=False)
class Adjoint(Arrow):
    """The transpose of an arrow: a slice becomes a padding, a broadcast becomes a sum."""

    arrow: Arrow

    @staticmethod
    def of(arrow: Arrow) -> "Adjoint":
        return Adjoint(arrow.target, arrow.source, arrow)

    def push(self, v: Tensor) -> Tensor:
        return self.arrow.pull(v)

    def pull(self, g: Tensor) -> Tensor:
        return self.arrow.push(g)


@dataclass(frozen=True, eq=False)
class Operator(Arrow):
    """Any other linear map, given by its action and its transpose's action on one tensor."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor], Tensor]

    def push(self, v: Tensor) -> Tensor:
        return torch.stack([self.forward(row) for row in v])

    def pull(self, g: Tensor) -> Tensor:
        return torch.stack([self.backward(row) for row in g])

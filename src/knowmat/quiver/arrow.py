"""What an arrow is, and the arrows that need no indexing and no weights."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

Shape = tuple[int, ...]

# Batching an operator's rows pays from this many, and while a batch has at most this many numbers.
_FEWEST_ROWS = 8
_BATCH = 1 << 20
# NumPy applies such a mask sooner, though in one thread. These count rows times threads.
_LARGE_MASK, _FEW_ROWS = 1 << 13, 6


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

    def apply_in_place(self, stack: Tensor) -> Tensor:
        """PyTorch first turns a mask into numbers, which for few rows is most of the work."""
        is_mask = self.factor.dtype is torch.bool and self.factor.numel() >= _LARGE_MASK
        if not (is_mask and stack.is_cpu and len(stack) * torch.get_num_threads() <= _FEW_ROWS):
            return stack.mul_(self.factor)
        entries = stack.numpy()
        with np.errstate(invalid="ignore"):
            np.multiply(entries, self.factor.numpy(), out=entries)
        return stack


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
    _unbatchable: set[Callable[[Tensor], Tensor]] = field(default_factory=set, init=False)

    def push(self, v: Tensor) -> Tensor:
        return self._on_rows(self.forward, v)

    def pull(self, g: Tensor) -> Tensor:
        return self._on_rows(self.backward, g)

    def _on_rows(self, action: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        rows = min(len(stack), _BATCH // max(1, math.prod(self.source), math.prod(self.target)))
        if rows >= _FEWEST_ROWS and action not in self._unbatchable:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.vmap(action, chunk_size=rows)(stack)
            except Exception:  # PyTorch cannot batch it. Any real fault shows again below.
                self._unbatchable.add(action)
        return torch.stack([action(row) for row in stack])

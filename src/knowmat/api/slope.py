"""What a `KnowledgeMatrix` needs from its slope block J, whether traced or read from a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Slope(Protocol):
    """J, of shape (C, d), as `head() @ body`. Without a head, the body is J itself.

    Tensors are on the input's device, in float64 if the input is, and in float32 otherwise.
    """

    @property
    def residual(self) -> float | None:
        """Largest row-sum error seen so far, relative to the largest logit."""

    def head(self) -> Tensor | None:
        """The (C, k) left factor, where a cut narrower than C is worth going through."""

    def body(self) -> Iterator[Tensor]:
        """The right factor, top to bottom, in (rows, d) blocks of bounded size."""

    def rows(self, index: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
        """Write `J[index] * scale` into `out`, which is (len(index), d) with contiguous rows."""

    def pull(self, u: Tensor) -> Tensor:
        """`u @ J`: (R, C) -> (R, d)."""

    def push(self, v: Tensor) -> Tensor:
        """`v @ J.T`: (R, d) -> (R, C)."""


@dataclass(eq=False)
class Held:
    """A `Slope` whose entries are in memory."""

    entries: Tensor
    residual: float | None

    def head(self) -> None:
        return None

    def body(self) -> Iterator[Tensor]:
        yield self.entries.clone()

    def rows(self, index: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
        out.copy_(self.entries[index] if scale is None else self.entries[index] * scale)

    def pull(self, u: Tensor) -> Tensor:
        return u @ self.entries

    def push(self, v: Tensor) -> Tensor:
        return v @ self.entries.T

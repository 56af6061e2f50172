"""A slope block whose rows are already in memory."""

from collections.abc import Iterator

from torch import Tensor


class DenseSlope:
    """A `Slope` that is `head @ body`, or `body` alone."""

    def __init__(self, body: Tensor, residual: float | None, head: Tensor | None = None) -> None:
        self._body, self._head = body, head
        self.residual = residual

    def head(self) -> Tensor | None:
        return self._head

    def body(self) -> Iterator[Tensor]:
        yield self._body

    def rows(self, index: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
        out.copy_(self._body[index] if self._head is None else self._head[index] @ self._body)
        if scale is not None:
            out.mul_(scale)

    def pull(self, u: Tensor) -> Tensor:
        return (u if self._head is None else u @ self._head) @ self._body

    def push(self, v: Tensor) -> Tensor:
        out = v @ self._body.T
        return out if self._head is None else out @ self._head.T

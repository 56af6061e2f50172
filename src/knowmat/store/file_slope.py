"""The slope block of a stored matrix, read from its file a few rows at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from knowmat.store.tensor_file import TensorFile

_HELD_BYTES = 1 << 22
_BLOCK_BYTES = 1 << 23
_MAX_BLOCK_BYTES = 1 << 28


class FileSlope:
    """A `Slope` over the tensors `<prefix>head`, `body` and `scale`. A small body is held whole."""

    def __init__(self, file: TensorFile, prefix: str, dtype: torch.dtype) -> None:
        self._file, self._name, self._dtype = file, f"{prefix}body", dtype
        self._head = file.read(f"{prefix}head") if f"{prefix}head" in file else None
        self._scale = file.read(f"{prefix}scale") if f"{prefix}scale" in file else None
        residual = file.read(f"{prefix}residual").item()
        self.residual = None if math.isnan(residual) else residual
        self._inner, self._width = file.shape(self._name)
        self._row_bytes = self._width * dtype.itemsize
        small = self._inner * self._row_bytes <= _HELD_BYTES
        self._held = file.read(self._name) if small else None

    def head(self) -> Tensor | None:
        return self._head

    def body(self) -> Iterator[Tensor]:
        return (block for _, block in self._blocks())

    def rows(self, index: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
        if self._head is not None:
            self._combine(self._head[index], out)
        else:
            for first, run in _runs(index.tolist(), self._rows_per_block()):
                out[first : first + len(run)] = self._read(run)
        if scale is not None:
            out.mul_(scale)

    def pull(self, u: Tensor) -> Tensor:
        out = u.new_empty(len(u), self._width)
        self._combine(u if self._head is None else u @ self._head, out)
        return out

    def push(self, v: Tensor) -> Tensor:
        out = v.new_empty(len(v), self._inner)
        for rows, block in self._blocks():
            out[:, rows] = v @ block.T
        return out if self._head is None else out @ self._head.T

    def _combine(self, weights: Tensor, out: Tensor) -> None:
        """out = weights @ body."""
        out.zero_()
        # Each block costs a pass over `out`, so a larger result gets larger blocks.
        for rows, block in self._blocks(len(out) * self._row_bytes // 4):
            out.addmm_(weights[:, rows], block)

    def _rows_per_block(self, wanted_bytes: int = 0) -> int:
        return max(1, min(max(wanted_bytes, _BLOCK_BYTES), _MAX_BLOCK_BYTES) // self._row_bytes)

    def _blocks(self, wanted_bytes: int = 0) -> Iterator[tuple[slice, Tensor]]:
        step = self._rows_per_block(wanted_bytes)
        for first in range(0, self._inner, step):
            last = min(first + step, self._inner)
            yield slice(first, last), self._read(range(first, last))

    def _read(self, rows: range) -> Tensor:
        if self._held is None:
            block = self._file.read(self._name, rows).to(self._dtype)
        else:
            block = self._held[rows.start : rows.stop].to(self._dtype, copy=True)
        if self._scale is not None:
            block.mul_(self._scale[rows.start : rows.stop, None])
        return block


def _runs(index: list[int], longest: int) -> Iterator[tuple[int, range]]:
    """`index` as runs of consecutive rows, each with its position in `index`."""
    first = 0
    for at in range(1, len(index) + 1):
        if at == len(index) or index[at] != index[at - 1] + 1 or at - first == longest:
            yield first, range(index[first], index[at - 1] + 1)
            first = at

"""What a pass read from memory that was there before it, such as a model's buffers.

A compiled kernel can fill such memory from the input and leave no sign: after an earlier call on
the same input, not even the numbers change. Only a pass on another input shows it. That pass stops
after the last such read, and is not repeated while those reads and a sample of their numbers stay
the same.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash
from torch import Tensor, nn

from knowmat.core.pytorch import storage_bytes, storage_key
from knowmat.trace.tape import Place

_LARGEST_PARAMETER = 1 << 20
_SAMPLED_BYTES = 1 << 14


class Enough(Exception):
    """Ends a second pass that has made as many reads as the first."""


class _Read(NamedTuple):
    """`literal` numbers the tensors that the pass built from Python's or NumPy's data."""

    storage: int | None
    literal: int | None
    address: int
    span: tuple[int, int]
    digest: int | Tensor
    place: Place


@dataclass(eq=False)
class Outside:
    """The reads of one pass. It raises `Enough` once it has `most` of them.

    Attributes:
        is_thorough: digest every byte that is read, as `compared` needs.
    """

    most: int | None = None
    is_thorough: bool = False
    reads: list[_Read] = field(default_factory=list)
    _storages: dict[int | None, int | None] = field(default_factory=dict)
    _frozen: list[Tensor] = field(default_factory=list)
    _alive: list[Tensor] = field(default_factory=list)
    _has_trainable: bool = False
    _literals: int = 0

    def met(self, tensor: Tensor, is_literal: bool) -> None:
        """A tensor that no recorded operation made."""
        if isinstance(tensor, nn.Parameter):
            self._has_trainable |= tensor.requires_grad
            if not tensor.requires_grad and tensor.nbytes <= _LARGEST_PARAMETER:
                self._frozen.append(tensor)
        elif not is_literal:
            self._storages[storage_key(tensor)] = None
        elif tensor.ndim or not tensor.untyped_storage().resizable():  # It is no mere number.
            self._storages[storage_key(tensor)] = self._literals
            self._literals += 1

    def reading(self, name: str, tensors: list[Tensor]) -> None:
        """Before an operation runs on these. Integers are decisions, which are constants."""
        for tensor in tensors[:1] if "batch_norm" in name else tensors:
            key = storage_key(tensor)
            is_real = tensor.is_floating_point() or tensor.is_complex()
            if key in self._storages and is_real and tensor.numel():
                where = key, self._storages[key], tensor.data_ptr(), _span(tensor)
                digest = _digest(tensor, self.is_thorough)
                self.reads.append(_Read(*where, digest, Place.here(name)))
                if self.is_thorough:  # Another pass must not get this address for other numbers.
                    self._alive.append(storage_bytes(tensor))
        if self.most is not None and len(self.reads) >= self.most:
            raise Enough

    def release(self, tensor: Tensor) -> bool:
        """An operation wrote into it. Returns whether it had been watched until now."""
        return self._storages.pop(storage_key(tensor), -1) != -1

    def frozen(self) -> list[int]:
        """The digests of frozen parameters among trainable ones, which may serve as buffers."""
        return [int(_digest(t, True)) for t in self._frozen] if self._has_trainable else []

    def key(self, arguments: Container[int | None]) -> int | None:
        """What passes share that need one check, if any. The model's `arguments` may differ."""
        structure = [(read.place.operation, read.place.line) for read in self.reads]
        numbers = [int(read.digest) for read in self.reads if read.storage not in arguments]
        parts = *structure, *numbers, *self.frozen()
        return hash(parts) if parts else None

    def compared(self, other: "Outside", branched: bool) -> tuple[Place | None, bool]:
        """The first read that got other numbers in `other`, and whether that made every read."""
        ours, theirs = self._named(branched), other._named(branched)
        both = [(read, theirs[name]) for name, read in ours.items() if name in theirs]
        changed = (one.place for one, two in both if int(one.digest) != int(two.digest))
        return next(changed, None), len(both) == len(ours)

    def _named(self, branched: bool) -> dict[object, _Read]:
        """Literals are matched by their order, unless the input may have chosen them."""
        named: dict[object, _Read] = {}
        counts: Counter[object] = Counter()
        for read in self.reads:
            name = read.address if branched or read.literal is None else read.literal, read.span
            counts[name] += 1
            named[name, counts[name]] = read
        return named


def _span(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that the tensor views, and the end."""
    first, size = int(tensor.storage_offset()), tensor.element_size()
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * size, (first + last + 1) * size


def _digest(tensor: Tensor, is_thorough: bool) -> int | Tensor:
    """On an accelerator it stays a tensor, so that the pass need not wait for it."""
    data = storage_bytes(tensor)[slice(*_span(tensor))]
    if not is_thorough:  # An odd step visits every byte of a number in turn.
        data = data[:: len(data) // _SAMPLED_BYTES | 1].contiguous()
    return xxhash.xxh3_64_intdigest(data.numpy().data) if data.is_cpu else data.sum()

"""Signs that part of a pass ran out of the recorder's sight, and the numbers that could come of it.

Row sums cannot see such a part: its result passes for a constant, and lands in the bias column. A
result can come back only in a tensor that no operation made, in memory that changed with no
operation, or in a Python number. If there is a sign of any, a pass on another input settles whether
those numbers follow the input. Memory that was there before the pass can change with no sign, which
is the job of `outside.py`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core.pytorch import storage_bytes, storage_key
from knowmat.trace.outside import Outside
from knowmat.trace.tape import Place

UNFILLED = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
# So that a buffer which every step writes to, or a copy of a weight, does not slow a pass down.
_MOST_CHECKS = 16
_LARGEST_COPY = 1 << 20


@dataclass(eq=False)
class Unseen:
    """What one pass shows of that.

    Attributes:
        let_out: where numbers that follow the input were first printed, or lay in shared memory.
        kept: the real tensors, other than parameters, that were there before the pass.
    """

    let_out: Place | None = None
    kept: dict[int | None, Tensor] = field(default_factory=dict)
    outside: Outside = field(default_factory=Outside)
    _literals: dict[int | None, Tensor] = field(default_factory=dict)
    _scalars: list[float] = field(default_factory=list)
    _handed_out: set[int | None] = field(default_factory=set)
    _watched: dict[int | None, tuple[Tensor, int]] = field(default_factory=dict)
    _checks: list[tuple[Tensor, Tensor, Place]] = field(default_factory=list)

    def met(self, tensor: Tensor, name: str) -> None:
        """A tensor that no recorded operation made."""
        self.outside.met(tensor, name.startswith("lift_fresh"))
        if tensor.is_floating_point() and not isinstance(tensor, nn.Parameter):
            if name.startswith("lift_fresh"):
                self._literals[storage_key(tensor)] = tensor.detach()
            elif "batch_norm" not in name:
                self.kept[storage_key(tensor)] = tensor.detach()

    def hand_out(self, tensor: Tensor, name: str, varies: bool) -> None:
        """Its memory, or its numbers as text, reach Python."""
        self._handed_out.add(storage_key(tensor))
        if varies:
            self.let_out = self.let_out or Place.here(name)

    def reading(self, name: str, tensors: list[Tensor], arguments: Iterable[Any] = ()) -> None:
        """Before an operation runs on these."""
        self.outside.reading(name, tensors)
        for tensor in tensors:
            key = storage_key(tensor)
            if key in self._watched:
                expected, checks = self._watched.pop(key)
                self._checks.append((expected, _checksum(tensor), Place.here(name)))
                if checks < _MOST_CHECKS:
                    self._watched[key] = self._checks[-1][1], checks + 1
        if self.let_out:
            self._scalars += [number for number in arguments if isinstance(number, float)]

    def made(self, tensor: Tensor, name: str, is_copy: bool) -> None:
        """A new constant. `is_copy` if it was made from other tensors."""
        if tensor.is_floating_point() and (key := storage_key(tensor)) and tensor.numel():
            if name in UNFILLED:  # It may hold what the same kernel wrote there last time.
                storage_bytes(tensor).zero_()
            if not is_copy or tensor.nbytes <= _LARGEST_COPY:
                self._watched[key] = _checksum(tensor), 0

    def wrote(self, tensor: Tensor, name: str, varies: bool) -> None:
        """An operation wrote into a tensor that was there already."""
        key = storage_key(tensor)
        if key in self._watched:
            self._watched[key] = _checksum(tensor), self._watched[key][1]
        elif self.outside.release(tensor) and tensor.is_floating_point():
            self._watched[key] = _checksum(tensor), 0
        if varies:
            is_shared = self._literals.pop(key, None) is not None or key in self._handed_out
            if is_shared or key in self.kept:
                self.hand_out(tensor, name, varies)

    def changes(self) -> dict[Place, int]:
        """Where a constant was read that had changed with no operation, and its checksum."""
        if not self._checks:
            return {}
        device = self._checks[0][0].device
        sums = torch.stack([t.to(device) for check in self._checks for t in check[:2]]).tolist()
        found = zip(self._checks, sums[::2], sums[1::2], strict=True)
        return {check[2]: now for check, before, now in found if now != before}

    @property
    def place(self) -> Place | None:
        return self.let_out or next(iter(self.changes()), None)

    def numbers(self, kept: Iterable[Tensor]) -> list[float]:
        """What could have come back, here and in the `kept` tensors of this pass or of another."""
        outside = [*kept, *(self._literals.values() if self.let_out else ())]
        sums = [int(_checksum(tensor)) for tensor in outside]
        return [
            *self.changes().values(),
            *sums,
            *(number for number in self._scalars if not math.isnan(number)),
        ]


def _checksum(tensor: Tensor) -> Tensor:
    data = storage_bytes(tensor)
    return (data if len(data) % 4 else data.view(torch.int32)).sum()

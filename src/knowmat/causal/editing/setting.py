"""What a part is set to: a value, or its mean over some inputs, where a mask says."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.core.errors import InvalidInput

_PADDINGS_WEIGHT = 1e-20  # It counts only at positions where all inputs have padding.

Key = tuple[str, int]
"""A part's name, and how often it has come before in the run, as a head does in chunks."""


@dataclass(eq=False)
class Means:
    """Each part's mean over several runs.

    Attributes:
        real: (1, positions), which of this run's are no padding.
    """

    real: Tensor | None = None
    _sums: dict[Key, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _held: list[tuple[str, Tensor]] = field(default_factory=list)

    def start_run(self) -> Callable[[str, Tensor], Tensor]:
        """What is to see each part. A run counts only if it ends."""
        self._held.clear()

        def hold(name: str, tensor: Tensor) -> Tensor:
            self._held.append((name, tensor.detach().clone()))
            return tensor

        return hold

    def end_run(self) -> None:
        seen: Counter[str] = Counter()
        for name, tensor in self._held:
            self._add((name, seen[name]), tensor)
            seen[name] += 1

    def _add(self, key: Key, tensor: Tensor) -> None:
        numbers = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        weights = numbers.new_ones(())
        if self.real is not None:
            shape = tensor.shape[: min(2, tensor.ndim - 1)]  # The batch may be left out, or second.
            if shape.numel() == self.real.numel() and self.real.numel() in shape:
                weights = self.real.to(numbers).clamp(min=_PADDINGS_WEIGHT)
                weights = weights.view(*shape, *(1,) * (tensor.ndim - len(shape)))
        total, count = self._sums.get(key, (torch.zeros_like(numbers), numbers.new_zeros(())))
        if total.shape != numbers.shape:
            raise InvalidInput(
                f"{key[0]} has shape {tuple(total.shape)} at one input of source and "
                f"{tuple(numbers.shape)} at another, so they have no mean. Give inputs of one "
                "length, or pad them and pass the mask."
            )
        self._sums[key] = total + numbers * weights, count + weights

    def found(self) -> dict[Key, Tensor]:
        return {key: total / count for key, (total, count) in self._sums.items()}


class Setting:
    """Sets the parts during one run.

    Args:
        values: one for all parts, or each part's own.
        grows: the run writes token by token. What is given for the prompt's positions then holds
            for those alone.
    """

    def __init__(
        self, values: Tensor | dict[Key, Tensor], where: Tensor | None, grows: bool
    ) -> None:
        self._values, self._where, self._grows = values, where, grows
        self._seen: Counter[str] = Counter()
        self._first_shapes: dict[str, torch.Size] = {}

    def start_again(self) -> None:
        self._seen.clear()

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        value = self._value(name).to(tensor.device, tensor.dtype)
        where = tensor.new_ones((), dtype=torch.bool) if self._where is None else self._where
        where = where.to(tensor.device)
        is_given = isinstance(self._values, Tensor)
        if self._grows and (first := self._first_shapes.get(name)) is not None:
            if not is_given:  # It has positions, even if only one.
                if tensor.numel() <= first.numel():
                    return tensor
                value = value.expand(first)
            value, where = torch.broadcast_tensors(value, where)
            lengths = list(zip(value.shape[::-1], tensor.shape[::-1], strict=False))
            if any(own > 1 and own > length for own, length in lengths):
                return tensor  # The prompt is in a cache, and these positions are new.
            ends = [
                n
                for own, length in lengths
                for n in (0, (length - own) * (own > 1 or not is_given))
            ]
            value, where = F.pad(value, ends), F.pad(where, ends)
        _check_fit("value" if is_given else "What it holds at source", value, name, tensor)
        _check_fit("where", where, name, tensor)
        self._first_shapes.setdefault(name, tensor.shape)
        return value.where(where, tensor)

    def _value(self, name: str) -> Tensor:
        if isinstance(self._values, Tensor):
            return self._values
        key = name, self._seen[name]
        self._seen[name] += 1
        if key not in self._values:
            raise InvalidInput(
                f"The model does not come to {name} at source, so it holds nothing there. Give a "
                "source that takes the input's branches."
            )
        return self._values[key]


def _check_fit(what: str, given: Tensor, name: str, part: Tensor) -> None:
    lengths = zip(given.shape[::-1], part.shape[::-1], strict=False)
    if given.ndim > part.ndim or any(own not in (1, length) for own, length in lengths):
        raise InvalidInput(
            f"{name} has shape {tuple(part.shape)}. {what} has {tuple(given.shape)}, which does "
            "not broadcast to that. Texts must have equally many tokens, and be read in one "
            "piece. A mask of positions needs a last axis of length 1, as in mask[:, None]."
        )

"""Masks, indices and ids. With a baseline they are values like any other, since they can change.

An operation reads such a value as a number, as a sum or a cast does, or as a choice among its other
arguments. The rules take a choice for a constant, and `choices.py` adds what its change does.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from knowmat.trace.rules.base import RULES
from knowmat.trace.tape import Call, Tape, Value, substituted

_CHOICES = {
    "condition", "mask", "index", "indices", "offsets", "offs", "lengths", "target", "pivots",
}  # fmt: skip


def is_discrete(value: Value) -> bool:
    return value.held is not None and not value.held.is_floating_point()


def discrete_change(ours: Value, theirs: Value) -> Tensor:
    """Exact, also for ids that are too large for a float."""
    return ours.tensor.long() - theirs.tensor.long()


def set_choices_apart(tape: Tape, dtype: torch.dtype) -> None:
    """Give each call constants in place of its choices. All other integers count as `dtype`."""
    for call in tape.calls:
        if call.frozen is None and any(v.varying and is_discrete(v) for v in call.values):
            _set_apart(call, dtype)
    for call in tape.calls:
        for out in call.outputs:
            if out.varying and is_discrete(out):
                out.dtype = dtype


def read_as_numbers(tape: Tape) -> set[Value]:
    """The discrete values whose size matters. The others are mere labels, as ids are."""
    found: set[Value] = set()
    for call in reversed(tape.calls):
        if any(out in found or not is_discrete(out) for out in call.outputs):
            found.update(filter(is_discrete, call.varying))
    return found


def as_choice(call: Call, value: Value) -> Value:
    """A constant with the value's numbers, which the call notes among its `choices`."""
    constant = Value(value.shape, value.tensor.dtype, False, held=value.tensor)
    call.choices[constant] = value
    return constant


def _set_apart(call: Call, dtype: torch.dtype) -> None:
    reads_numbers = call.pointwise or call.name in RULES or all(map(is_discrete, call.outputs))

    def taken(is_choice: bool, value: Value) -> Value:
        if not is_discrete(value):
            return value
        if is_choice:
            return as_choice(call, value) if value.varying else value
        return value if value.varying else replace(value, dtype=dtype)

    args: dict[str, Any] = {}
    for key, item in call.args.items():
        args |= substituted(
            {key: item}, Value, partial(taken, key in _CHOICES or not reads_numbers)
        )
    call.take(args | ({"dtype": None} if call.name == "cumsum" else {}))

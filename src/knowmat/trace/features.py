"""Penultimate features, found on the tape."""

from functools import partial

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.core.outputs import Model
from knowmat.trace.batching import Pass, in_passes
from knowmat.trace.record import record
from knowmat.trace.rules.base import is_linear
from knowmat.trace.tape import Call, Value

_WEIGHT_LAYERS = {
    "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "convolution", "_convolution",
}  # fmt: skip
_NUMBERS_AT_ONCE = 1 << 20


def penultimate(model: Model, batch: Tensor) -> Tensor:
    """(N, p), several samples to a pass wherever that gives what one to a pass would."""
    run = partial(_last_weight_input, model)
    rows: list[Tensor] = []

    def keep(found: Pass, part: slice) -> None:
        rows.extend(found.output.reshape(part.stop - part.start, -1))

    in_passes(batch, _NUMBERS_AT_ONCE // batch[0].numel(), run(batch[:1]), run, keep)
    if len({len(row) for row in rows}) > 1:
        raise UnsupportedOperation(
            "The model's last weight layer differs from sample to sample, so their features do "
            "not stack. Call features on one sample at a time."
        )
    return torch.stack(rows)


def _last_weight_input(model: Model, x: Tensor) -> Pass:
    """What enters the last weight layers that feed the output, side by side."""
    tape = record(model, x, hold=_WEIGHT_LAYERS, batched=True)
    last = _weight_inputs(tape.calls, tape.output)
    if not last:
        raise UnsupportedOperation(
            "The model has no linear or convolutional layer between its input and its output, so "
            "it has no penultimate features. Use its output itself."
        )
    kept: list[Value] = []
    for value in reversed(last):
        # An adapter's inner layer reads a linear function of what the head reads.
        earlier = _weight_inputs(tape.calls, value, linear=True) if len(last) > 1 else []
        is_adapter = bool(earlier) and all(_is_among(other, last) for other in earlier)
        if not is_adapter and not _is_among(value, kept):
            kept.append(value)
    samples = len(x) if tape.apart else 1
    found = torch.cat([value.tensor.reshape(samples, -1) for value in kept], 1)
    return Pass(found, torch.finfo(found.dtype).eps, tape.branched, tape.apart)


def _weight_inputs(calls: list[Call], end: Value, linear: bool = False) -> list[Value]:
    """The inputs of the last weight layers before `end`, last first.

    If `linear`, there are none unless `end` is a linear function of them.
    """
    needed, found = {end}, []
    for call in reversed(calls):
        if needed.isdisjoint(call.outputs):
            continue
        if call.name in _WEIGHT_LAYERS:
            factors = call.values[:2] if "conv" in call.name else call.values[-2:]
            if len(varying := [value for value in factors if value.varying]) == 1:
                found += varying
                continue
        if linear and call.frozen is None and not is_linear(call.name):
            return []
        needed.update(call.varying)
    return found


def _is_among(value: Value, others: list[Value]) -> bool:
    return any(value.tensor.flatten().equal(other.tensor.flatten()) for other in others)

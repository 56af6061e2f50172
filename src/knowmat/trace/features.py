"""Penultimate features, found on the tape."""

from functools import partial

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation, warn
from knowmat.core.outputs import Model
from knowmat.trace.batching import Pass, in_passes
from knowmat.trace.record import record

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
    """What enters the last weight layer that feeds the output."""
    tape = record(model, x, hold=_WEIGHT_LAYERS, batched=True)
    needed, last = {tape.output}, []
    for call in reversed(tape.calls):
        if needed.isdisjoint(call.outputs):
            continue
        if call.name in _WEIGHT_LAYERS:
            factors = call.values[:2] if "conv" in call.name else call.values[-2:]
            if len(varying := [value for value in factors if value.varying]) == 1:
                last.append((call.place, varying[0].tensor))
                continue
        needed.update(call.varying)
    if not last:
        raise UnsupportedOperation(
            "The model has no linear or convolutional layer between its input and its output, so "
            "it has no penultimate features. Use its output itself."
        )
    (place, found), *others = last
    if not all(found.flatten().equal(other.flatten()) for _, other in others):
        warn(
            f"Several weight layers feed the output, from different inputs. The features are the "
            f"input of the one that ran last, {place}. If that is a side branch or an adapter, "
            "merge it into the main layer, or take the features from the model yourself."
        )
    return Pass(found.clone(), torch.finfo(found.dtype).eps, tape.branched, tape.apart)

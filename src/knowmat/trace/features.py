"""Penultimate features, found on the tape."""

from torch import Tensor

from knowmat._errors import UnsupportedOperation
from knowmat.trace.record import Model, record

_WEIGHT_LAYERS = {
    "mm",
    "bmm",
    "mv",
    "dot",
    "addmm",
    "baddbmm",
    "addmv",
    "convolution",
    "_convolution",
}


def last_weight_input(model: Model, x: Tensor) -> tuple[Tensor, bool]:
    """What enters the last weight layer that feeds the output; and whether the model branched."""
    tape = record(model, x, hold=_WEIGHT_LAYERS)
    needed = {tape.output}
    for call in reversed(tape.calls):
        if needed.isdisjoint(call.outputs):
            continue
        if call.name in _WEIGHT_LAYERS:
            factors = call.values[:2] if "conv" in call.name else call.values[-2:]
            if len(varying := [value for value in factors if value.varying]) == 1:
                return varying[0].tensor.clone(), tape.branched
        needed.update(call.varying)
    raise UnsupportedOperation(
        "The model has no linear or convolutional layer between its input and its output, so it "
        "has no penultimate features. Use its output itself."
    )

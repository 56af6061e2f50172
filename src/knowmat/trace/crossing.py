"""A pass that crosses devices, brought to the input's. Large weights stay where they are."""

from dataclasses import replace

import torch
from torch import Tensor

from knowmat.quiver import Arrow, Gather, Scale
from knowmat.trace.tape import Tape

_WEIGHT_LAYERS = {"mm", "addmm", "bmm", "convolution", "_convolution"}


def bring_to(tape: Tape, device: torch.device) -> None:
    """A weight layer's arrow sends each stack to its weights, and brings the result back."""
    tape.output.held = tape.output.tensor.to(device)
    for call in tape.calls:
        is_weight_layer = call.name in _WEIGHT_LAYERS and len(call.varying) == 1
        for value in (*call.values, *call.outputs):
            stays = is_weight_layer and not value.varying and len(value.shape) > 1
            if value.held is not None and not stays and value is not call.args.get("lengths"):
                value.held = value.held.to(device)
        call.args |= {key: t.to(device) for key, t in call.args.items() if isinstance(t, Tensor)}
        if form := call.frozen:
            terms = [(value, [_moved(a, device) for a in path]) for value, path in form.terms]
            bias = None if form.bias is None else form.bias.to(device)
            call.frozen = replace(form, terms=terms, bias=bias)


def _moved(arrow: Arrow, device: torch.device) -> Arrow:
    if isinstance(arrow, Gather):
        return replace(arrow, index=arrow.index.to(device))
    return replace(arrow, factor=arrow.factor.to(device)) if isinstance(arrow, Scale) else arrow

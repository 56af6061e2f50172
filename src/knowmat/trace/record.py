"""Run a model once under the recorder, and leave it as it was found."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from knowmat.core import pytorch
from knowmat.core.errors import InvalidInput, KnowmatError, UnsupportedOperation
from knowmat.core.outputs import Model, logits_of
from knowmat.trace.guards import Guard
from knowmat.trace.marks import Marker
from knowmat.trace.modules import call_model, watching
from knowmat.trace.recorder import Recorder
from knowmat.trace.tape import Tape, Value


def record(
    model: Model,
    x: Tensor,
    *,
    tangent: bool = False,
    hold: Container[str] = (),
    differentiable: bool = False,
    end: int | None = None,
) -> Tape:
    """The tape of `model(x)`.

    Args:
        hold: operations whose activations are kept, whether or not their rules need them.
        differentiable: keep the autograd history of the constants.
        end: the number of a mark, to take as the output in place of what the model returns.
    """
    recorder = Recorder(tangent, hold, differentiable)
    tape, unrecorded = _record(model, x, recorder, differentiable, end)
    if unrecorded:
        # Made during the pass, but out of sight. They are harmless only if the input did not
        # shape them, which a pass on another input shows.
        moved = x.detach() * 0.75 + 0.125 * torch.arange(x.numel()).to(x).view(x.shape).cos()
        _, again = _record(model, moved, Recorder(tangent, (), False), False)
        if len(again) != len(unrecorded) or not all(map(torch.equal, unrecorded, again)):
            raise UnsupportedOperation(
                "Part of the forward pass runs where it cannot be recorded (in another thread, "
                "through DLPack, or in a compiled extension), and its result depends on the "
                "input; or the model carries state from call to call. Run such code in the calling "
                "thread with tensor operations, or give it a rule with knowmat.register_rule. Pass "
                "state, such as a key-value cache, as copy.deepcopy(cache) inside the lambda."
            )
    return tape


def _record(
    model: Model, x: Tensor, recorder: Recorder, grad: bool, end: int | None = None
) -> tuple[Tape, list[Tensor]]:
    memory = recorder.memory
    marker = Marker(memory, end)
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        pytorch.full_precision(x.device),
    ):
        # A copy, since the model may write to its input.
        given = x.detach().as_subclass(Tensor).clone()
        source = Value(tuple(x.shape), x.dtype, True)
        memory.write(given, source)
        try:
            with watching(marker):
                output = logits_of(_run_model(model, given, recorder))
            memory.meet(output)
            result = marker.kept or memory.read(output, hold=True)
            result.held = result.tensor.clone()
            del output
        finally:
            memory.restore()
    tape = Tape(
        input=source,
        output=result,
        calls=recorder.calls,
        weights=memory.weights,
        branched=recorder.branched,
        decisions=recorder.decisions,
        marks=marker.marks,
    )
    return tape, memory.unrecorded_tensors()


def _run_model(model: Model, x: Tensor, recorder: Recorder) -> Any:
    try:
        with _attributes_kept(model), pytorch.eager(), Guard(recorder), recorder:
            output = call_model(model, x)
    except Exception as error:
        if recorder.error is not None and recorder.error is not error:
            raise recorder.error from None
        if not isinstance(error, KnowmatError):
            _explain(error, model, x)
        raise
    if recorder.error is not None:
        raise recorder.error
    return output


@contextmanager
def _attributes_kept(model: Model) -> Iterator[None]:
    """Undo assignments such as `self.state = ...`, and caches filled with gradients off."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if any(isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in modules):
        raise InvalidInput("The model has lazy layers with no weights yet. Run it once first.")
    tables = [table for m in modules for table in (vars(m), vars(m).get("_buffers"))]
    saved = [(table, dict(table)) for table in tables if isinstance(table, dict)]
    try:
        yield
    finally:
        for table, before in saved:
            table.update(before)
            for added in table.keys() - before.keys():
                del table[added]


def _explain(error: Exception, model: Model, x: Tensor) -> None:
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    if weight is not None and (weight.dtype, weight.device) != (x.dtype, x.device):
        raise InvalidInput(
            f"The model failed on an input that is {x.dtype} on {x.device}, while its weights are "
            f"{weight.dtype} on {weight.device}: {error}. Convert the input with "
            f"x.to('{weight.device}', {weight.dtype})."
        ) from error
    error.add_note(f"Raised by the model itself, on an input of shape {tuple(x.shape)}.")

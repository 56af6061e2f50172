"""Run a model once under the recorder, and leave it as it was found."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from knowmat.core import pytorch
from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.interrupts import leaves_as_found, undone
from knowmat.core.outputs import Model, logits_of
from knowmat.trace.guards import Guard
from knowmat.trace.marks import Marker
from knowmat.trace.modules import Watch, call_model
from knowmat.trace.recorder import Recorder
from knowmat.trace.samples import Samples
from knowmat.trace.tape import Tape, Value, leaves
from knowmat.trace.unseen import Unseen


class OnePass(NamedTuple):
    """A tape, and what shows whether it is the whole pass.

    Attributes:
        unrecorded: the tensors that no operation made, and that did not outlive the pass.
        arguments: the storages of the model's arguments.
        attributes: those of each module that ran.
    """

    tape: Tape
    unseen: Unseen
    unrecorded: list[Tensor]
    arguments: set[int | None]
    attributes: list[dict[str, Any]]


def one_pass(
    model: Model,
    x: Tensor,
    recorder: Recorder,
    end: int | None = None,
    aliased: Container[int] = (),
    batched: bool = False,
    hooks: bool = True,
) -> OnePass:
    """The arguments are those of `record`. Without `hooks`, each module runs only its `forward`."""
    memory = recorder.memory
    marker = Marker(memory, end, aliased)
    watch = Watch(marker, hooks)
    _save_attributes(model, marker)

    @leaves_as_found  # The modes must be gone before the model is put back.
    def run() -> tuple[Value, bool]:
        watch.start()
        output = logits_of(_run_model(model, given, recorder))
        if type(output) is not Tensor:
            output = output.as_subclass(Tensor)
        memory.meet(output)
        memory.unseen.reading("return", [output])
        apart = recorder.samples is not None and recorder.samples.are_in_order(output)
        result = marker.kept or memory.read(output, hold=True)
        result.held = result.tensor.clone()
        return result, apart

    def undo() -> None:
        watch.stop()
        if recorder.scribe is not None:
            recorder.scribe.finish(marker.assigned())
        _restore_attributes(marker)
        memory.restore()
        pytorch.use_cudnn(cudnn)

    cudnn = torch.backends.cudnn.enabled
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(recorder.differentiable),
        pytorch.full_precision(x.device),
    ):
        # A copy, since the model may write to its input.
        given = x.detach().as_subclass(Tensor).clone()
        source = Value(tuple(x.shape), x.dtype, True)
        memory.write(given, source)
        if recorder.scribe is not None:
            recorder.scribe.start(given)
        recorder.samples = Samples(given) if batched else None
        result, apart = undone(run, undo)
    tape = Tape(
        input=source,
        output=result,
        calls=recorder.calls,
        weights=memory.weights,
        branched=recorder.branched,
        apart=apart,
        straight_through=recorder.straight_through,
        marks=marker.marks,
        read_by_python=recorder.read_by_python,
    )
    arguments = set(map(pytorch.storage_key, leaves(watch.arguments)))
    watch.arguments.clear()
    attributes = [before for _, before in marker.saved.values()]
    return OnePass(tape, memory.unseen, memory.unrecorded_tensors(), arguments, attributes)


def _run_model(model: Model, x: Tensor, recorder: Recorder) -> Any:
    try:
        with pytorch.eager(), Guard(recorder), recorder:
            output = call_model(model, x)
    except Exception as error:
        if recorder.error is not None and recorder.error is not error:
            raise recorder.error from None
        if "TorchScript" in str(error):  # It hides what the recorder raised, Ctrl-C included.
            said = str(error).rpartition("\nRuntimeError:")[2].strip()
            if said.startswith("KeyboardInterrupt") or (not said and recorder.failure is None):
                raise KeyboardInterrupt from None
            if not said and recorder.failure:
                error.add_note(recorder.failure)
        if not isinstance(error, KnowmatError):
            _explain(error, model, x)
        raise
    if recorder.error is not None:
        raise recorder.error
    return output


def _save_attributes(model: Model, marker: Marker) -> None:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if any(isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in modules):
        raise InvalidInput("The model has lazy layers with no weights yet. Run it once first.")
    for module in modules:
        marker.save(module)


def _restore_attributes(marker: Marker) -> None:
    """Undo assignments such as `self.state = ...`, and caches filled with gradients off."""
    for table, before in marker.saved.values():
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

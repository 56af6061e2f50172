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
from knowmat.trace.crossing import bring_to
from knowmat.trace.guards import Guard
from knowmat.trace.marks import Marker
from knowmat.trace.modules import call_model, watching
from knowmat.trace.recorder import Recorder
from knowmat.trace.samples import Samples
from knowmat.trace.tape import Tape, Value
from knowmat.trace.unseen import Unseen


def record(
    model: Model,
    x: Tensor,
    *,
    rule: str | None = None,
    hold: Container[str] = (),
    differentiable: bool = False,
    end: int | None = None,
    batched: bool = False,
) -> Tape:
    """The tape of `model(x)`.

    Args:
        rule: the one that the tape will be frozen by, if any.
        hold: operations whose activations are kept, whether or not their rules need them.
        differentiable: keep the autograd history of the constants.
        end: the number of a mark, to take as the output in place of what the model returns.
        batched: find out whether the samples along the first axis affect one another.
    """
    recorder = Recorder(rule, hold, differentiable)
    tape, unrecorded = _record(model, x, recorder, differentiable, end, batched and len(x) > 1)
    if unrecorded or recorder.memory.unseen.is_suspect():
        _settle(model, x, rule, recorder.memory.unseen, unrecorded)
        tape.apart = False
    if recorder.crosses_devices:
        bring_to(tape, x.device)
    return tape


def _settle(
    model: Model, x: Tensor, rule: str | None, unseen: Unseen, unrecorded: list[Tensor]
) -> None:
    """What came from out of sight is harmless only if a pass on another input gets the same."""
    before, second = unseen.numbers(unseen.kept.values()), Recorder(rule, (), False)
    x = x.detach().as_subclass(Tensor)
    moved = x * 0.75 + 0.125 * torch.arange(x.numel()).to(x).view(x.shape).cos()
    try:
        _, again = _record(model, moved, second, False)
    except Exception:
        if not (unrecorded or unseen.changes()):
            return  # The model takes no such input, and nothing is known to have come back.
    else:
        is_same = len(again) == len(unrecorded) and all(map(torch.equal, unrecorded, again))
        if is_same and second.memory.unseen.numbers(unseen.kept.values()) == before:
            return
    place = f" The first sign of it is {unseen.place}." if unseen.place else ""
    raise UnsupportedOperation(
        "Part of the forward pass runs where it cannot be recorded (in a compiled kernel, in "
        f"another thread, or through NumPy, DLPack or text), and its result depends on the input."
        f"{place} Write that part with tensor operations, or wrap it in an operator and give that "
        "a rule with knowmat.register_rule. Or else the model carries state from call to call, "
        "such as a key-value cache, and these two passes have changed that state. Build it again, "
        "and pass it as copy.deepcopy(cache) inside the lambda."
    )


def _record(
    model: Model,
    x: Tensor,
    recorder: Recorder,
    grad: bool,
    end: int | None = None,
    batched: bool = False,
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
        memory.unseen.computed(given)
        recorder.samples = Samples(given) if batched else None
        try:
            with _attributes_kept(model, marker), watching(marker):
                output = logits_of(_run_model(model, given, recorder)).as_subclass(Tensor)
            memory.meet(output)
            memory.unseen.reading("return", [output])
            apart = recorder.samples is not None and recorder.samples.are_in_order(output)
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
        apart=apart,
        straight_through=recorder.straight_through,
        marks=marker.marks,
    )
    return tape, memory.unrecorded_tensors()


def _run_model(model: Model, x: Tensor, recorder: Recorder) -> Any:
    try:
        with pytorch.eager(), Guard(recorder), recorder:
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
def _attributes_kept(model: Model, marker: Marker) -> Iterator[None]:
    """Undo assignments such as `self.state = ...`, and caches filled with gradients off."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if any(isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in modules):
        raise InvalidInput("The model has lazy layers with no weights yet. Run it once first.")
    for module in modules:
        marker.save(module)
    cudnn = torch.backends.cudnn.enabled
    try:
        yield
    finally:
        if torch.backends.cudnn.enabled != cudnn:
            torch.backends.cudnn.enabled = cudnn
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

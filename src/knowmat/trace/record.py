"""Run a model once under the recorder, and leave it as it was found."""

from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from knowmat.core import pytorch
from knowmat.core.errors import InvalidInput, KnowmatError, UnsupportedOperation
from knowmat.core.interrupts import leaves_as_found, undone
from knowmat.core.outputs import Model, logits_of
from knowmat.trace import outside
from knowmat.trace.crossing import bring_to
from knowmat.trace.guards import Guard
from knowmat.trace.marks import Marker
from knowmat.trace.modules import Watch, call_model
from knowmat.trace.outside import Outside
from knowmat.trace.recorder import Recorder
from knowmat.trace.samples import Samples
from knowmat.trace.tape import Place, Tape, Value
from knowmat.trace.unseen import Unseen


@leaves_as_found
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
    first = _record(model, x, recorder, differentiable, end, batched and len(x) > 1)
    tape, unseen = first.tape, recorder.memory.unseen
    with pytorch.without_modes():
        frozen, key = unseen.outside.frozen(), None
        if unseen.outside.reads or frozen:
            key = unseen.outside.key(first.arguments)
    if first.unrecorded or unseen.place is not None:
        _settle(model, x, rule, unseen, first.unrecorded)
        tape.apart = False
    if key is not None and not outside.has_passed(key):
        _check_outside(model, x, rule, tape, unseen.outside, frozen)
        outside.note_passed(key)
    if recorder.crosses_devices:
        bring_to(tape, x.device)
    return tape


def _settle(
    model: Model, x: Tensor, rule: str | None, unseen: Unseen, unrecorded: list[Tensor]
) -> None:
    """What came from out of sight is harmless only if a pass on another input gets the same."""
    before, second = unseen.numbers(unseen.kept.values()), Recorder(rule, (), False)
    try:
        again = _record(model, _moved(x), second, False).unrecorded
    except Exception:
        if not (unrecorded or unseen.changes()):
            return  # The model takes no such input, and nothing is known to have come back.
    else:
        is_same = len(again) == len(unrecorded) and all(map(torch.equal, unrecorded, again))
        if is_same and second.memory.unseen.numbers(unseen.kept.values()) == before:
            return
    raise _out_of_sight(unseen.place)


def _check_outside(
    model: Model, x: Tensor, rule: str | None, tape: Tape, first: Outside, frozen: list[int]
) -> None:
    """Memory from before the pass must hold the same numbers in a pass on another input."""

    def rerun(given: Tensor) -> tuple[Outside, bool]:
        recorder = Recorder(rule, (), False)
        recorder.memory.unseen.outside.most = None if frozen else len(first.reads)
        with suppress(Exception):  # It has read enough, or the model takes no such input.
            _record(model, given, recorder, False)
        return recorder.memory.unseen.outside, tape.branched or recorder.branched

    # A small step keeps to the model's branch, and to the range of inputs that it accepts.
    for move in _moved, _nudged:
        second, branched = rerun(move(x))
        place, is_complete = first.compared(second, branched)
        if first.frozen() != frozen:
            raise _out_of_sight(place)
        if place is not None:  # Unless the first pass differed only by filling a cache.
            place, is_complete = rerun(x)[0].compared(second, branched)
        if place is not None:
            raise _out_of_sight(place)
        if is_complete:
            break
    if any(mark.call.module._forward_hooks for mark in tape.marks):
        rerun(x)  # So that what the user's hooks keep belongs to their own input.


def _moved(x: Tensor) -> Tensor:
    x = x.detach().as_subclass(Tensor)
    return x * 0.75 + 0.125 * torch.arange(1, x.numel() + 1).cos().to(x).view(x.shape)


def _nudged(x: Tensor) -> Tensor:
    x = x.detach().as_subclass(Tensor)
    return x * (1 - max(1e-3, 4 * torch.finfo(x.dtype).eps)) + 1e-4 * (x == 0).to(x)


def _out_of_sight(place: Place | None) -> UnsupportedOperation:
    sign = f" The first sign of it is {place}." if place else ""
    return UnsupportedOperation(
        "Part of the forward pass runs where it cannot be recorded (in a compiled kernel, in "
        f"another thread, or through NumPy, DLPack or text), and its result depends on the input."
        f"{sign} Write that part with tensor operations, or wrap it in an operator and give that "
        "a rule with knowmat.register_rule. Or else the model carries state from call to call, "
        "such as a key-value cache, and these two passes have changed that state. Build it again, "
        "and pass it as copy.deepcopy(cache) inside the lambda."
    )


class _Pass(NamedTuple):
    """A tape, the tensors that no operation made, and the storages of the model's arguments."""

    tape: Tape
    unrecorded: list[Tensor]
    arguments: set[int | None]


def _record(
    model: Model,
    x: Tensor,
    recorder: Recorder,
    grad: bool,
    end: int | None = None,
    batched: bool = False,
) -> _Pass:
    memory = recorder.memory
    marker = Marker(memory, end)
    watch = Watch(marker)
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
        _restore_attributes(marker)
        memory.restore()
        if torch.backends.cudnn.enabled != cudnn:
            torch.backends.cudnn.enabled = cudnn

    cudnn = torch.backends.cudnn.enabled
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        pytorch.full_precision(x.device),
    ):
        # A copy, since the model may write to its input.
        given = x.detach().as_subclass(Tensor).clone()
        source = Value(tuple(x.shape), x.dtype, True)
        memory.write(given, source)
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
    )
    leaves = (leaf for _, leaf in pytorch.flatten_with_paths(watch.arguments)[0])
    arguments = {pytorch.storage_key(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
    watch.arguments.clear()
    return _Pass(tape, memory.unrecorded_tensors(), arguments)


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

"""A recorded pass, checked on another input where work may have run out of sight."""

from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from knowmat.core import pytorch
from knowmat.core.errors import TooLarge, UnsupportedOperation
from knowmat.core.interrupts import leaves_as_found, undone
from knowmat.core.outputs import Model
from knowmat.trace.crossing import bring_to
from knowmat.trace.one_pass import OnePass, one_pass
from knowmat.trace.outside import Outside
from knowmat.trace.recorder import Recorder
from knowmat.trace.script.scribe import Scribe
from knowmat.trace.tape import Place, Tape, release

_passed: deque[int] = deque(maxlen=4096)


@leaves_as_found
def record(
    model: Model,
    x: Tensor,
    *,
    rule: str | None = None,
    hold: Container[str] = (),
    differentiable: bool = False,
    end: int | None = None,
    aliased: Container[int] = (),
    batched: bool = False,
    scribe: Scribe | None = None,
) -> Tape:
    """The tape of `model(x)`.

    Args:
        rule: the one that the tape will be frozen by, if any.
        hold: operations whose activations are kept, whether or not their rules need them.
        differentiable: keep the autograd history of the constants.
        end: the number of a mark, to take as the output in place of what the model returns.
        aliased: the numbers of the marks where a module's caller gets a tensor of its own.
        batched: find out whether the samples along the first axis affect one another.
        scribe: also writes the pass down, so that it can run again.
    """
    recorder = Recorder(rule, hold, differentiable, scribe)
    first = one_pass(model, x, recorder, end, aliased, batched and len(x) > 1)
    if first.unrecorded or first.unseen.place is not None:
        _leaving_no_trace(_settle, model, x, rule, first)
        first.tape.apart = False
        if scribe is not None:
            scribe.give_up("part of the pass runs where it cannot be recorded")
    with pytorch.without_modes():
        key = first.unseen.outside.key(first.arguments)
    if key is not None and key not in _passed:
        _leaving_no_trace(_check_outside, model, x, rule, first)
        _passed.append(key)
    if recorder.crosses_devices:
        bring_to(first.tape, x.device)
        if scribe is not None:
            scribe.give_up("the pass crosses devices")
    return first.tape


def _settle(model: Model, x: Tensor, rule: str | None, first: OnePass) -> None:
    """What came from out of sight is harmless only if a pass on another input gets the same."""
    unseen, unrecorded = first.unseen, first.unrecorded
    before = unseen.numbers(unseen.kept.values())
    try:
        second = one_pass(model, moved(x), Recorder(rule))
    except TooLarge:
        raise
    except Exception:  # The model takes no such input.
        is_harmless = not (unrecorded or unseen.changes())
    else:
        second.tape.release()
        again = second.unrecorded
        is_same = len(again) == len(unrecorded) and all(map(torch.equal, unrecorded, again))
        is_harmless = is_same and second.unseen.numbers(unseen.kept.values()) == before
    if not is_harmless:
        raise _out_of_sight(unseen.place)
    # The sign may come from a hook, so hooks had to run. What they keep must belong to x.
    if first.tape.has_hooks:
        one_pass(model, x, Recorder(rule)).tape.release()


def _check_outside(model: Model, x: Tensor, rule: str | None, first: OnePass) -> None:
    """Memory from before the pass must hold the same numbers in a pass on another input.

    There is no sign of harm, so hooks see none of this, and the last pass is on x.
    """
    outside = first.unseen.outside
    frozen = outside.frozen()

    def rerun(given: Tensor) -> tuple[Outside, bool]:
        recorder = Recorder(rule)
        recorder.memory.unseen.outside = Outside(None if frozen else len(outside.reads), True)
        with suppress(Exception):  # It has read enough, or the model takes no such input.
            one_pass(model, given, recorder, hooks=False)
        release(recorder.calls)
        if isinstance(recorder.error, TooLarge):
            raise recorder.error
        return recorder.memory.unseen.outside, first.tape.branched or recorder.branched

    # A small step keeps to the model's branch, and to the range of inputs that it accepts.
    for move in moved, _nudged:
        other, branched = rerun(move(x))
        has_changed = outside.frozen() != frozen
        place, is_complete = rerun(x)[0].compared(other, branched)
        if has_changed or place is not None:
            raise _out_of_sight(place)
        if is_complete:
            return


def moved(x: Tensor) -> Tensor:
    """Another input of about the same size."""
    x = x.detach().as_subclass(Tensor)
    return x * 0.75 + 0.125 * torch.arange(1, x.numel() + 1).cos().to(x).view(x.shape)


def _nudged(x: Tensor) -> Tensor:
    x = x.detach().as_subclass(Tensor)
    return x * (1 - max(1e-3, 4 * torch.finfo(x.dtype).eps)) + 1e-4 * (x == 0).to(x)


def _leaving_no_trace(
    check: Callable[..., None], model: Model, x: Tensor, rule: str | None, first: OnePass
) -> None:
    """The lists and dicts of the model's modules keep what `first` left there."""
    saved: dict[int, tuple[Any, Any]] = {}
    waiting = list(first.attributes)
    while waiting:
        if isinstance(item := waiting.pop(), list | dict) and id(item) not in saved:
            saved[id(item)] = item, list(item) if isinstance(item, list) else dict(item)
            waiting += _entries(item)

    def put_back() -> None:
        for container, before in saved.values():
            if list(map(id, _entries(container))) != list(map(id, _entries(before))):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)

    undone(partial(check, model, x, rule, first), put_back)


def _entries(container: list[Any] | dict[Any, Any]) -> list[Any]:
    return list(container if isinstance(container, list) else container.values())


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

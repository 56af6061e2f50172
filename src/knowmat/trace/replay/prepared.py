"""`PreparedModel`: a model that is recorded once for each kind of input, and then replayed."""

import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from knowmat.core import pytorch
from knowmat.core.errors import InvalidInput, KnowmatError, UnsupportedOperation, warn
from knowmat.core.fingerprint import fingerprint
from knowmat.core.given import Part, form_of
from knowmat.core.memory import free_memory, without_collections
from knowmat.core.outputs import Model, StandIn, model_behind
from knowmat.trace.baseline import Start, from_baseline
from knowmat.trace.custom import custom_rules
from knowmat.trace.freeze import trace
from knowmat.trace.joined import Joined, trace_given
from knowmat.trace.record import record
from knowmat.trace.replay.original import Original, autocast_of, changed_error, output_of
from knowmat.trace.replay.replay import Replay, inputs_of
from knowmat.trace.replay.template import Numbers, Template
from knowmat.trace.replay.weights import COPIES, Weights
from knowmat.trace.result import Trace
from knowmat.trace.script.scribe import Scribe
from knowmat.trace.tape import Tape

# Beyond these, the kind that was used longest ago is dropped, and further branches are not kept.
_MOST_KINDS, _MOST_BRANCHES = 32, 4
# What making a replay takes from a job's credit, and what a replayed and a recorded input add.
_PRICE, _REPLAYED, _RECORDED = 16, 4, 1
# Preparing costs about as much as it saves in half as many passes.
_LEAST_PASSES = 8
# For more rows of one sample, the pass is a small part of the work.
MOST_PREPARED_ROWS = 64
# A job's copies of the weights take at most this, and at most a quarter of what is free.
_JOBS_ROOM = 1 << 31
Replayed = tuple[Template, Numbers]


@dataclass(eq=False)
class _Kind:
    """Inputs that differ only in their numbers.

    Attributes:
        replays: one for each way through the model.
        lead: how many more inputs they have served than missed.
        obstacle: why they are all recorded anew.
    """

    replays: list[Replay] = field(default_factory=list)
    lead: int = 0
    obstacle: str | None = None


class PreparedModel(StandIn):
    """A model as it was when it was prepared. Made by `prepare`.

    Calling it runs the model itself, unless that has changed.
    """

    def __init__(self, model: Model, credit: float = math.inf) -> None:
        """One that a job makes for itself has a finite `credit`, and accepts a changed model.

        It makes a replay only while that is not negative. So a job whose inputs keep needing new
        ones loses little.
        """
        self.model, self._credit, self._is_for_job = model, credit, credit < math.inf
        self._kinds: dict[Hashable, _Kind] = {}
        self._original, self._weights = Original(model), Weights()
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_for_job:
            with pytorch.without_modes():
                if not self._original.has_same_weights():
                    raise changed_error()
        return self.model(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> "PreparedModel":
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidInput("A prepared model cannot be pickled. Pickle the model itself.")

    def __repr__(self) -> str:
        count = sum(len(kind.replays) for kind in self._kinds.values())
        return f"<Prepared {type(self.model).__name__}, {count} recorded>"

    def unchanged(self) -> Model:
        if not self._is_for_job and self._original.has_changed():
            raise changed_error()
        return self.model

    def trace(
        self,
        function: Model,
        x: Tensor,
        rule: str,
        batched: bool = False,
        start: Start | None = None,
    ) -> Trace:
        """As `trace`, where `function` is the model, or a `Joined` of it."""
        batched = batched and len(x) > 1
        if start is not None:
            return self._from_baseline(function, x, start, batched)
        given = _own(x)
        if (found := self._replayed(function, given, rule, batched)) is None:
            self.unchanged()
            return self._checked_again(trace(function, x, rule, batched=batched))
        template, numbers = found
        frozen = template.frozen(numbers, given, partial(trace, function, given, rule))
        return self._checked_again(_with_copies(frozen, template))

    def confirm(self) -> None:
        """Compare each replay with the model now, at an input that is made up from its example."""
        for replay in (replay for kind in self._kinds.values() for replay in kind.replays):
            function, x = replay.other_input()
            if (numbers := replay.numbers(function, x)) is not None:
                output = output_of(function, x)
                replay.is_confirmed = output is not None and replay.agrees(numbers, output)

    def _from_baseline(self, function: Model, x: Tensor, start: Start, batched: bool) -> Trace:
        templates: list[Template | None] = []

        def tape_of(function: Model, x: Tensor) -> Tape:
            found = self._replayed(function, _own(x), "secant", batched)
            templates.append(found and found[0])
            if found is not None:
                return found[0].tape(found[1])
            self.unchanged()
            return record(function, x, rule="secant", batched=batched)

        frozen = from_baseline(function, x, start, batched=batched, tape_of=tape_of)
        theirs, ours = templates
        return self._checked_again(_with_copies(frozen, ours) if ours and theirs else frozen)

    def _checked_again(self, frozen: Trace) -> Trace:
        """A second recording runs the model itself."""

        def again(**options: Any) -> Trace:
            self.unchanged()
            return self._checked_again(frozen.again(**options))

        return replace(frozen, again=again)

    def _replayed(self, function: Model, x: Tensor, rule: str, batched: bool) -> Replayed | None:
        """None if the input has to be recorded as it would be with no preparation."""
        form = function.form if isinstance(function, Joined) else ()
        key = form, form_of(x), rule, batched, autocast_of(x), tuple(custom_rules.items())
        with self._lock:
            kind = self._kinds[key] = self._kinds.pop(key, _Kind())
            if len(self._kinds) > _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]
        if kind.obstacle is not None:
            return None
        for replay in kind.replays:
            if (numbers := replay.numbers(function, x)) is not None:
                kind.lead, self._credit = kind.lead + 1, self._credit + _REPLAYED
                if replay.is_example(inputs_of(function, x)) or not replay.is_due():
                    return replay.template, numbers
                return self._compared(kind, replay, numbers, function, x)
        kind.lead, self._credit = kind.lead - bool(kind.replays), self._credit + _RECORDED
        has_room = len(kind.replays) < _MOST_BRANCHES and self._credit >= 0
        if self._is_for_job and kind.lead < -2 * _MOST_BRANCHES:
            self._give_up(kind, "its inputs take many different branches")
        elif has_room and not self._original.has_changed():
            self._credit -= _PRICE
            scribe = Scribe(inputs_of(function, x)[1:])
            if form is None:
                scribe.give_up("an argument is neither a dense tensor nor a plain setting")
            with self._lock, without_collections():
                tape = record(function, x, rule=rule, batched=batched, scribe=scribe)
                return self._added(kind, tape, scribe, rule, function, x)
        return None

    def _added(
        self, kind: _Kind, tape: Tape, scribe: Scribe, rule: str, function: Model, x: Tensor
    ) -> Replayed | None:
        """Make a replay of the pass `function(x)`, and run it there."""
        script, output = scribe.script, tape.output.tensor
        if tape.output not in script.held:
            scribe.give_up("its output does not depend on its input")
        if self._is_for_job and not _suits_a_job(tape, x.device):
            scribe.give_up("it has hooks, or is too large")
        is_finite = bool(output.isfinite().all())
        is_needed = is_finite and not (self._is_for_job and script.obstacle)
        storages = self._original.note(tape, function, x) if is_needed else []
        if script.obstacle is not None or not is_finite:
            tape.release()
            self._give_up(kind, script.obstacle)
            return None
        self._weights.copy(storages)
        template = Template(tape, script, rule, x, self._weights, fingerprint(storages))
        replay = Replay(template, function, x)
        if (numbers := replay.agreeing(function, x, output)) is None:
            self._give_up(kind, "its operations give another output when they run again")
            return None
        kind.replays.append(replay)
        return template, numbers

    def _compared(
        self, kind: _Kind, replay: Replay, numbers: Numbers, function: Model, x: Tensor
    ) -> Replayed | None:
        """The replay's numbers, once the model's own pass has been held against them."""
        output = output_of(function, x)
        if output is not None and replay.agrees(numbers, output):
            replay.is_confirmed = True
            return replay.template, numbers
        if self._original.has_changed():
            if self._is_for_job:
                self._give_up(kind, "the model has changed")
            elif replay.is_confirmed:
                return replay.template, numbers
        elif output is not None:  # Otherwise the model refuses this input, and will say why.
            if (plain := replay.agreeing(function, x, output)) is not None:
                replay.is_confirmed = True
                return replay.template, plain
            self._give_up(kind, "its output follows more than the operations that it runs")
            if replay.is_confirmed:
                raise _does_not_repeat()
        return None

    def _give_up(self, kind: _Kind, obstacle: str | None) -> None:
        if obstacle is not None:
            kind.obstacle, kind.replays = obstacle, []
            if not self._is_for_job:
                warn(
                    f"Preparing cannot make this model faster, since {obstacle}. Each input is "
                    "recorded anew, so pass the model itself."
                )


def for_job(
    model: Model, passes: int, max_memory: int | None = None, are_alike: bool = True
) -> Model:
    """The model, prepared if that pays over this many passes. A budget has no room for copies.

    Args:
        are_alike: the inputs have one shape, and are read at one position.
    """
    if passes < _LEAST_PASSES or max_memory is not None or isinstance(model, PreparedModel):
        return model
    return PreparedModel(model, 0 if are_alike else -_PRICE)


def traced(
    model: Model, x: Tensor, rule: str, batched: bool = False, start: Start | None = None
) -> Trace:
    """`trace`, for a model that may be prepared."""
    if not isinstance(model, PreparedModel):
        return trace(model, x, rule, batched=batched, start=start)
    start = start and replace(start, model=model.model)
    return model.trace(model.model, x, rule, batched, start)


def traced_given(model: Model, *arguments: Any) -> tuple[Trace, list[Part]]:
    """`trace_given`, for a model that may be prepared."""
    tracer = model.trace if isinstance(model, PreparedModel) else trace
    return trace_given(model_behind(model), *arguments, tracer=tracer)


def _with_copies(frozen: Trace, template: Template) -> Trace:
    return replace(frozen, fingerprint=template.fingerprint, packing=template.packing)


def _own(x: Tensor) -> Tensor:
    """A copy with the strides that a recorded pass gives to the model."""
    with torch.inference_mode(False):
        return x.detach().as_subclass(Tensor).clone()


def _suits_a_job(tape: Tape, device: torch.device) -> bool:
    """A replay runs no Python code, and a hook is there to be run. And the copies have to fit."""
    modules = (mark.call.module for mark in tape.marks)
    own = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    fits = COPIES * sum(map(len, tape.weights)) <= min(_JOBS_ROOM, free_memory(device) // 4)
    return fits and not (own or pytorch.has_global_hooks())


def _does_not_repeat() -> KnowmatError:
    return UnsupportedOperation(
        "At this input the model gives another output than the operations that it ran before. So "
        "it follows something that cannot be recorded, such as a counter or a compiled kernel, and "
        "earlier results of this job or prepared model may be wrong. Use knowmat.matrix on the "
        "model itself."
    )

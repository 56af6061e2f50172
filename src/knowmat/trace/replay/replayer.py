"""A model that is recorded once for each kind of input, and then replayed."""

import threading
from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from knowmat.core.fingerprint import fingerprint
from knowmat.core.given import Part, form_of
from knowmat.core.memory import without_collections
from knowmat.core.outputs import Model, StandIn, model_behind
from knowmat.trace.baseline import Start, from_baseline
from knowmat.trace.custom import custom_rules
from knowmat.trace.freeze import Freezer, trace
from knowmat.trace.joined import Joined, trace_given
from knowmat.trace.record import record
from knowmat.trace.replay.original import Original, autocast_of, output_of
from knowmat.trace.replay.replay import Replay, inputs_of
from knowmat.trace.replay.template import Held, Template
from knowmat.trace.replay.weights import Weights
from knowmat.trace.result import Trace
from knowmat.trace.script.scribe import Scribe, Script
from knowmat.trace.tape import Tape

# Beyond these, the kind that was used longest ago is dropped, and further branches are not kept.
_MOST_KINDS, _MOST_BRANCHES = 32, 4


class Replayed(NamedTuple):
    template: Template
    held: Held


@dataclass(eq=False)
class Kind:
    """Inputs that differ only in their numbers.

    Attributes:
        replays: one for each way through the model.
        lead: how many more inputs they have served than missed.
        obstacle: why they are all recorded anew.
    """

    replays: list[Replay] = field(default_factory=list)
    lead: int = 0
    obstacle: str | None = None


class Replayer(StandIn):
    """Replays an input where it can, and otherwise records it.

    Attributes:
        served: how many inputs it has replayed.
        has_failed: a replay that had served inputs has since disagreed with the unchanged model.
    """

    def __init__(self, model: Model, original: Original) -> None:
        self.model, self.served, self.has_failed = model, 0, False
        self._kinds: dict[Hashable, Kind] = {}
        self._original, self._weights = original, Weights()
        self._lock = threading.RLock()

    @abstractmethod
    def _may_add(self, kind: Kind) -> bool:
        """Whether to make a replay of an input that none served."""

    @abstractmethod
    def _obstacle_in(self, tape: Tape, x: Tensor) -> str | None:
        """Why not to replay this pass, though that may be possible."""

    @abstractmethod
    def _outlives_change(self, kind: Kind, replay: Replay) -> bool:
        """Whether it goes on serving, now that the model has changed."""

    def _give_up(self, kind: Kind, obstacle: str) -> None:
        kind.obstacle, kind.replays = obstacle, []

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
        found = self._pass(function, given, rule, batched)
        again = partial(trace, function, given, rule)
        if isinstance(found, Replayed):
            frozen = _with_copies(found.template.frozen(found.held, given, again), found.template)
        else:
            with without_collections():
                frozen = Freezer(found, rule, given).frozen(given, again)
            found.release()
        return self._checked_again(frozen)

    def _from_baseline(self, function: Model, x: Tensor, start: Start, batched: bool) -> Trace:
        templates: list[Template] = []

        def tape_of(function: Model, x: Tensor) -> Tape:
            if isinstance(found := self._pass(function, _own(x), "secant", batched), Tape):
                return found
            templates.append(found.template)
            return found.template.tape(found.held)

        frozen = from_baseline(function, x, start, batched=batched, tape_of=tape_of)
        return self._checked_again(_with_copies(frozen, templates[1]) if templates[1:] else frozen)

    def _checked_again(self, frozen: Trace) -> Trace:
        """A second recording runs the model itself."""
        record_again = frozen.again

        def again(**options: Any) -> Trace:
            self.unchanged()
            return self._checked_again(record_again(**options))

        return replace(frozen, again=again)

    def _pass(self, function: Model, x: Tensor, rule: str, batched: bool) -> Replayed | Tape:
        form = function.form if isinstance(function, Joined) else ()
        key = form, form_of(x), rule, batched, autocast_of(x), tuple(custom_rules.items())
        with self._lock:
            kind = self._kinds[key] = self._kinds.pop(key, Kind())
            if len(self._kinds) > _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]
        if not self.has_failed and (replayed := self._replayed(kind, function, x)):
            return replayed
        self.unchanged()
        recording = partial(record, function, x, rule=rule, batched=batched)
        is_open = kind.obstacle is None and not self.has_failed
        with without_collections():
            if not (is_open and self._may_add(kind) and len(kind.replays) < _MOST_BRANCHES):
                return recording()
            scribe = Scribe(inputs_of(function, x)[1:])
            if form is None:
                scribe.give_up("an argument is neither a dense tensor nor a plain setting")
            with self._lock:
                tape = recording(scribe=scribe)
                return self._added(kind, tape, scribe.script, rule, function, x) or recording()

    def _replayed(self, kind: Kind, function: Model, x: Tensor) -> Replayed | None:
        for replay in kind.replays:
            if (held := replay.run(function, x)) is not None:
                kind.lead, self.served = kind.lead + 1, self.served + 1
                if replay.is_example(inputs_of(function, x)) or not replay.is_due():
                    return Replayed(replay.template, held)
                del held[1:]  # The model's own pass needs that memory.
                if not self._passes(kind, replay, held, function, x):
                    return None
                held = replay.run(function, x)
                return None if held is None else Replayed(replay.template, held)
        kind.lead -= bool(kind.replays)
        return None

    def _added(
        self, kind: Kind, tape: Tape, script: Script, rule: str, function: Model, x: Tensor
    ) -> Replayed | Tape | None:
        """Make a replay of the pass `function(x)`, and run it. None if that spent the tape."""
        output = tape.output.tensor
        if not output.isfinite().all():
            return tape
        if obstacle := self._obstacle_in(tape, x):
            self._give_up(kind, obstacle)
            return tape
        storages = self._original.note(tape, script.assigned, function, x)
        if script.obstacle or tape.output not in script.held:
            self._give_up(kind, script.obstacle or "its output does not depend on its input")
            return tape
        self._weights.copy(storages)
        template = Template(tape, script, rule, x, self._weights, fingerprint(storages))
        replay = Replay(template, function, x)
        if (held := replay.agreeing(function, x, output)) is None:
            self._give_up(kind, "its operations give another output when they run again")
            return None
        kind.replays.append(replay)
        return Replayed(template, held)

    def _passes(self, kind: Kind, replay: Replay, held: Held, function: Model, x: Tensor) -> bool:
        """Whether the replay may serve this input, once it is held against the model's own pass."""
        output = output_of(function, x)
        if output is None or not replay.agrees(held, output):
            if self._original.has_changed():
                return self._outlives_change(kind, replay)
            if output is None:  # The model refuses this input, and will say why.
                return False
            if replay.agreeing(function, x, output) is None:
                self.has_failed |= replay.is_confirmed
                self._give_up(kind, "its output follows more than the operations that it runs")
                return False
        replay.is_confirmed = True
        return True


def traced(
    model: Model, x: Tensor, rule: str, batched: bool = False, start: Start | None = None
) -> Trace:
    """`trace`, for a model that may be prepared."""
    if not isinstance(model, Replayer):
        return trace(model, x, rule, batched=batched, start=start)
    start = start and replace(start, model=model.model)
    return model.trace(model.model, x, rule, batched, start)


def traced_given(model: Model, *arguments: Any) -> tuple[Trace, list[Part]]:
    """`trace_given`, for a model that may be prepared."""
    tracer = model.trace if isinstance(model, Replayer) else trace
    return trace_given(model_behind(model), *arguments, tracer=tracer)


def _with_copies(frozen: Trace, template: Template) -> Trace:
    return replace(frozen, fingerprint=template.fingerprint, packing=template.packing)


def _own(x: Tensor) -> Tensor:
    """A copy with the strides that a recorded pass gives to the model."""
    with torch.inference_mode(False):
        return x.detach().as_subclass(Tensor).clone()

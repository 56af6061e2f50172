"""A batch of pairs, recorded at both inputs and frozen by the secant rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from knowmat.causal.circuits.branches import branches
from knowmat.causal.circuits.pairs import Pairs
from knowmat.causal.circuits.steps import Steps, has_weights
from knowmat.causal.parts import PartName
from knowmat.core.errors import InvalidInput
from knowmat.core.outputs import Model
from knowmat.trace import rules
from knowmat.trace.assemble import layers_of
from knowmat.trace.attention import Attention, attentions
from knowmat.trace.baseline import Start, from_baseline
from knowmat.trace.joined import trace_given
from knowmat.trace.record import record
from knowmat.trace.result import Trace
from knowmat.trace.secant import Secant
from knowmat.trace.secant.pairing import routers
from knowmat.trace.tape import Mark, Place, Tape, Value

_HELD = {"add", "sub"}  # A branch's numbers would otherwise be computed again.


@dataclass(eq=False)
class Recording:
    """What a circuit needs of the two passes.

    Attributes:
        parts: the names that the user gave.
        attentions: by the vertex of their product.
        changes: clean less corrupt, for each value that may be a node. `sizes` as in `Secant`.
        starts: the numbers that a run starts from, at clean and at corrupt.
        steered: where Python's own code follows what the layers compute, if it does.
        pools: the secant may carry one sample's change to another.
    """

    parts: Sequence[PartName]
    trace: Trace = field(init=False)
    steps: Steps = field(init=False)
    marks: list[Mark] = field(init=False)
    branches: dict[str, Value] = field(init=False)
    attentions: dict[int, Attention] = field(init=False)
    changes: dict[Value, Tensor] = field(init=False)
    sizes: dict[Value, Tensor] = field(init=False)
    starts: dict[Value, tuple[Tensor, Tensor]] = field(init=False)
    steered: Place | None = None
    pools: bool = False
    _found: list[Attention] = field(default_factory=list)
    _tapes: list[Tape] = field(default_factory=list)

    def tape_of(self, aliased: frozenset[int], model: Model, x: Tensor) -> Tape:
        tape = record(model, x, rule="secant", hold=_HELD, aliased=aliased)
        self._tapes = [tape, *self._tapes[:1]]
        self.steered = self.steered or _steered(tape)
        return tape

    def wanted(self, tape: Tape) -> set[Value]:
        self.steps, self.marks = Steps(tape), tape.marks
        self._found = attentions(tape.calls, rules.roles(tape.calls))
        heads = {attention.product.outputs[0] for attention in self._found}
        layers = layers_of(tape, [], {}, {})
        self.branches = branches(tape, self.steps, layers, heads)
        sites = layers.sites_by_name.items()
        marks = [site.mark for name, site in sites if any(p.matches(name) for p in self.parts)]
        named = {tape.marks[mark].value for mark in marks}
        ours, theirs = ([tape.input, *_integers(tape)] for tape in self._tapes)
        self.starts = {a: (a.tensor, b.tensor) for a, b in zip(ours, theirs, strict=True)}
        return self.steps.keys() & {*heads, *self.branches.values(), *named}

    def frozen(self, secant: Secant, vertices: dict[Value, int]) -> None:
        self.steps.take_forms(secant.forms, secant.levels)
        self.changes, self.sizes, self.pools = secant.changes, secant.sizes, secant.pools
        outputs = ((attention.product.outputs[0], attention) for attention in self._found)
        self.attentions = {vertices[out]: found for out, found in outputs if out in vertices}
        self._tapes = []


def recorded(
    pairs: Pairs, numbers: Sequence[int], parts: Sequence[PartName], aliased: frozenset[int]
) -> Recording:
    """`aliased` is as in `record`."""
    recording = Recording(parts)
    tape_of: Callable[[Model, Tensor], Tape] = partial(recording.tape_of, aliased)

    def tracer(model: Model, x: Tensor, rule: str, start: Start) -> Trace:
        return from_baseline(model, x, start, aliased=aliased, tape_of=tape_of, reader=recording)

    function, clean, corrupt, varied = pairs.batch(numbers)
    try:
        recording.trace, _ = trace_given(
            function, clean, "secant", None, corrupt, varied, tracer=tracer
        )
    except InvalidInput as error:
        if "baseline" in str(error) and len(numbers) == 1:
            error.args = (f"{error} The baseline here is corrupt, of pair {numbers[0]}.",)
        raise
    return recording


def _integers(tape: Tape) -> list[Value]:
    return [call.outputs[0] for call in tape.calls if call.name == "integers"]


def _steered(tape: Tape) -> Place | None:
    """Looking at the input itself does no harm, since both inputs take the same branches."""
    computed: dict[Value, Place | None] = {}
    routing = routers(tape)
    for call in tape.calls:
        before = [computed[value] for value in call.varying if value in computed]
        if before or has_weights(call):
            if call.place and call.place.call in routing:
                return call.place
            computed |= dict.fromkeys(call.outputs, call.place or before[0])
    read = tape.read_by_python if tape.branched else ()
    return next((place for value, place in computed.items() if value in read), None)

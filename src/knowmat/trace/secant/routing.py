"""A module that sends rows to experts, taken as one operation.

Its own operations cannot be paired, since their shapes and their number follow the routing.
"""

from dataclasses import dataclass, replace
from itertools import groupby

from torch import Tensor

from knowmat.quiver import Arrow, Quiver
from knowmat.trace import rules
from knowmat.trace.assemble import needed_forms, quiver_of, reached_forms
from knowmat.trace.attention import attentions
from knowmat.trace.modules import ModuleCall
from knowmat.trace.rules.base import Context
from knowmat.trace.rules.products import recalled
from knowmat.trace.secant.discrete import as_choice, is_discrete
from knowmat.trace.secant.pairing import routers
from knowmat.trace.tape import Call, Frozen, Place, Tape, Value


@dataclass(frozen=True, eq=False)
class Through(Arrow):
    """The linear part of a quiver of its own."""

    quiver: Quiver

    def push(self, v: Tensor) -> Tensor:
        return self.quiver.push(v)

    def pull(self, g: Tensor) -> Tensor:
        return self.quiver.pull(g)

    @property
    def cost(self) -> int:
        return self.quiver.cost


def join_routing(tape: Tape, context: Context) -> None:
    """Put one call in place of those of each such module. Its inner layers lose their marks."""
    routing = _routing_modules(tape)
    order = {v: (n, k) for n, call in enumerate(tape.calls) for k, v in enumerate(call.outputs)}
    last_read = {value: n for n, call in enumerate(tape.calls) for value in _reads(call)}
    last_read[tape.output] = len(tape.calls)
    owners: list[ModuleCall | None] = []
    for call in reversed(tape.calls):  # A read through a view belongs to the call that makes it.
        later = owners[-1] if owners else None
        owners.append(later if call.place is None else _outermost(call.place.call, routing))
    calls: list[Call] = []
    for owner, group in groupby(zip(reversed(owners), tape.calls, strict=True), lambda p: p[0]):
        steps = [call for _, call in group]
        if owner is None:
            calls += steps
            continue
        made, end = [out for step in steps for out in step.outputs], order[steps[-1].outputs[0]][0]
        read = {value for step in steps for value in _reads(step)}.difference(made)
        inputs = sorted(read, key=lambda value: order.get(value, (-1, 0)))
        joined = Call("routing", {}, Place("routing", owner, ""), steps=steps)
        joined.take({"inputs": [as_choice(joined, v) if is_discrete(v) else v for v in inputs]})
        joined.outputs = [out for out in made if out.varying and last_read.get(out, 0) > end]
        for out in joined.outputs:
            out.held, out.call = out.held if is_discrete(out) else recalled(out, context), joined
        calls.append(joined)
    tape.calls[:] = calls
    tape.hidden = {mark.call for mark in tape.marks if _outermost(mark.call.parent, routing)}


def routed_tangent(call: Call, out: Value, context: Context) -> Frozen:
    """The tangent of a call that `join_routing` made, with no bias."""

    def freeze(step: Call, value: Value) -> Frozen:
        if is_discrete(value) or not (step.varying or step.frozen):
            return Frozen([])
        if rules.is_masked(step.name):
            step.args["on"] = value.tensor > 0
        return replace(rules.freeze(step, value, context), bias=None)

    forms = needed_forms(call.steps, out, freeze)
    quivers = (quiver_of(v, out, reached_forms(forms, v, out), context)[0] for v in call.varying)
    pairs = zip(call.varying, quivers, strict=True)
    return Frozen([(v, [Through(v.shape, out.shape, quiver)]) for v, quiver in pairs])


def _routing_modules(tape: Tape) -> set[ModuleCall | None]:
    """Never the whole model, nor a module that holds attention: its tangents would say little."""
    found = routers(tape)
    for attention in attentions(tape.calls, rules.roles(tape.calls)):
        place = attention.product.place
        found.difference_update(_outwards(place.call if place else None))
    return {call for call in found if call and call.parent and call.module is not call.root}


def _outermost(call: ModuleCall | None, among: set[ModuleCall | None]) -> ModuleCall | None:
    return next((outer for outer in _outwards(call)[::-1] if outer in among), None)


def _outwards(call: ModuleCall | None) -> list[ModuleCall]:
    return [] if call is None else [call, *_outwards(call.parent)]


def _reads(call: Call) -> list[Value]:
    return [*call.varying, *call.choices.values()]

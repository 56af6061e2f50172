"""A module that sends rows to experts, taken as one operation.

Its own operations cannot be paired, since their shapes and their number follow the routing.
"""

from dataclasses import dataclass, replace
from itertools import groupby

from torch import Tensor

from knowmat.quiver import Arrow, Quiver
from knowmat.trace import rules
from knowmat.trace.assemble import needed_forms, quiver_of
from knowmat.trace.modules import ModuleCall
from knowmat.trace.rules.base import Context
from knowmat.trace.rules.products import recalled
from knowmat.trace.tape import Call, Frozen, Place, Tape, Term, Value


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
    order = {out: n for n, call in enumerate(tape.calls) for out in call.outputs}
    last_read = {value: n for n, call in enumerate(tape.calls) for value in call.varying}
    last_read[tape.output] = len(tape.calls)
    owners: list[ModuleCall | None] = []
    for call in reversed(tape.calls):  # A read through a view belongs to the call that makes it.
        later = owners[-1] if owners else None
        owners.append(later if call.place is None else _router(call.place.call, tape))
    calls: list[Call] = []
    for owner, group in groupby(zip(reversed(owners), tape.calls, strict=True), lambda p: p[0]):
        steps = [call for _, call in group]
        if owner is None:
            calls += steps
            continue
        made, end = [out for step in steps for out in step.outputs], order[steps[-1].outputs[0]]
        read = {value for step in steps for value in step.varying}.difference(made)
        inputs = sorted(read, key=lambda value: order.get(value, -1))
        joined = Call("routing", {"inputs": inputs}, Place("routing", owner, ""), steps=steps)
        joined.outputs = [out for out in made if out.varying and last_read.get(out, 0) > end]
        for out in joined.outputs:
            out.held, out.call = recalled(out, context), joined
        calls += [joined] if joined.outputs else []
    tape.calls[:] = calls
    tape.hidden = {mark.call for mark in tape.marks if _router(mark.call.parent, tape)}


def routed_tangent(call: Call, out: Value, context: Context) -> Frozen:
    """The tangent of a call that `join_routing` made, with no bias."""

    def freeze(step: Call, value: Value) -> Frozen:
        if rules.is_masked(step.name):
            step.args["on"] = value.tensor > 0
        return replace(rules.freeze(step, value, context), bias=None)

    forms = needed_forms(call.steps, out, freeze)
    terms: list[Term] = []
    for source in call.varying:
        reached, own = {source}, []
        for step, value, form in forms:
            if kept := [term for term in form.terms if term[0] in reached]:
                reached.add(value)
                own.append((step, value, replace(form, terms=kept)))
        if out in reached:
            quiver = quiver_of(source, out, own, context)[0]
            terms.append((source, [Through(source.shape, out.shape, quiver)]))
    return Frozen(terms)


def _router(call: ModuleCall | None, tape: Tape) -> ModuleCall | None:
    """The outermost module call that routes, from this one outwards. Never the whole model."""
    found = None
    while call is not None and call.parent is not None and call.module is not call.root:
        found, call = call if call in tape.routing else found, call.parent
    return found

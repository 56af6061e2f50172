"""From a tape to a quiver, walking back from the output.

Only values that a frozen form asks for are frozen in turn. So whatever feeds nothing but frozen
values (queries, keys, gates, statistics, unused branches) is pruned, and needs no rule.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.memory import without_collections
from knowmat.core.outputs import Model
from knowmat.core.pytorch import exact
from knowmat.trace import rules
from knowmat.trace.assemble import Forms, layers_of, needed_forms, quiver_of
from knowmat.trace.attention import attentions, through_weights
from knowmat.trace.baseline import Start, from_baseline
from knowmat.trace.lost_paths import warn_of_lost_paths
from knowmat.trace.record import record
from knowmat.trace.result import Trace, check_finite, coarsest
from knowmat.trace.rules.base import Context, applied
from knowmat.trace.tape import Call, Frozen, Tape, Value

_STEEP = 1e6


@without_collections()
def trace(
    model: Model,
    x: Tensor,
    rule: str = "chord",
    differentiable: bool = False,
    end: int | None = None,
    batched: bool = False,
    aliased: frozenset[int] = frozenset(),
    start: Start | None = None,
) -> Trace:
    """Record `model(x)` and freeze it. The secant rule, and no other, takes a `start`.

    The other options are those of `record`.
    """
    if start is not None:
        return from_baseline(model, x, start, end, batched, aliased)
    if rule == "secant":
        raise InvalidInput(
            "The secant rule measures from a baseline, and this function takes none. Use 'chord'."
        )
    tangent = rule == "tangent"
    tape = record(
        model,
        x,
        rule=rule,
        differentiable=differentiable,
        end=end,
        aliased=aliased,
        batched=batched,
    )
    given = x.detach().as_subclass(Tensor).clone()
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    with exact(x.device, grad=differentiable):
        check_finite(tape)
        context = Context(dtype, x.device, tangent, paper=rule.startswith("paper"))
        if differentiable:
            _replay(tape, given.clone(), context)
        roles = rules.roles(tape.calls)
        found = attentions(tape.calls, roles)
        if not tangent:
            context.roles = roles
            rules.warn_of_final_softmax(tape.output)
        by_tangent = through_weights(found, roles) if rule.endswith("hybrid") else set()
        forms = _forms_by_rule(tape, context, by_tangent)
        if end is None:
            warn_of_lost_paths(tape, forms, context)
        quiver, vertices, places = quiver_of(tape.input, tape.output, forms, context, tape.marks)
        x, output = given.to(dtype), tape.output.tensor.to(dtype)
    calls = [(call.place, form, call) for call, _, form in forms if call.place is not None]
    curved = next((place for place, form, _ in calls if form.curved), None)
    steep = [(place, form.steepness) for place, form, _ in calls if form.steepness]
    steepest = max(steep, key=lambda pair: pair[1], default=None)
    if steepest is not None and steepest[1] > _STEEP:
        warn(
            f"{steepest[0]} has a chord slope of {steepest[1]:.1e}, because its input is almost "
            "zero and its output is not. The matrix is sensitive to rounding there; "
            "another rule may have no such slope.",
        )
    return Trace(
        quiver=quiver,
        x=x,
        output=output,
        eps=coarsest(tape, forms),
        not_germ=None if curved is None else f"the frozen form of {curved} is not its derivative",
        not_relu_like=next(
            (place for place, form, call in calls if not rules.is_relu_like(call, form)), None
        ),
        steepest=steepest,
        weights=tape.weights,
        branched=tape.branched,
        apart=tape.apart,
        operations=len(tape.calls),
        layers=layers_of(tape, found, vertices, places),
        again=partial(trace, model, given, rule, end=end),
        aliased=aliased,
    )


def _forms_by_rule(tape: Tape, context: Context, by_tangent: set[Call]) -> Forms:
    tangent = replace(context, tangent=True, roles={})

    def freeze(call: Call, value: Value) -> Frozen:
        form = rules.freeze(call, value, tangent if call in by_tangent else context)
        context.curved |= form.curved
        return form

    forms = needed_forms(tape.calls, tape.output, freeze)
    has_path = any(source is tape.input for _, _, form in forms for source, _ in form.terms)
    if forms and not has_path and context.attends:
        # With no way round it, such a softmax is an activation between two layers.
        context.attends = context.curved = False
        return needed_forms(tape.calls, tape.output, freeze)
    return forms


def _replay(tape: Tape, x: Tensor, context: Context) -> None:
    """Run the tape again under autograd, so that slopes are differentiable in the weights."""
    tape.input.held = x
    for call in tape.calls:
        if call.frozen is not None:
            (value,) = call.outputs
            total = applied(call.frozen.terms, context.numbers, value.shape, context)
            bias = 0 if call.frozen.bias is None else call.frozen.bias
            value.held = (total + bias).to(value.dtype)
        elif any(value.varying for value in call.outputs):
            outputs = rules.rerun(call)
            for value, tensor in zip(call.outputs, outputs, strict=False):
                value.held = tensor

"""From a tape to a quiver, walking back from the output.

Only values that a frozen form asks for are frozen in turn. So whatever feeds nothing but frozen
values (queries, keys, gates, statistics, unused branches) is pruned, and needs no rule.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.memory import without_collections
from knowmat.core.outputs import Model
from knowmat.core.pytorch import exact
from knowmat.quiver import Quiver
from knowmat.trace import rules
from knowmat.trace.assemble import layers_of, quiver_of
from knowmat.trace.attention import attentions, through_weights
from knowmat.trace.batching import Pass
from knowmat.trace.layers import Layers
from knowmat.trace.lost_paths import warn_of_lost_paths
from knowmat.trace.record import record
from knowmat.trace.rules.base import Context, applied
from knowmat.trace.tape import Call, Frozen, Place, Tape, Value

_STEEP = 1e6


@dataclass(frozen=True, eq=False)
class Trace(Pass):
    """A model frozen at one input.

    Attributes:
        quiver: from the input's shape to the output's, in `x.dtype`.
        x, output: in float64 if the input is, and in float32 otherwise.
        not_germ: why the linear part is not the Jacobian, if it is not.
        not_relu_like: the first operation that depends on the input in another way than a `Scale`
            with `sides` or a `Gather` with `windows` does.
        steepest: the layer with the largest chord slope near zero, and that slope.
        weights: the bytes of every tensor that existed before the pass and took part in it.
        layers: where the modules, attentions and biases are in the quiver.
        again: records the same model at the same input once more, given `end=` or `aliased=`.
        aliased: as in `record`.
        operations: how many the pass recorded.
    """

    quiver: Quiver
    x: Tensor
    not_germ: str | None
    not_relu_like: Place | None
    steepest: tuple[Place, float] | None
    weights: list[Tensor]
    layers: Layers
    again: Callable[..., "Trace"]
    aliased: frozenset[int]
    operations: int


@without_collections()
def trace(
    model: Model,
    x: Tensor,
    rule: str = "chord",
    differentiable: bool = False,
    end: int | None = None,
    batched: bool = False,
    aliased: frozenset[int] = frozenset(),
) -> Trace:
    """Record `model(x)` and freeze it. The last four arguments are those of `record`."""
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
        _check_finite(tape)
        context = Context(dtype, x.device, tangent, paper=rule.startswith("paper"))
        if differentiable:
            _replay(tape, given.clone(), context)
        roles = rules.roles(tape.calls)
        found = attentions(tape.calls, roles)
        if not tangent:
            context.roles = roles
            rules.warn_of_final_softmax(tape.output)
        by_tangent = through_weights(found, roles) if rule.endswith("hybrid") else set()
        forms = _forms(tape, context, by_tangent)
        if end is None:
            warn_of_lost_paths(tape, forms, context)
        quiver, vertices, places = quiver_of(tape, forms, context)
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
        eps=max(torch.finfo(value.dtype).eps for value in (tape.input, *(v for _, v, _ in forms))),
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


def _forms(tape: Tape, context: Context, by_tangent: set[Call]) -> list[tuple[Call, Value, Frozen]]:
    """The frozen form of each value that the output needs, in the order of the pass."""
    tangent = replace(context, tangent=True, roles={})
    needed, forms = {tape.output}, []
    pending = list(tape.calls)
    while pending:
        call = pending.pop()
        for value in reversed(call.outputs):
            if value.varying and value in needed:
                form = rules.freeze(call, value, tangent if call in by_tangent else context)
                context.curved |= form.curved
                needed.update(source for source, _ in form.terms)
                forms.append((call, value, form))
                pending.extend(form.inner)
    if tape.output.varying and tape.input not in needed and context.attends:
        # With no way round it, such a softmax is an activation between two layers.
        context.attends = context.curved = False
        return _forms(tape, context, by_tangent)
    return forms[::-1]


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


def _check_finite(tape: Tape) -> None:
    if tape.output.tensor.isfinite().all():
        return
    for call in tape.calls:
        constants = [v.tensor for v in call.values if not v.varying and v.dtype.is_floating_point]
        # Attention masks are added, and are infinite on purpose.
        if call.name != "add" and any(not t.to_dense().isfinite().all() for t in constants):
            raise InvalidInput(
                f"The weights of {call.place} hold NaN or infinity, and so does the model's "
                "output. Load a checkpoint with finite weights."
            )
    raise InvalidInput(
        "The model's output holds NaN or infinity at this input. Check its weights and the "
        "input's scale; half precision overflows early, so try float32. Outputs that are masked "
        "on purpose can be left out with a lambda."
    )

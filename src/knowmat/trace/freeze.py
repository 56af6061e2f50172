"""From a tape to a quiver, walking back from the output.

Only values that a frozen form asks for are frozen in turn. So whatever feeds nothing but frozen
values (queries, keys, gates, statistics, unused branches) is pruned, and needs no rule.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput, UnsupportedOperation, first_line, warn
from knowmat.core.memory import without_collections
from knowmat.core.outputs import Model
from knowmat.core.pytorch import exact
from knowmat.quiver import Identity, Quiver
from knowmat.trace import rules
from knowmat.trace.assemble import Forms, layers_of, needed_forms, quiver_of
from knowmat.trace.attention import attentions, through_weights
from knowmat.trace.batching import Pass
from knowmat.trace.layers import Layers
from knowmat.trace.lost_paths import warn_of_lost_paths
from knowmat.trace.record import record
from knowmat.trace.rules.base import Context, applied
from knowmat.trace.secant import Secant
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
        start: the output at the baseline, if there is one. Then `x` is the input's change from it,
            each vertex holds a change, and the last one adds `start` as its bias.
        ends: the input and the baseline.
        levels: with a baseline, how large some vertices' own numbers are. Rounding follows that.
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
    start: Tensor | None = None
    ends: tuple[Tensor, Tensor] | None = None
    levels: Mapping[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Start:
    """The pass at a baseline: `model(x)`.

    Attributes:
        integers: marks the entries of `x` that stand for integers. Each counts as a change of 1.
    """

    model: Model
    x: Tensor
    integers: Tensor | None = None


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
        return _from_baseline(model, x, start, end, batched, aliased)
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
        eps=_coarsest(tape, forms),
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


def _from_baseline(
    model: Model, x: Tensor, start: Start, end: int | None, batched: bool, aliased: frozenset[int]
) -> Trace:
    run = partial(record, rule="secant", end=end, aliased=aliased, batched=batched)
    base = torch.empty_like(x).copy_(start.x.detach())  # Strides decide which operations run.
    try:
        theirs = run(start.model, base)  # First, so that what hooks keep belongs to the input.
    except Exception as error:
        run(model, x)  # A fault that the input shares is not the baseline's.
        if isinstance(error, UnsupportedOperation):
            raise
        raise InvalidInput(
            f"The model fails at the baseline: {first_line(error.__cause__ or error)}. Choose one "
            "that it can take. A text may need its special tokens."
        ) from error
    tape = run(model, x)
    given = x.detach().as_subclass(Tensor).clone()
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    with exact(x.device):
        _check_finite(tape)
        if not theirs.output.tensor.isfinite().all():
            raise InvalidInput(
                "The model's output holds NaN or infinity at the baseline. Choose one that it can "
                "take, such as a real sample."
            )
        tape.input.held, theirs.input.held = given, base
        context = Context(dtype, x.device, tangent=True)
        operations = len(tape.calls)
        secant = Secant(tape, theirs, context)
        found = attentions(tape.calls, secant.roles)
        forms = secant.forms
        quiver, vertices, places = quiver_of(tape.input, tape.output, forms, context, tape.marks)
        shape, first = tape.output.shape, context.numbers(theirs.output)
        quiver = replace(quiver.then(Identity(shape, shape)), biases={quiver.output + 1: first})
        change = given.to(dtype) - base.to(dtype)
        if start.integers is not None:
            change.masked_fill_(start.integers, 1)
        levels = {vertices[v]: level for v, level in secant.levels.items() if v in vertices}
        frozen = Trace(
            quiver=quiver,
            x=change,
            output=context.numbers(tape.output),
            eps=_coarsest(tape, forms),
            not_germ="it is measured from a baseline",
            not_relu_like=None,
            steepest=None,
            weights=tape.weights,
            branched=tape.branched or theirs.branched,
            apart=tape.apart and theirs.apart and not secant.pools,
            operations=operations,
            layers=layers_of(tape, found, vertices, places),
            again=partial(trace, model, given, "secant", end=end, start=replace(start, x=base)),
            aliased=aliased,
            start=first,
            ends=(given, base),
            levels=levels | {0: given.to(dtype)},
        )
    tape.release()
    theirs.release()
    return frozen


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


def _coarsest(tape: Tape, forms: Forms) -> float:
    return max(torch.finfo(value.dtype).eps for value in (tape.input, *(v for _, v, _ in forms)))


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

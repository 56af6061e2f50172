"""From a tape to a quiver, walking back from the output.

Only values that a frozen form asks for are frozen in turn. So whatever feeds nothing but frozen
values (queries, keys, gates, statistics, unused branches) is pruned, and needs no rule.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.memory import without_collections
from knowmat.core.outputs import Model
from knowmat.core.pytorch import exact
from knowmat.trace import rules
from knowmat.trace.assemble import Forms, layers_of, needed_forms, quiver_of, with_known
from knowmat.trace.attention import (
    around_long_attention,
    attentions,
    streams_among,
    through_weights,
)
from knowmat.trace.baseline import Start, from_baseline
from knowmat.trace.lost_paths import warn_of_lost_paths
from knowmat.trace.record import record
from knowmat.trace.result import Trace, check_finite, coarsest, working_dtype
from knowmat.trace.rules.base import Context, applied
from knowmat.trace.tape import Call, Frozen, Place, Tape, Value, release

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
    again = partial(trace, model, given, rule, end=end)
    frozen = Freezer(tape, rule, x, differentiable).frozen(given, again, is_whole=end is None)
    tape.release()
    return replace(frozen, aliased=aliased)


class Freezer:
    """Freezes a tape by one rule, with the numbers that it holds at the time.

    Args:
        like: has the input's dtype and device.
    """

    def __init__(self, tape: Tape, rule: str, like: Tensor, differentiable: bool = False) -> None:
        self._tape, self._differentiable = tape, differentiable
        roles, tangent = rules.roles(tape.calls), rule == "tangent"
        self._attentions = attentions(tape.calls, roles)
        is_hybrid = rule.endswith("hybrid")
        self._by_tangent = through_weights(self._attentions, roles) if is_hybrid else set()
        self._context = Context(
            working_dtype(like),
            like.device,
            tangent,
            paper=rule.startswith("paper"),
            roles={} if tangent else roles,
        )
        self._constant: dict[Value, Frozen] = {}

    def keep_constant_forms(self) -> None:
        """Freeze once what is the same at every input. The tape must hold no input's numbers."""
        context = replace(self._context, warned=set())
        with exact(context.device), warnings.catch_warnings(action="ignore"):
            for call in self._tape.calls:
                for value in (value for value in call.outputs if value.varying):
                    with suppress(Exception):  # Its rule asked for such numbers.
                        self._constant[value] = self._form(call, value, context)

    def frozen(self, given: Tensor, again: Callable[..., Trace], is_whole: bool = True) -> Trace:
        """The trace at the input `given`. `is_whole` if the tape ends where the model does."""
        tape, context = self._tape, replace(self._context, warned=set())
        with exact(context.device, grad=self._differentiable):
            check_finite(tape)
            if self._differentiable:
                _rerun(tape, given.clone(), context)
            if not context.tangent:
                rules.warn_of_final_softmax(tape.output)
            forms = self._forms(context)
            if is_whole:
                warn_of_lost_paths(tape, forms, context)
            quiver, vertices, places = quiver_of(
                tape.input, tape.output, forms, context, tape.marks
            )
            around = around_long_attention(tape.calls, context.dtype)
            around |= streams_among(tape.calls, around)
            quiver = with_known(quiver, vertices, {value: value.tensor for value in around})
            x, output = given.to(context.dtype), tape.output.tensor.to(context.dtype)
        calls = [(call.place, form, call) for call, _, form in forms if call.place is not None]
        curved = next((place for place, form, _ in calls if form.curved), None)
        for _, _, form in forms:
            release(form.inner)
        return Trace(
            quiver=quiver,
            x=x,
            output=output,
            eps=coarsest(tape, forms),
            not_germ=None
            if curved is None
            else f"the frozen form of {curved} is not its derivative",
            not_relu_like=next(
                (place for place, form, call in calls if not rules.is_relu_like(call, form)), None
            ),
            steepest=_steepest([(place, form.steepness) for place, form, _ in calls]),
            weights=tape.weights,
            branched=tape.branched,
            apart=tape.apart,
            operations=len(tape.calls),
            layers=layers_of(tape, self._attentions, vertices, places),
            again=again,
            aliased=frozenset(),
        )

    def _forms(self, context: Context) -> Forms:
        tape = self._tape

        def freeze(call: Call, value: Value) -> Frozen:
            form = self._constant.get(value) or self._form(call, value, context)
            context.curved |= form.curved
            return form

        forms = needed_forms(tape.calls, tape.output, freeze)
        has_path = any(source is tape.input for _, _, form in forms for source, _ in form.terms)
        if forms and not has_path and context.attends:
            # With no way round it, such a softmax is an activation between two layers.
            context.attends = context.curved = False
            return needed_forms(tape.calls, tape.output, freeze)
        return forms

    def _form(self, call: Call, value: Value, context: Context) -> Frozen:
        if call in self._by_tangent:
            context = replace(context, tangent=True, roles={})
        return rules.freeze(call, value, context)


def _steepest(slopes: list[tuple[Place, float]]) -> tuple[Place, float] | None:
    """The steepest chord near zero. One that makes the matrix fragile gets a warning."""
    steepest = max((pair for pair in slopes if pair[1]), key=lambda pair: pair[1], default=None)
    if steepest is not None and steepest[1] > _STEEP:
        warn(
            f"{steepest[0]} has a chord slope of {steepest[1]:.1e}, because its input is almost "
            "zero and its output is not. The matrix is sensitive to rounding there; "
            "another rule may have no such slope.",
        )
    return steepest


def _rerun(tape: Tape, x: Tensor, context: Context) -> None:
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

"""Where an argument's own chord starts, for a function that has no value at zero.

A sigmoid's chord starts at 0.5, and does not shrink with its output p. The tangent of a logarithm
after it, 1/p, would blow that up. So the logarithm's chord starts at 0.5 too, and the two together
give the chord of the function that they spell.
"""

import torch
from torch import Tensor

from knowmat.trace.rules.base import RULES, Context, Freezer, applied, is_linear
from knowmat.trace.rules.derivative import held_argument
from knowmat.trace.tape import Call, Value

BOUNDS = {"clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum", "fmax", "fmin"}
MASKED = -1e8  # A logit below this was put there by a mask.
SOFTMAXES = {"_softmax", "_safe_softmax", "_masked_softmax"}
_SIGMOIDAL = {"tanh", "erf"}  # They start at zero, and are shifted to make a probability.
_FURTHEST = 16  # Operations.


def resting(value: Value, context: Context, elementwise: Freezer) -> Tensor | None:
    """Its numbers in the frozen model when the activations just before it hold their f(0)."""
    known: dict[Value, Tensor | None] = {}
    starts: set[str] = set()

    def rest(value: Value, steps: int) -> Tensor | None:
        if value not in known:
            known[value] = after(value, value.call, steps) if value.call and steps else None
        return known[value]

    def after(value: Value, call: Call, steps: int) -> Tensor | None:
        if (start := _start(call, value, context)) is not None:
            starts.add(call.name)
            return start
        if call.frozen is None and all(rest(v, steps - 1) is None for v in call.varying):
            return None
        is_activation = call.pointwise and len(call.varying) == 1
        freeze = (
            RULES[call.name][0] if call.name in RULES else elementwise if is_activation else None
        )
        if (form := call.frozen or (freeze and freeze(call, value, context))) is None:
            return None
        given: dict[Value, Tensor] = {}
        for source, _ in form.terms:
            if (found := rest(source, steps - 1)) is None:
                return None
            given[source] = found
        total = applied(form.terms, given.__getitem__, value.shape, context)
        return total if form.bias is None else total + form.bias

    found = rest(value, _FURTHEST)
    if found is not None and starts <= _SIGMOIDAL:  # A shift that is only an epsilon is no start.
        return found.where(4 * found.abs() >= context.numbers(value).abs(), 0)
    return found


def _start(call: Call, out: Value, context: Context) -> Tensor | None:
    """Where the chord of an activation or a softmax starts, unless that is zero or unknown."""
    if len(call.varying) != 1 or not (source := call.varying[0]).has_numbers:
        return None
    z = context.numbers(source)
    if call.name in SOFTMAXES:
        return _run(call, out, z.where(z < MASKED, 0), context)
    if not call.pointwise or call.name in BOUNDS or is_linear(call.name):
        return None
    start = _run(call, out, torch.zeros_like(z), context)
    return start if (start.any() or call.name in _SIGMOIDAL) and start.isfinite().all() else None


def _run(call: Call, out: Value, z: Tensor, context: Context) -> Tensor:
    outputs = call.run(lambda value: z if value.varying else held_argument(value, context))
    return outputs[call.outputs.index(out)].to(context.dtype)

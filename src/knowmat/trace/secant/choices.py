"""An operation that is affine but for a choice: a mask, an index or an id that can change."""

import torch
from torch import Tensor

from knowmat.trace.rules.base import applied, scaled, summed_to
from knowmat.trace.rules.derivative import held_argument
from knowmat.trace.secant import gauges
from knowmat.trace.secant.passes import FAR, Passes, bounded
from knowmat.trace.secant.places import Writes, chosen_gauges, writes_of
from knowmat.trace.secant.tangents import mixed, pooled
from knowmat.trace.tape import Call, Term, Value

_ROUNDINGS = 64


def with_jump(call: Call, out: Value, passes: Passes) -> list[Term]:
    """It is a product of its values and its choices.

    So the values pass through the mean of both passes' maps. What the choices do to the mean
    values is a jump, which goes to those of their entries that made it.
    """
    terms: list[Term] = []
    if call.varying:
        ours, theirs = (passes.tangent(call, out, at_b, biases=True) for at_b in (False, True))
        at_x, at_b = (
            applied(form.terms, lambda value: _middle(value, passes), out.shape, passes.context)
            + (0 if form.bias is None else form.bias.to(passes.context.dtype))
            for form in (ours, theirs)
        )
        jump = bounded(at_x - at_b)
        terms = mixed(ours.terms, theirs.terms, passes.context.numbers(0.5), out)
    else:
        jump = passes.rise(out)
    if known := _of_each_entry(call, out, passes):
        # What is left comes from entries that meet in one place, or is rounding.
        jump -= applied(known, passes.change, out.shape, passes.context)
        size = torch.stack(passes.numbers(out)).abs().nan_to_num(0.0, 0.0).clamp(max=FAR).max()
        jump = jump.where(jump.abs() > _ROUNDINGS * torch.finfo(out.dtype).eps * size, 0)
        if not jump.any():
            return terms + known
    aligned = chosen_gauges(call, out, passes)
    rest = None if aligned is None else gauges.carrying(jump, aligned, 0)
    return terms + known + (pooled(call, jump, passes) if rest is None else rest)


def _middle(value: Value | float, passes: Passes) -> Tensor:
    if isinstance(value, Value) and value.varying:
        at_x, at_b = passes.ends(value)
        return (at_x / 2 + at_b / 2).nan_to_num(0.0, FAR, -FAR)
    return passes.context.numbers(value)


def _of_each_entry(call: Call, out: Value, passes: Passes) -> list[Term]:
    """Where entries of an index can meet in one output, what each does by itself."""
    if call.name.startswith("nll_loss") and call["reduction"] and call.varying:
        return _of_labels(call, out, passes)
    writes = writes_of(call, out, passes)
    return _of_writes(call, writes, passes) if writes else []


def _of_writes(call: Call, writes: Writes, passes: Passes) -> list[Term]:
    """Each puts its number in its place at the input, and takes it from that at the baseline."""
    shape = writes.gauge.shape
    written = _middle(
        next(call[k] for k in ("src", "source", "values", "value") if k in call.args), passes
    )
    if "src" in call.args:  # It may be larger than the index.
        written = torch.atleast_1d(written)[tuple(map(slice, shape or (1,)))].reshape(shape)
    adds = "add" in call.name or call.args.get("accumulate") or call.args.get("reduce")
    terms = []
    for at_baseline, sign in ((False, 1), (True, -1)):
        change = written * call.args.get("alpha", 1)
        if not adds:
            change = (
                change - writes.places[at_baseline].push(_middle(call["self"], passes)[None])[0]
            )
        leave = [*scaled(shape, sign * bounded(change)), writes.to_output(at_baseline)]
        terms += [(source, path + leave) for source, path in writes.gauge.terms]
    return terms


def _of_labels(call: Call, out: Value, passes: Passes) -> list[Term]:
    """A loss that is summed, or averaged, over its labels."""

    def each(own: Call) -> Tensor:
        middle, context = _middle(call["self"], passes), passes.context
        losses = own.run(lambda v: middle if v.varying else held_argument(v, context), reduction=0)
        return losses[0] / (context.numbers(own.outputs[1]) if call["reduction"] == 1 else 1)

    (labels,) = call.choices.values()
    gauge, jump = (
        gauges.by_entry([labels], labels.shape, passes),
        each(call) - each(passes.calls[call]),
    )
    leave = scaled(labels.shape, jump) + summed_to(
        labels.shape, range(len(labels.shape)), out.shape
    )
    return [(source, path + leave) for source, path in gauge.terms]

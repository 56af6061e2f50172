"""The part of a traced model from one layer to another, as a trace of its own."""

from dataclasses import replace

from knowmat.contract.traced import Traced
from knowmat.core.errors import InvalidInput
from knowmat.inside.again import ending_at, with_aliases, with_layers
from knowmat.inside.sweep import all_rows
from knowmat.quiver.parts import Stretch
from knowmat.trace.result import Trace


def trace_between(traced: Traced, start: str | None, end: str | None) -> Trace:
    """None stands for the model's input, and for its output."""
    stop = end
    names = [name for name in (start, end) if name is not None]
    traced = with_layers(traced, names)
    whole = traced.trace
    first, last = (None if name is None else whole.layers.one(name) for name in (start, end))
    # With a baseline a vertex holds only a change, so a pass that ends there gives the numbers.
    if last is not None and (last.vertex is None or whole.start is not None):
        return trace_between(ending_at(traced, last.mark), start, None)
    source = 0 if first is None else first.vertex
    target = whole.quiver.output if last is None else last.vertex
    stretch = None if source is None or target is None else Stretch.of(whole.quiver, source, target)
    if stretch is None:
        raise InvalidInput(
            f"Nothing passes from {start or 'the input'} to {end or 'the end'}. Name the earlier "
            "layer first. Queries, keys and gates are frozen under the chord rule; "
            'rule="tangent" follows them all.'
        )

    def again(aliased: frozenset[int], end: int | None = None) -> Trace:
        other = with_aliases(traced, aliased)
        return (
            trace_between(other, start, stop)
            if end is None
            else trace_between(ending_at(other, end), start, None)
        )

    source, target = stretch.vertices[0], stretch.vertices[-1]
    with traced.computing():
        # One row shows that the activations on the way are those of the model's own pass.
        held = traced.contributions.sweep(all_rows(traced)[:1], {source, target, *stretch.feeding})
        quiver, numbers = stretch.as_quiver(held, None if first is None else first.view)
        x, output = held[source][None], held[target][None]
        if first is not None:
            x = first.taken_from(x)
        if last is not None and last.view is not None:
            quiver, output = quiver.then(last.view), last.taken_from(output)
    x, output, layers = x[0].clone(), output[0].clone(), whole.layers.within(numbers)
    part = replace(whole, quiver=quiver, x=x, output=output, layers=layers, again=again)
    if whole.start is None:
        return part
    levels = {numbers[vertex]: level for vertex, level in whole.levels.items() if vertex in numbers}
    part = replace(part, output=whole.output, levels=levels)
    if first is None:
        return part
    ending = ending_at(traced, first.mark).trace
    assert ending.start is not None
    ends = ending.output, ending.start
    return replace(part, x=ends[0] - ends[1], ends=ends, levels=levels | {0: ending.output})

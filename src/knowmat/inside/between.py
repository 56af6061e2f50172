"""The part of a traced model from one layer to another, as a trace of its own."""

from dataclasses import replace

from knowmat.contract.traced import Traced
from knowmat.core.errors import InvalidInput
from knowmat.inside.sweep import all_rows
from knowmat.quiver.parts import Stretch
from knowmat.trace.freeze import Trace
from knowmat.trace.layers import Site


def trace_between(traced: Traced, start: str | None, end: str | None) -> Trace:
    """None stands for the model's input, and for its output."""
    whole = traced.trace
    first, last = (None if name is None else whole.layers.one(name) for name in (start, end))
    if last is not None and last.vertex is None:
        return trace_between(_recorded_to(traced, last.mark), start, None)
    source = 0 if first is None else first.vertex
    target = whole.quiver.output if last is None else last.vertex
    stretch = None if source is None or target is None else Stretch.of(whole.quiver, source, target)
    if stretch is None:
        raise InvalidInput(
            f"Nothing passes from {start or 'the input'} to {end or 'the end'}. Name the earlier "
            "layer first. Queries, keys and gates are frozen under the chord rule; "
            'rule="tangent" follows them all.'
        )
    return _trace_of(traced, stretch, first, last)


def _trace_of(traced: Traced, stretch: Stretch, first: Site | None, last: Site | None) -> Trace:
    whole, source, target = traced.trace, stretch.vertices[0], stretch.vertices[-1]
    with traced.computing():
        # One row shows that the activations on the way are those of the model's own pass.
        held = traced.contributions.sweep(all_rows(traced)[:1], {source, target, *stretch.feeding})
        quiver, numbers = stretch.as_quiver(held, None if first is None else first.view)
        x, output = held[source][None], held[target][None]
        if first is not None:
            x = first.taken_from(x)
        if last is not None and last.view is not None:
            quiver, output = quiver.then(last.view), last.taken_from(output)
    layers = whole.layers.within(numbers)
    return replace(
        whole, quiver=quiver, x=x[0].clone(), output=output[0].clone(), layers=layers, again=None
    )


def _recorded_to(traced: Traced, mark: int) -> Traced:
    """A layer that feeds only frozen values is not in the quiver. A pass that ends there has it."""
    assert traced.trace.again is not None
    with traced.computing():
        again = traced.trace.again(end=mark)
    found = Traced(again, [0], traced.backend, traced.max_memory)
    # Only the first pass reads the model's output, which is one more step if that is a view.
    unread = traced.trace.operations - again.operations
    if found.fingerprint != traced.fingerprint or unread not in (0, 1):
        raise InvalidInput(
            "That layer needs a second pass, and the model no longer runs as it did when this "
            "matrix was made. Call knowmat.matrix again."
        )
    return found

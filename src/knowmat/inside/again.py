"""A second recording of a traced model, for the layers that the first cannot show."""

from collections.abc import Iterable

from knowmat.contract.traced import Traced
from knowmat.core.errors import InvalidInput, UnsupportedOperation
from knowmat.trace.result import Trace

_ROUNDINGS = 256


def with_layers(traced: Traced, patterns: Iterable[str]) -> Traced:
    """A recording in which each of these layers is what a forward hook there would change."""
    aliased, sites = traced.trace.aliased, traced.trace.layers.matching(patterns).values()
    needed = aliased.union(site.mark for site in sites if site.is_shared)
    return traced if needed == aliased else with_aliases(traced, needed)


def with_aliases(traced: Traced, aliased: frozenset[int]) -> Traced:
    whole = traced.trace
    with traced.computing():
        again = whole.again(aliased=aliased)
    check_aliases(whole, again)
    return Traced(again, traced.classes, traced.backend, traced.max_memory)


def check_aliases(whole: Trace, again: Trace) -> None:
    """Refuse a recording whose aliases change what the model computes."""
    aliased = again.aliased
    ours, theirs = ([t.output.shape, *(s.shape for s in t.layers.sites)] for t in (whole, again))
    if ours != theirs or (again.output - whole.output).abs().max() > _allowed(whole):
        names = [whole.layers.name_of(s.call) for s in whole.layers.sites if s.mark in aliased]
        raise UnsupportedOperation(
            f"The model computes something else once {' or '.join(map(repr, names))} returns a "
            "tensor of its own, as under a forward hook. It may test that tensor with `is`, or "
            f"reshape it in place: name the module's input, as in '{names[0]}:input'. If the "
            "model has changed since this matrix was made, call knowmat.matrix again."
        )


def ending_at(traced: Traced, mark: int) -> Traced:
    """A layer that feeds only frozen values is not in the quiver. A pass that ends there has it."""
    with traced.computing():
        again = traced.trace.again(end=mark, aliased=traced.trace.aliased)
    found = Traced(again, [0], traced.backend, traced.max_memory)
    # Only the first pass reads the model's output, which is one more step if that is a view.
    unread = traced.trace.operations - again.operations
    if found.fingerprint != traced.fingerprint or unread not in (0, 1):
        raise InvalidInput(
            "That layer needs a second pass, and the model no longer runs as it did when this "
            "matrix was made. Call knowmat.matrix again."
        )
    return found


def _allowed(whole: Trace) -> float:
    """Attention takes another route, and rounds otherwise, if its queries are not its keys."""
    return min(_ROUNDINGS * whole.eps, whole.eps**0.5) * float(whole.output.abs().max())

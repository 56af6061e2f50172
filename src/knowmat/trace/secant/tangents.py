"""Secants from the tangents of both passes, and a correction for what those miss."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.trace.custom import custom_rules
from knowmat.trace.rules.base import applied, reshaped, scaled
from knowmat.trace.secant import gauges
from knowmat.trace.secant.discrete import is_discrete
from knowmat.trace.secant.groups import own_gauge
from knowmat.trace.secant.pairing import other_branch
from knowmat.trace.secant.passes import Passes
from knowmat.trace.secant.places import chosen_gauges
from knowmat.trace.tape import Call, Term, Value

# Each output of these is the largest, or the smallest, of some linear functions; or is an order
# statistic, which often lies between the two winners too.
_SELECTIONS = {
    "maximum", "minimum", "fmax", "fmin", "amax", "amin", "aminmax", "max", "min", "cummax",
    "cummin", "topk", "sort", "kthvalue", "median", "nanmedian", "mode", "max_pool2d_with_indices",
    "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d",
    "fractional_max_pool2d", "fractional_max_pool3d", "scatter_reduce", "index_reduce",
    "segment_reduce", "torchvision::roi_pool", "linalg_vector_norm", "norm", "std", "std_mean",
    "hypot", "_cdist_forward", "_euclidean_dist", "complex_abs",
}  # fmt: skip
_ROUNDINGS = 8


def between_tangents(call: Call, out: Value, passes: Passes) -> list[Term]:
    """A mean of the two tangents, corrected for what that misses.

    For a selection the mean is weighted so that it misses nothing. For the larger of a and b, that
    is the secant of mean(a, b) + |a − b| / 2.
    """
    ours, theirs = _tangents(call, out, passes)
    if call.name not in _SELECTIONS:
        return corrected(call, out, mixed(ours, theirs, passes.context.numbers(0.5), out), passes)
    by_x, by_b = (applied(t, passes.change, out.shape, passes.context) for t in (ours, theirs))
    share = ((passes.rise(out) - by_b) / (by_x - by_b)).where(by_x != by_b, 0.5).clamp_(0, 1)
    return corrected(call, out, mixed(ours, theirs, share, out), passes, by_b.lerp(by_x, share))


def corrected(
    call: Call, out: Value, terms: list[Term], passes: Passes, given: Tensor | None = None
) -> list[Term]:
    """`terms`, and a correction along the arguments' change. `given` is what they give."""
    if given is None:
        given = applied(terms, passes.change, out.shape, passes.context)
    at_x, at_b = passes.numbers(out)
    rounding = (at_x.abs() + at_b.abs()).nan_to_num_(0.0, 0.0)
    rounding *= 0 if is_discrete(out) else _ROUNDINGS * torch.finfo(out.dtype).eps
    missed = passes.rise(out) - given
    missed = missed.where(missed.abs() > rounding, 0)
    if not missed.any():
        return terms
    # A row that did not change may round otherwise beside other rows, and needs no correction.
    noise, found = _ROUNDINGS * rounding.max(), None
    if passes.changed_choices(call) and not call.steps:  # A module's choices follow its rows.
        if aligned := chosen_gauges(call, out, passes):
            found = gauges.carrying(missed, aligned, noise)
    elif call.varying:
        gauge, shape = own_gauge(call, out, terms, passes)
        found = gauges.carrying(missed.reshape(shape), [gauge], noise)
        found = found and [(source, path + reshaped(shape, out.shape)) for source, path in found]
    return terms + (found or pooled(call, missed, passes, call.varying))


def pooled(call: Call, change: Tensor, passes: Passes, sources: Sequence[Value] = ()) -> list[Term]:
    """Where it is not known which entries made a change, all that changed share it.

    They are those of the call's choices, and of `sources`.
    """
    shared = [gauges.by_entry([value], value.shape, passes) for value in call.choices.values()]
    shared += [gauges.by_block(sources, 1, passes)] if sources else []
    terms = gauges.carrying(change, [gauge.pooled() for gauge in shared], 0)
    if terms is None:
        raise other_branch(f"{call.place} gives other numbers from the same arguments.")
    passes.pools = True
    return terms


def mixed(ours: list[Term], theirs: list[Term], share: Tensor, out: Value) -> list[Term]:
    return [
        (source, path + scaled(out.shape, weight))
        for terms, weight in ((ours, share), (theirs, 1 - share))
        for source, path in terms
    ]


def _tangents(call: Call, out: Value, passes: Passes) -> tuple[list[Term], list[Term]]:
    """Where one pass has none, as at a root's zero, the other's serves for both."""
    if not call.varying:
        return [], []
    found = []
    with suppress(UnsupportedOperation):
        found.append(passes.tangent(call, out, at_baseline=True).terms)
    try:
        found.insert(0, passes.tangent(call, out, at_baseline=False).terms)
    except UnsupportedOperation:
        # A user's rule may call its own operator, for a value that the chord rule would freeze.
        if not found and call.name not in custom_rules:
            raise
    return (found[0], found[-1]) if found else ([], [])

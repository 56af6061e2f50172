"""Secants from the tangents of both passes, and a correction for what those miss."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.trace.custom import custom_rules
from knowmat.trace.rules.base import applied, reduced_axes, reshaped, scaled
from knowmat.trace.secant import gauges
from knowmat.trace.secant.discrete import is_discrete
from knowmat.trace.secant.gauges import Gauge
from knowmat.trace.secant.pairing import other_branch
from knowmat.trace.secant.passes import Passes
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
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
# These act on each entry of one argument alone, though PyTorch does not tag them so.
_ON_EACH_ENTRY = {"_to_copy", "copy", "fill", "bucketize", "searchsorted", "isin", "floor_divide"}
_ONE_ENTRY = ("self", "src", "value", "elements")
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
    chosen = [gauges.by_entry([v], v.shape, passes) for v in passes.changed_choices(call)]
    # A module's choices follow its rows. Any other operation's may have made all of the miss.
    if call.varying and (call.steps or not chosen):
        gauge, shape = _own_gauge(call, out, terms, passes)
        # A row that did not change may round otherwise beside other rows, and needs no correction.
        found = gauges.carrying(missed.reshape(shape), [gauge], _ROUNDINGS * rounding.max())
        if found is not None:
            return terms + [(source, path + reshaped(shape, out.shape)) for source, path in found]
    own = [gauges.by_block(call.varying, 1, passes)] if call.varying else []
    return terms + pooled(call, missed, own + chosen, passes)


def pooled(call: Call, change: Tensor, shared: Sequence[Gauge], passes: Passes) -> list[Term]:
    """Where it is not known which entries made a change, all that changed share it."""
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


def _own_gauge(
    call: Call, out: Value, terms: list[Term], passes: Passes
) -> tuple[Gauge, tuple[int, ...]]:
    """On the arguments, in the groups that the call keeps apart; and the output's shape there."""
    sources = call.varying
    if call.name in _COMPARISONS and len(sources) == 2:
        return gauges.by_difference(sources[0], sources[1], out.shape, passes), out.shape
    is_listed = call.name in _ON_EACH_ENTRY and any(
        sources == [call.args.get(k)] for k in _ONE_ENTRY
    )
    if call.pointwise or is_listed:
        return gauges.by_entry(sources, out.shape, passes), out.shape
    if (axes := _axes(call)) is not None:
        lines = gauges.by_line(sources[0], axes, passes)
        if len(lines.shape) == len(out.shape):
            return lines, out.shape
        if math.prod(lines.shape) == math.prod(out.shape):
            return lines, lines.shape
    leading = {math.prod(out.shape[:end]) for end in range(len(out.shape) + 1)} if terms else {1}
    counts = [n for n in leading if all(math.prod(source.shape) % n == 0 for source in sources)]
    count = next(n for n in sorted(counts)[::-1] if n == 1 or _keeps_apart(terms, n, out, passes))
    passes.pools = True
    return gauges.by_block(sources, count, passes), (count, math.prod(out.shape) // count)


def _keeps_apart(terms: list[Term], count: int, out: Value, passes: Passes) -> bool:
    """Whether scaling each of `count` runs of the arguments scales the same run of the output."""
    generator, like = torch.Generator().manual_seed(0), passes.context.zeros(())
    factors = 1 + torch.rand(count, 1, generator=generator).to(like)
    noise = {s: torch.randn(s.shape, generator=generator).to(like) for s, _ in terms}

    def scaled_runs(tensor: Tensor) -> Tensor:
        return (tensor.reshape(count, -1) * factors).view(tensor.shape)

    after = scaled_runs(applied(terms, noise.__getitem__, out.shape, passes.context))
    before = applied(terms, lambda s: scaled_runs(noise[s]), out.shape, passes.context)
    return bool((after - before).norm() < torch.finfo(like.dtype).eps ** 0.5 * after.norm())


def _axes(call: Call) -> list[int] | None:
    """Those that an operation on one tensor acts along, if it says."""
    if call.values != [call.args.get("self")]:
        return None
    if "max_pool" in call.name:
        return list(range(len(call["self"].shape)))[-3 if "3d" in call.name else -2 :]
    return reduced_axes(call) if "dim" in call.args else None

"""Secants from the tangents of both passes: for choices, and for operations with no closed form."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.trace.custom import custom_rules
from knowmat.trace.rules.base import applied, kept, reduced_axes, scaled
from knowmat.trace.secant import gauges
from knowmat.trace.secant.gauges import Gauge
from knowmat.trace.secant.pairing import differing, other_branch
from knowmat.trace.secant.passes import FAR, Passes, bounded
from knowmat.trace.tape import Call, Term, Value

# Each output of these is the largest, or the smallest, of some linear functions; or is an order
# statistic, which often lies between the two winners too.
SELECTIONS = {
    "maximum", "minimum", "fmax", "fmin", "amax", "amin", "aminmax", "max", "min", "cummax",
    "cummin", "topk", "sort", "kthvalue", "median", "nanmedian", "mode", "max_pool2d_with_indices",
    "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d",
    "fractional_max_pool2d", "fractional_max_pool3d", "scatter_reduce", "index_reduce",
    "segment_reduce", "torchvision::roi_pool", "linalg_vector_norm", "norm", "std", "std_mean",
    "hypot", "_cdist_forward", "_euclidean_dist", "complex_abs",
}  # fmt: skip
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
_ON_EACH_ENTRY = {"_to_copy", "copy", "bucketize", "integers"}
_ROUNDINGS = 8


def with_jump(call: Call, out: Value, causes: Collection[Call], passes: Passes) -> list[Term]:
    """An operation that is affine but for a decision, such as a mask or an index.

    It is a product of the two. So the values pass through the mean of both passes' maps, and what
    the decision does to the mean values goes to the numbers that it was made from.
    """

    def middle(value: Value) -> Tensor:
        at_x, at_b = passes.ends(value)
        return (at_x / 2 + at_b / 2).nan_to_num(0.0, FAR, -FAR)

    forms = [passes.tangent(call, out, at_baseline, biases=True) for at_baseline in (False, True)]
    at_x, at_b = (
        applied(form.terms, middle, out.shape, passes.context)
        + (0 if form.bias is None else form.bias.to(passes.context.dtype))
        for form in forms
    )
    mean = _mixed(forms[0].terms, forms[1].terms, passes.context.numbers(0.5), out)
    return mean + to_decisions(call, bounded(at_x - at_b), causes, passes)


def to_decisions(call: Call, jump: Tensor, causes: Collection[Call], passes: Passes) -> list[Term]:
    if not jump.any():
        return []
    return _carried(call, jump, [list(_decisions(causes, passes))], passes)


def between_tangents(
    call: Call, out: Value, causes: Collection[Call], passes: Passes
) -> list[Term]:
    """A mean of the two tangents, corrected for what that misses.

    For a selection the mean is weighted so that it misses nothing. For the larger of a and b, that
    is the secant of mean(a, b) + |a − b| / 2.
    """
    ours, theirs = _tangents(call, out, passes)
    share = passes.context.numbers(0.5)
    if call.name in SELECTIONS:
        by_x, by_b = (applied(t, passes.change, out.shape, passes.context) for t in (ours, theirs))
        share = ((passes.rise(out) - by_b) / (by_x - by_b)).where(by_x != by_b, 0.5).clamp_(0, 1)
        given = torch.lerp(by_b, by_x, share)
        return corrected(call, out, _mixed(ours, theirs, share, out), causes, passes, given)
    return corrected(call, out, _mixed(ours, theirs, share, out), causes, passes)


def corrected(
    call: Call,
    out: Value,
    terms: list[Term],
    causes: Collection[Call],
    passes: Passes,
    given: Tensor | None = None,
) -> list[Term]:
    """`terms`, and a correction along the arguments' change. `given` is what they give."""
    if given is None:
        given = applied(terms, passes.change, out.shape, passes.context)
    at_x, at_b = passes.numbers(out)
    missed, sizes = passes.rise(out) - given, (at_x.abs() + at_b.abs()).nan_to_num(0.0, 0.0)
    matters = missed.abs() > _ROUNDINGS * torch.finfo(out.dtype).eps * sizes
    if not matters.any():
        return terms
    decisions = list(_decisions(causes, passes))
    choices = ([own, *decisions] for own in _own_gauges(call, out, terms, passes))
    # A row that did not change may round otherwise beside other rows, and needs no correction.
    noise = _ROUNDINGS**2 * torch.finfo(out.dtype).eps * sizes.max()
    return terms + _carried(call, missed.where(matters, 0), choices, passes, noise)


def _tangents(call: Call, out: Value, passes: Passes) -> tuple[list[Term], list[Term]]:
    """Where one pass has none, as at a root's zero, the other's serves for both."""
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


def _mixed(ours: list[Term], theirs: list[Term], share: Tensor, out: Value) -> list[Term]:
    return [
        (source, path + scaled(out.shape, weight))
        for terms, weight in ((ours, share), (theirs, 1 - share))
        for source, path in terms
    ]


def _carried(
    call: Call,
    change: Tensor,
    choices: Iterable[list[Gauge]],
    passes: Passes,
    noise: Tensor | float = 0,
) -> list[Term]:
    for choice in choices:
        if choice and (terms := gauges.carrying(change, choice, passes, noise)) is not None:
            return terms
    raise other_branch(f"{call.place or 'A tensor'} gives other numbers from the same arguments.")


def _own_gauges(call: Call, out: Value, terms: list[Term], passes: Passes) -> Iterator[Gauge]:
    """On the call's arguments: in the groups that it keeps apart, and then on all at once."""
    sources = call.varying
    if call.pointwise:
        yield gauges.by_entry(sources, out.shape, passes)
    elif (axes := _axes(call)) is not None:
        yield gauges.by_line(sources[0], axes, passes)
    elif terms:
        counts = gauges.block_counts(out.shape, [source.shape for source in sources])
        count = next(n for n in counts if n == 1 or _keeps_apart(terms, n, out, passes))
        yield gauges.by_block(sources, count, passes)
    yield gauges.by_block(sources, 1, passes)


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
    source = call.values[0]
    if call.values != [call.args.get("self")]:
        return None
    if "max_pool" in call.name:
        return list(range(len(source.shape)))[-3 if "3d" in call.name else -2 :]
    return reduced_axes(call) if "dim" in call.args else None


def _decisions(causes: Collection[Call], passes: Passes) -> Iterator[Gauge]:
    """For each decision, a gauge that is on where it came out otherwise. In the pass's order."""
    for call in (call for call in passes.calls if call in causes) if causes else ():
        pairs = zip(call.outputs, passes.calls[call].outputs, strict=True)
        changes = [differing(a.tensor, b.tensor) for a, b in pairs if not a.varying]
        if not any(changed.any() for changed in changes):
            continue
        changed, sources = changes[0].to(passes.context.device), call.varying
        shape = tuple(changed.shape)
        if call.name in _COMPARISONS and len(sources) == 2:
            yield gauges.by_difference(sources[0], sources[1], shape, passes).only(changed)
        elif call.pointwise or (call.name in _ON_EACH_ENTRY and sources[0].shape == shape):
            yield gauges.by_entry(sources, shape, passes).only(changed)
        elif (axes := _axes(call)) is not None:
            lines = kept(sources[0].shape, axes)
            if changed.numel() > math.prod(lines):
                changed = changed.any(axes if changed.ndim == len(lines) else None, keepdim=True)
            yield gauges.by_line(sources[0], axes, passes).only(changed.reshape(lines))
        else:
            yield gauges.by_block(sources, 1, passes)

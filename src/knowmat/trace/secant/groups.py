"""Which entries of its arguments an operation keeps together, and so may share a correction."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from knowmat.quiver import Shape
from knowmat.trace.rules.base import applied, kept, reduced_axes, spread
from knowmat.trace.secant import gauges
from knowmat.trace.secant.discrete import is_discrete
from knowmat.trace.secant.gauges import Gauge
from knowmat.trace.secant.passes import Passes
from knowmat.trace.tape import Call, Term, Value

_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
# These act on each entry of one argument alone, though PyTorch does not tag them so.
_ON_EACH_ENTRY = {"_to_copy", "copy", "fill", "bucketize", "searchsorted", "isin", "floor_divide"}
_ONE_ARGUMENT = ("self", "src", "value", "elements")
# The last output of these says which entries have certain ranks.
_BY_RANK = {"argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median", "nanmedian"}


def own_gauge(call: Call, out: Value, terms: list[Term], passes: Passes) -> tuple[Gauge, Shape]:
    """A gauge on the arguments, and the shape of the output that it broadcasts against.

    Args:
        terms: the call's slopes, which show what it keeps apart where its name does not.
    """
    name, sources, shape = call.name, call.varying, out.shape
    if name in _COMPARISONS and len(sources) == 2 and not any(map(is_discrete, sources)):
        first, second = ([(source, spread(source.shape, shape))] for source in sources)
        return gauges.by_difference(first, second, shape, passes), shape
    if ("max_pool" in name or name in ("cummax", "cummin")) and is_discrete(out):
        first, second = (passes.tangent(call, call.outputs[0], b).terms for b in (False, True))
        return gauges.by_difference(first, second, shape, passes), shape
    is_listed = name in _ON_EACH_ENTRY and any(sources == [call.args.get(k)] for k in _ONE_ARGUMENT)
    if call.pointwise or is_listed:
        return gauges.by_entry(sources, shape, passes), shape
    if call.values == [call.args.get("self")] and "dim" in call.args and name != "renorm":
        axes = reduced_axes(call)
        among = _rivals(call, axes, passes) if name in _BY_RANK and axes else None
        lines = gauges.by_line(sources, [sources[0].shape], axes, passes, among)
        if len(lines.shape) == len(shape):
            return lines, shape
        if math.prod(lines.shape) == math.prod(shape):
            return lines, lines.shape
    passes.pools = True
    return _by_probing(sources, shape, terms, passes)


def _rivals(call: Call, axes: list[int], passes: Passes) -> Tensor:
    """The entries that take, leave or pass one of the chosen ranks between the two passes."""
    source, small = call["self"], kept(call["self"].shape, axes)
    seen, axis = (source.shape, axes[0]) if len(axes) == 1 else ((math.prod(source.shape),), 0)
    picks = (*small[:axis], -1, *small[axis + 1 :]) if len(axes) == 1 else (-1,)
    ours, theirs = (own.outputs[-1].tensor.reshape(picks) for own in (call, passes.calls[call]))
    at_x, at_b = (
        z.reshape(seen).argsort(dim=axis, stable=True).argsort(axis) for z in passes.ends(source)
    )
    chosen = torch.cat([at_x.gather(axis, ours), at_b.gather(axis, theirs)], axis)
    low, high = chosen.aminmax(dim=axis, keepdim=True)
    rivals = (at_x != at_b) & (at_x.maximum(at_b) >= low) & (at_x.minimum(at_b) <= high)
    for own in (ours, theirs):  # A kernel may break ties otherwise than the ranks do.
        rivals |= torch.zeros_like(rivals).scatter(axis, own, ours != theirs)
    return rivals.view(source.shape)


def _by_probing(
    sources: list[Value], shape: Shape, terms: list[Term], passes: Passes
) -> tuple[Gauge, Shape]:
    """The finer of two layouts: runs of the leading axes, or single axes that all tensors share."""
    shapes, rank = [source.shape for source in sources], len(shape)

    def keeps_runs(count: int) -> bool:
        fits = all(math.prod(own) % count == 0 for own in shapes)
        return fits and _commutes(terms, shape, count, lambda t: t.reshape(count, -1), passes)

    def keeps_axis(axis: int) -> bool:
        fits = all(len(own) == rank and own[axis] == shape[axis] for own in shapes)
        return fits and _commutes(terms, shape, shape[axis], lambda t: t.movedim(axis, 0), passes)

    leading = sorted({math.prod(shape[:end]) for end in range(rank + 1)}, reverse=True)
    count = next(n for n in leading if n == 1 or (terms and keeps_runs(n)))
    apart = [axis for axis in range(rank) if terms and shape[axis] > 1 and keeps_axis(axis)]
    if math.prod(shape[axis] for axis in apart) > count:
        axes = [axis for axis in range(rank) if axis not in apart]
        return gauges.by_line(sources, shapes, axes, passes), shape
    return gauges.by_block(sources, count, passes), (count, math.prod(shape) // count)


def _commutes(
    terms: list[Term], shape: Shape, count: int, groups: Callable[[Tensor], Tensor], passes: Passes
) -> bool:
    """Whether scaling each of `count` groups of the arguments scales that group of the output.

    Args:
        groups: a view of a contiguous tensor, with the groups along its first axis.
    """
    generator, like = torch.Generator().manual_seed(0), passes.context.zeros(())
    factors = 1 + torch.rand(count, generator=generator).to(like)
    noise = {s: torch.randn(s.shape, generator=generator).to(like) for s, _ in terms}

    def rescaled(tensor: Tensor) -> Tensor:
        copy = tensor.clone(memory_format=torch.contiguous_format)
        groups(copy).movedim(0, -1).mul_(factors)
        return copy

    after = rescaled(applied(terms, noise.__getitem__, shape, passes.context))
    before = applied(terms, lambda s: rescaled(noise[s]), shape, passes.context)
    return bool((after - before).norm() < torch.finfo(like.dtype).eps ** 0.5 * after.norm())

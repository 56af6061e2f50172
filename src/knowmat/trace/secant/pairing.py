"""Which call and which value of the baseline's pass stands for each of the input's."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.quiver import Arrow, Gather, Scale, View
from knowmat.trace.modules import ModuleCall
from knowmat.trace.tape import Call, Place, Tape, Value

_PICKS = {"index", "_unsafe_index", "index_select", "masked_select"}


def paired(ours: Tape, theirs: Tape) -> tuple[dict[Call, Call], dict[Value, Value]]:
    """Each of our calls and varying values, with theirs. Passes that differ are refused."""
    calls: dict[Call, Call] = {}
    values = {ours.input: theirs.input}
    last, routing = None, routers(ours)
    for own, other in zip_longest(ours.calls, theirs.calls):
        if own is None or other is None or not _are_alike(own, other, values):
            raise _other_branch(ours, theirs, len(calls), last)
        # Groups of other rows may happen to have the same sizes. Their rows are still no pairs.
        if own.place and own.place.call in routing and _picks_other_rows(own, other):
            raise other_branch(f"{own.place} takes other rows.")
        calls[own], last = other, own.place or last
        values.update(zip(own.outputs, other.outputs, strict=True))
    ends = ours.output, theirs.output
    if not _same(*ends, values) or not (ends[0].varying or ends[0].tensor.equal(ends[1].tensor)):
        raise other_branch("The model returns another tensor at the baseline than at the input.")
    return calls, values


def other_branch(difference: str) -> InvalidInput:
    return InvalidInput(
        f"The baseline takes another branch than the input. {difference} Choose a baseline that "
        "takes the input's branches, or write the choice with torch.where. Routing by a mask "
        "needs a module of its own."
    )


def are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    """Quick for a weight, which is the same memory in both passes. NaN equals NaN."""
    if first is None or second is None:
        return first is second
    if first.layout != torch.strided or second.layout != torch.strided:
        first, second = first.to_sparse_coo().coalesce(), second.to_sparse_coo().coalesce()
        return first.indices().equal(second.indices()) and first.values().equal(second.values())
    if (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride()):
        return True
    return first.equal(second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _are_alike(own: Call, other: Call, values: dict[Value, Value]) -> bool:
    if own.name != other.name or _where(own.place) != _where(other.place):
        return False
    if [_form(v) for v in own.outputs] != [_form(v) for v in other.outputs]:
        return False
    if own.frozen is not None and other.frozen is not None:
        paths = [[path for _, path in form.terms] for form in (own.frozen, other.frozen)]
        if not _same(paths[0], paths[1], values):
            return False
    if not _same(list(own.choices.values()), list(other.choices.values()), values):
        return False
    return own.args.keys() == other.args.keys() and all(
        _same(argument, other[name], values) for name, argument in own.args.items()
    )


def routers(tape: Tape) -> set[ModuleCall | None]:
    """The module calls that put rows into groups, whose sizes follow the input."""
    places = ((call.place, call.is_ragged) for call in tape.calls if call.place)
    return {p.call for p, is_ragged in places if is_ragged or p.operation == "_grouped_mm"}


def _picks_other_rows(own: Call, other: Call) -> bool:
    pairs = zip(own.choices, other.choices, strict=True)
    return own.name in _PICKS and not all(a.tensor.equal(b.tensor) for a, b in pairs)


def _where(place: Place | None) -> object:
    """Not the module itself, since `forward` may make a new one in each pass."""
    return place and (place.line, place.call and type(place.call.module))


def _form(value: Value) -> object:
    return value.shape, value.dtype, value.varying


def _same(own: Any, other: Any, values: dict[Value, Value]) -> bool:
    """A constant's numbers may differ. Whether they do is asked where that matters."""
    if isinstance(own, Value):
        if not isinstance(other, Value) or _form(own) != _form(other):
            return False
        return not own.varying or values.get(own) is other
    if isinstance(own, list | tuple):
        is_alike = isinstance(other, list | tuple) and len(own) == len(other)
        return is_alike and all(_same(a, b, values) for a, b in zip(own, other, strict=True))
    if isinstance(own, Arrow):
        return type(own) is type(other) and _same(_numbers(own), _numbers(other), values)
    if isinstance(own, Tensor):
        return isinstance(other, Tensor) and own.shape == other.shape and are_equal(own, other)
    return own == other or (own != own and other != other)


def _numbers(arrow: Arrow) -> tuple[Any, ...]:
    """Those of the arrows that a read through a view can have."""
    if isinstance(arrow, View):
        return arrow.order, arrow.strides, arrow.offset
    if isinstance(arrow, Gather):
        return (arrow.index,)
    return (arrow.factor,) if isinstance(arrow, Scale) else ()


def _other_branch(ours: Tape, theirs: Tape, first: int, last: Place | None) -> InvalidInput:
    own, other = (
        next((str(call.place) for call in tape.calls[first:] if call.place), "nothing more")
        for tape in (ours, theirs)
    )
    after = "" if last is None else f"After {last}, "
    if own == other:
        return other_branch(f"{after}{own} gets other shapes or arguments.")
    return other_branch(
        f"{after}{'the' if after else 'The'} input runs {own}, and the baseline {other}."
    )

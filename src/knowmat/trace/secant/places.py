"""Which entries of an operation's output each entry of a mask or an index chooses."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.quiver import Adjoint, Arrow, Gather, Shape
from knowmat.trace.secant import gauges
from knowmat.trace.secant.gauges import Gauge
from knowmat.trace.secant.passes import Passes
from knowmat.trace.tape import Call, Value

# Each of these writes where the other reads.
_READERS = {
    **dict.fromkeys(["scatter", "scatter_add", "scatter_reduce"], "gather"),
    **dict.fromkeys(["index_add", "index_copy", "index_fill", "index_reduce"], "index_select"),
    **dict.fromkeys(["index_put", "_index_put_impl", "_unsafe_index_put"], "index"),
}


@dataclass(frozen=True, eq=False)
class Writes:
    """The entries that a scattering operation writes, in the shape in which it takes them.

    Attributes:
        places: takes each from its place in the output: at the input, and at the baseline.
        gauge: 1 for those whose place has changed.
    """

    places: tuple[Gather, Gather]
    gauge: Gauge

    def to_output(self, at_baseline: bool) -> Arrow:
        return Adjoint.of(self.places[at_baseline])


def writes_of(call: Call, out: Value, passes: Passes) -> Writes | None:
    """None for any other operation, and for one that writes through a mask."""
    reader = _READERS.get(call.name)
    if reader is None or not out.shape or _has_mask(call):
        return None
    numbers = torch.arange(math.prod(out.shape), device=passes.context.device).view(out.shape)
    ours, theirs = (_read(reader, own, numbers) for own in (call, passes.calls[call]))
    shape = tuple(ours.shape)
    own = [_as_read(reader, call, choice, shape, passes) for choice in call.choices]
    places = Gather(out.shape, shape, ours), Gather(out.shape, shape, theirs)
    return Writes(places, gauges.any_of(own, shape))


def chosen_gauges(call: Call, out: Value, passes: Passes) -> list[Gauge] | None:
    """For the call's choices, laid out as the outputs that they choose. None if unknown."""
    name, shape = call.name, out.shape
    if writes := writes_of(call, out, passes):
        return [writes.gauge.through(writes.to_output(end)) for end in (False, True)]
    found = []
    for choice, value in call.choices.items():
        gauge, rank = gauges.by_entry([value], value.shape, passes), len(value.shape)
        if name in ("where", "masked_fill") or (
            name.startswith("nll_loss") and value.shape == shape
        ):
            found.append(gauge)
        elif name.startswith("max_unpool"):
            found.append(gauge.summed(range(rank - int(name[-2]), rank)))
        elif _READERS.get(name) == "index" and len(_given(call)) == 1:  # As in z[z < 0] = 0.
            found.append(gauge.followed_by(len(shape) - _given(call)[0] - rank))
        elif name in ("gather", "take", "embedding", "index_select", "index", "_unsafe_index"):
            if _has_mask(call) or not shape:
                return None
            found.append(_as_read(name, call, choice, shape, passes))
        else:
            return None
    return found


def _as_read(reader: str, call: Call, choice: Value, shape: Shape, passes: Passes) -> Gauge:
    """The gauge of one index, so that it broadcasts against what is read with it."""
    gauge = gauges.by_entry([call.choices[choice]], choice.shape, passes)
    if reader in ("gather", "take", "embedding"):
        return gauge.followed_by(len(shape) - len(choice.shape))
    if reader == "index_select":
        return gauge.followed_by(len(shape) - 1 - call["dim"] % len(shape))
    given = _given(call)
    # Indices with a gap between them move their axes to the front.
    first = given[0] if given[-1] - given[0] + 1 == len(given) else 0
    rank = max(len(call["indices"][axis].shape) for axis in given)
    return gauge.followed_by(len(shape) - first - rank)


def _read(reader: str, call: Call, numbers: Tensor) -> Tensor:
    if reader == "index":
        return numbers[tuple(slice(None) if i is None else i.tensor for i in call["indices"])]
    return getattr(numbers, reader)(call["dim"], call["index"].tensor % numbers.shape[call["dim"]])


def _given(call: Call) -> list[int]:
    """The axes that have an index."""
    return [axis for axis, index in enumerate(call["indices"]) if index is not None]


def _has_mask(call: Call) -> bool:
    indices = call.args.get("indices")
    return isinstance(indices, list) and any(i and not i.tensor.dtype.is_signed for i in indices)

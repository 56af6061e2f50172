"""Which head and which query position each unit of an attention belongs to.

The shape of the weights does not say: chunks, windows and heads share its first axes, and one
attention may be several products. So each unit is followed to the output projection. There a head
is a run of features, and a query position is a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.quiver import Arrow, Conv, MatMul, Quiver, Shape
from knowmat.quiver.moves import moved_labels
from knowmat.quiver.positions import compact
from knowmat.trace.layers import Heads, Layers, numbered


@dataclass(frozen=True, eq=False)
class HeadMap:
    """One attention.

    Attributes:
        shape: (heads, query positions).
        cells: for the vertex of each of its products, each unit's flat place in `shape`. They are
            stacks of matrices, broadcast along the head's width.
    """

    shape: Shape
    cells: dict[int, Tensor]

    def heads(self, vertex: int) -> Tensor:
        """The head of each unit, as a stack of matrices that is broadcast along the width."""
        cells = self.cells[vertex]
        return (compact(cells[None])[0] // self.shape[1]).expand(cells.shape)

    def summed(self, vertex: int, units: Tensor) -> Tensor:
        """(rows, *the vertex's shape) -> (rows, heads, query positions)."""
        cells = self.cells[vertex][None]
        lines = compact(cells)
        sums = units.reshape(-1, *cells.shape[1:]).sum_to_size(len(units), *lines.shape[1:])
        total = units.new_zeros(len(units), math.prod(self.shape))
        return total.index_add_(1, lines.flatten(), sums.flatten(1)).view(-1, *self.shape)


@dataclass(frozen=True, eq=False)
class _Arrival:
    """Where a product's lines are when they are first mixed, as (matrices, queries).

    Attributes:
        firsts, rows: each line's first feature and its row at `vertex`. Those that never arrive
            have -1.
        shape: how many rows and features there are.
    """

    vertex: int
    firsts: Tensor
    rows: Tensor
    shape: Shape


def head_maps(quiver: Quiver, layers: Layers, device: torch.device) -> dict[str, HeadMap]:
    """By name, in order. A module's products that meet in one tensor are one attention."""
    groups: dict[object, list[tuple[Heads, _Arrival | None]]] = {}
    for product in layers.attentions:
        arrival = _arrival(quiver, product, device)
        if product.vertex or product.is_usual:
            key = product if arrival is None else (product.call, arrival.vertex)
            groups.setdefault(key, []).append((product, arrival))
    names = numbered(layers.name_of(group[0][0].call) or "attention" for group in groups.values())
    found = {}
    for name, group in zip(names, groups.values(), strict=True):
        (first, own), arrived = group[0], [(p, a) for p, a in group if a is not None]
        if own is not None and (len(group) > 1 or not _keeps_layout(quiver, first, own)):
            found[name] = _by_arrival(arrived)
        elif first.is_usual:
            found[name] = _by_layout(first, quiver, device)
        else:
            raise UnsupportedOperation(
                f"The heads of {name!r} cannot be told from its chunks or windows, since they are "
                "never put side by side for an output projection. Use M.through on that module."
            )
    return found


def _keeps_layout(quiver: Quiver, product: Heads, arrival: _Arrival) -> bool:
    """A usual layout stands, unless the projection shows that it holds windows or folded heads."""
    if not product.is_usual:
        return False
    windows, heads, queries, _ = product.layout
    firsts, arrives = arrival.firsts, arrival.firsts >= 0
    count = len(firsts[arrives].unique())
    pairs = sum(len(own[own >= 0].unique()) for own in firsts)  # Of a matrix and a head.
    positions = _rows_before(quiver, product.vertex or 0)
    if not arrives.any(1).all():
        return True
    if pairs > max(len(firsts), count):  # Each sample of a batch may hold the same folded heads.
        return positions != arrival.shape[0] or arrival.shape[0] >= windows * queries
    if count < heads:  # Heads that share a projection are stacked just as windows are.
        return windows * queries == positions
    return count == heads and not arrives.all()


def _rows_before(quiver: Quiver, vertex: int) -> int | None:
    """How many positions the last weight layer before `vertex` has."""
    for edge in reversed(quiver.edges):
        shape = edge.arrow.target
        if edge.target < vertex and (axis := _axis_read(edge.arrow, len(shape))) is not None:
            return math.prod(shape) // shape[axis]
    return None


def _by_arrival(products: Sequence[tuple[Heads, _Arrival]]) -> HeadMap:
    firsts = torch.cat([arrival.firsts.flatten() for _, arrival in products]).unique()
    firsts, count = firsts[firsts >= 0], products[0][1].shape[0]
    cells = {}
    for product, arrival in products:
        heads = torch.bucketize(arrival.firsts, firsts)
        places = heads * count + arrival.rows.clamp(min=0)  # What is dropped contributes nothing.
        cells[product.vertex or 0] = _for_each_unit(places, product)
    return HeadMap((len(firsts), count), cells)


def _by_layout(product: Heads, quiver: Quiver, device: torch.device) -> HeadMap:
    """Positions go window by window."""
    windows, heads, queries, _ = product.layout
    shape = heads, windows * queries
    if not product.vertex:
        return HeadMap(shape, {})
    lines = torch.arange(math.prod(shape), device=device).view(heads, windows, queries)
    lines = lines.transpose(0, 1).reshape(-1, _queries(quiver, product))
    return HeadMap(shape, {product.vertex: _for_each_unit(lines, product)})


def _for_each_unit(lines: Tensor, product: Heads) -> Tensor:
    units = lines[..., None].expand(-1, -1, product.layout[3])
    return units.mT if product.width_first else units


def _queries(quiver: Quiver, product: Heads) -> int:
    """How many each of the product's matrices has."""
    shape = quiver.shapes[product.vertex or 0]
    return (shape if len(shape) > 1 else (*shape, 1))[-1 if product.width_first else -2]


def _arrival(quiver: Quiver, product: Heads, device: torch.device) -> _Arrival | None:
    """None unless the heads then lie side by side along one axis, and the positions on others."""
    if not product.vertex or not (found := _followed(quiver, product.vertex, device)):
        return None
    vertex, labels, reader = found
    places = labels.new_full((quiver.size(product.vertex) + 1,), -1)
    places[labels.flatten()] = torch.arange(labels.numel(), device=device)
    queries, width = _queries(quiver, product), product.layout[3]
    places = places[1:].view(-1, *((width, queries) if product.width_first else (queries, width)))
    places = places.mT if product.width_first else places
    arrives = places.amin(2) >= 0
    if not arrives.any() or not labels.ndim or not arrives.equal(places.amax(2) >= 0):
        return None
    ends = torch.unravel_index(places[..., [0, -1]][arrives][0], labels.shape)
    axes = [axis for axis, (first, last) in enumerate(ends) if first != last]
    read = _axis_read(reader, labels.ndim)
    axis = axes[0] if axes else labels.ndim - 1 if read is None else read
    size, stride = labels.shape[axis], math.prod(labels.shape[axis + 1 :])
    features = (places if stride == 1 else places // stride) % size
    starts = places - features * stride  # Where each unit's row has its first feature.
    count, matrices = labels.numel() // size, len(places)
    # Where a single position came in, the queries are heads that share their keys.
    has_positions = arrives.any(0).sum() > 1 and _rows_before(quiver, product.vertex) != 1
    is_flattened = count == 1 and has_positions
    # With no projection, an axis of the width alone may be one head's or each head's own.
    has_more_axes = sum(n > 1 for n in labels.shape) > (queries > 1) + (width > 1)
    is_apart = size == width and matrices > 1 and read != axis and has_more_axes
    is_torn = (starts != starts[..., :1]).any()
    if is_torn or is_flattened or is_apart:
        return None
    rows = places[..., 0] // (stride * size) * stride + places[..., 0] % stride
    return _Arrival(vertex, features.amin(2).masked_fill_(~arrives, -1), rows, (count, size))


def _axis_read(arrow: Arrow | None, rank: int) -> int | None:
    """The axis of features, if the arrow is a weight layer."""
    if isinstance(arrow, MatMul) and (arrow.weight.ndim == 2 or arrow.weight.stride(0) == 0):
        return rank - 2 if arrow.left else rank - 1
    return 1 if isinstance(arrow, Conv) else None


def _followed(
    quiver: Quiver, start: int, device: torch.device
) -> tuple[int, Tensor, Arrow | None] | None:
    """The first vertex where the units of `start` are mixed, their numbers there, and by what.

    The numbers are from 1, with 0 for any other unit. None if the units are added to one another,
    or if some go on by another way.
    """
    numbers = torch.arange(1, quiver.size(start) + 1, device=device)
    held = {start: numbers.view(1, *quiver.shapes[start])}
    found, is_missing = None, numbers.new_ones(len(numbers) + 1, dtype=torch.bool)
    is_missing[0] = False
    for edge in quiver.edges:
        if edge.source not in held:
            continue
        if (moved := moved_labels(edge.arrow, held[edge.source])) is not None:
            if (before := held.get(edge.target)) is not None:
                if ((before != moved) & (before * moved > 0)).any():
                    return None
                held[edge.target] = moved.maximum(before)
            elif moved.any():
                held[edge.target] = moved
        elif found is None:
            found = edge.source, held[edge.source][0], edge.arrow
            if not is_missing.index_fill_(0, found[1].flatten(), False).any():
                return found
        elif is_missing[held[edge.source]].any():
            return None
    if found and quiver.output in held and is_missing[held[quiver.output]].any():
        return None
    return found or (max(held), held[max(held)][0], None)

"""Which part of the input each unit stands for, found by following the arrows.

A unit has a box: a range along each of some axes of the input. Moves carry it along, a convolution
gives its output the box of the cell that the stride leaves to it, and a matrix product joins the
boxes of all that it mixes. Where terms meet, a unit takes the smallest box, so a residual stream
keeps its positions beside attention. Of equal ones it takes that nearest to the input, so a
recurrent state stands for the step that it has just read.

A graph's nodes have no order, so a range of them means nothing. What a node gathers stands for
that node, and any other mix of nodes for no position.

Boxes are integer stacks, (2 × axes, *shape). Each axis has the distance from the box's start to
the axis's end, and then the box's end. So a maximum joins two boxes, and zeros are the empty box.
"""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.quiver.arrow import Adjoint, Arrow, Identity, Scale, Shape
from knowmat.quiver.attention import FrozenWeights, FusedAttention
from knowmat.quiver.graph import Edge, Quiver
from knowmat.quiver.moves import Gather, View, moved_labels
from knowmat.quiver.nodes import collects, is_halfway, jumps, picks
from knowmat.quiver.weights import Conv, MatMul


def position_axes(quiver: Quiver, start: Tensor, lengths: Sequence[int]) -> list[int]:
    """Which axes of the boxes `start` are not mixed by the first full weight layer they reach."""
    unordered: set[int] = set()
    for vertex, boxes in boxes_along(quiver, start, lengths, unordered):
        arrows = [edge.arrow for edge in quiver.incoming[vertex] if not collects(edge)]
        if any(map(_is_full_weight_layer, arrows)) and (boxes := compact(boxes)).any():
            widest = extents(boxes, lengths).flatten(1).amax(1).tolist()
            kept = [axis for axis, length in enumerate(lengths) if widest[axis] < length]
            # A layer on each edge mixes two nodes, and no more.
            has_rows = any(math.prod(arrow.target[:-1]) > 1 for arrow in arrows)
            return kept or sorted(unordered if has_rows else ())
    return list(range(len(lengths)))


def own_boxes(shape: Sequence[int], axes: Sequence[int], device: torch.device) -> Tensor:
    """Each entry of a tensor as the box of its own index along `axes`."""
    rows = []
    for axis in axes:
        index = torch.arange(shape[axis], dtype=torch.int32, device=device)
        index = index.view(-1, *(1,) * (len(shape) - axis - 1))
        rows += [(shape[axis] - index).expand(*shape), (index + 1).expand(*shape)]
    return torch.stack(rows)


def boxes_along(
    quiver: Quiver, start: Tensor, lengths: Sequence[int], unordered: set[int] | None = None
) -> Iterator[tuple[int, Tensor]]:
    """The boxes at each vertex in turn, given those at the input and the length of each axis.

    Args:
        unordered: gets the axes that turn out to be a graph's nodes.
    """
    held, steps = {0: start}, {0: 0.0}
    unordered = set() if unordered is None else unordered
    for vertex, incoming in enumerate(quiver.incoming):
        edges = sorted(incoming, key=lambda edge: steps[edge.source])
        terms = [_along(edge, held[edge.source], lengths, unordered) for edge in edges]
        if vertex:
            steps[vertex] = steps[edges[0].source] + 1 if edges else torch.inf
            empty = start.new_zeros(()).expand(len(start), *quiver.shapes[vertex])
            held[vertex] = _smallest(terms, lengths) if terms else empty
        if is_halfway(quiver, vertex):
            # The operation's last arrow needs the boxes from before its first.
            held[vertex] = held[edges[0].source]
            yield vertex, empty
        else:
            yield vertex, held[vertex]
        for edge in edges:
            if quiver.last_reader[edge.source] == vertex:
                held.pop(edge.source, None)


def extents(boxes: Tensor, lengths: Sequence[int]) -> Tensor:
    """(axes, *shape). It is negative for an empty box."""
    return boxes[0::2] + boxes[1::2] - _along_first(lengths, boxes)


def centres(boxes: Tensor, lengths: Sequence[int]) -> Tensor:
    """(axes, *shape), where entry i of an axis reaches from i to i + 1."""
    return (_along_first(lengths, boxes) - boxes[0::2] + boxes[1::2]) / 2


def is_local(boxes: Tensor, lengths: Sequence[int]) -> Tensor:
    """Whether each box is neither empty nor the whole input."""
    sides = extents(boxes, lengths)
    return (sides > 0).all(0) & (sides < _along_first(lengths, boxes)).any(0)


def compact(boxes: Tensor) -> Tensor:
    """The boxes, with size 1 along each axis that only repeats them."""
    return boxes[(slice(None), *(slice(None if step else 1) for step in boxes.stride()[1:]))]


def _along_first(lengths: Sequence[int], boxes: Tensor) -> Tensor:
    return boxes.new_tensor(lengths).view(-1, *(1,) * (boxes.ndim - 1))


def _is_full_weight_layer(arrow: Arrow) -> bool:
    if isinstance(arrow, MatMul):
        return arrow.weight.ndim == 2 or arrow.weight.stride(0) == 0
    return isinstance(arrow, Conv) and arrow.groups == 1


def _volume(boxes: Tensor, lengths: Sequence[int]) -> Tensor:
    """It is infinite for an empty box."""
    sides = extents(boxes, lengths)
    return sides.float().prod(0).masked_fill(sides[0] <= 0, torch.inf)


def _smallest(terms: list[Tensor], lengths: Sequence[int]) -> Tensor:
    best, *others = map(compact, terms)
    for other in others:
        best = torch.where(_volume(other, lengths) < _volume(best, lengths), other, best)
    return best.expand_as(terms[0])


def _joined(boxes: Tensor, axis: int, lengths: Sequence[int]) -> Tensor:
    """One box for all along `axis`, less those around the smallest, such as a pooled feature's."""
    around_all = boxes.amax(axis, keepdim=True)
    if torch.equal(around_all, boxes.amin(axis, keepdim=True)):
        return around_all
    where = _volume(boxes, lengths)[None].min(axis, keepdim=True).indices
    smallest = boxes.take_along_dim(where, axis)
    beside = (boxes < smallest).any(0)
    return torch.maximum(smallest, (boxes * beside).amax(axis, keepdim=True))


def _along(edge: Edge, boxes: Tensor, lengths: Sequence[int], unordered: set[int]) -> Tensor:
    if collects(edge):
        return _collected(boxes, edge.arrow.target, lengths)
    carried = _carried(edge.arrow, boxes, lengths)
    if picks(edge):
        single = (extents(compact(boxes), lengths) <= 1).flatten(1).all(1).tolist()
        unordered.update(a for a, own in enumerate(single) if own and jumps(carried[2 * a + 1]))
    if unordered and not isinstance(edge.arrow, Identity | Scale | View):
        carried = compact(carried).clone()
        for axis in unordered:
            rows = carried[2 * axis : 2 * axis + 2]
            rows.masked_fill_(extents(rows, [lengths[axis]]) > 1, lengths[axis])
    return carried.expand(len(boxes), *edge.arrow.target)


def _collected(boxes: Tensor, target: Shape, lengths: Sequence[int]) -> Tensor:
    """Where messages are summed by node, row i stands for node i, wherever they came from."""
    source, found = boxes.shape[1:], []
    for number, length in enumerate(lengths):
        ends = boxes[2 * number + 1]
        axes = [a for a in range(ends.ndim) if (ends != ends.narrow(a, 0, 1)).any()]
        if len(source) != len(target):
            axes = []
        elif not axes:  # All messages come from one node.
            axes = [a for a, size in enumerate(target) if source[a] != size]
        if len(axes) == 1 and target[axes[0]] == length:
            found.append(own_boxes(target, axes, boxes.device))
        elif source == target:
            found.append(boxes[2 * number : 2 * number + 2])
        else:
            found.append(boxes.new_full((2, *target), length))
    return torch.cat(found)


def _carried(arrow: Arrow, boxes: Tensor, lengths: Sequence[int]) -> Tensor:
    if (moved := moved_labels(arrow, boxes)) is not None:
        return moved
    if isinstance(arrow, Adjoint):
        joined = _scattered(arrow.arrow, boxes)
    elif isinstance(arrow, MatMul):
        joined = _joined(compact(boxes), -2 if arrow.left else -1, lengths)
    elif isinstance(arrow, FrozenWeights):
        joined = _joined(compact(boxes), -2, lengths)
    elif isinstance(arrow, FusedAttention):  # An output stands for its query, if that has a place.
        queries = (*arrow.target[:-1], arrow.scores.query.shape[-1])
        joined = _joined(boxes[:, : math.prod(queries)].reshape(-1, *queries), -1, lengths)
        joined = joined.where(joined.any(0), boxes.amax(1).view(-1, *(1,) * len(queries)))
    elif isinstance(arrow, Conv):
        joined = _convolved(arrow, compact(boxes), lengths)
    elif len(arrow.source) == len(arrow.target):
        joined = compact(boxes)
        for axis, size in enumerate(arrow.target, 1):
            joined = _resized(joined, axis, size)
    elif isinstance(arrow, Gather) and arrow.windows is not None:
        joined = boxes.flatten(1)[:, arrow.windows()].amax(-1)
    else:
        joined = compact(boxes).flatten(1).amax(1).view(-1, *(1,) * len(arrow.target))
    return _whole_if_merged(joined, boxes, lengths).expand(len(boxes), *arrow.target)


def _whole_if_merged(joined: Tensor, before: Tensor, lengths: Sequence[int]) -> Tensor:
    """Where all boxes have merged into one along an axis, it takes in the margins too.

    Unpadded convolutions leave margins, and a mean of all the rest stands for no position.
    """
    flat = joined.flatten(1)
    common = flat.amin(1) * (flat.amin(1) == flat.amax(1))
    for axis, length in enumerate(lengths):
        rows = slice(2 * axis, 2 * axis + 2)
        side = int(common[rows].sum()) - length
        if 0 < side < length:
            sides = extents(compact(before[rows]), [length])
            if ((sides > 0) & (sides < side)).any():
                joined = joined.clone()
                joined[rows] = length
    return joined


def _scattered(move: Arrow, boxes: Tensor) -> Tensor:
    """Through the transpose of a move: a sum."""
    targets = torch.arange(torch.Size(move.source).numel(), device=boxes.device)
    index = move.push(targets.view(1, *move.source)).reshape(1, -1).expand(len(boxes), -1)
    joined = boxes.new_zeros(len(boxes), len(targets))
    joined.scatter_reduce_(1, index, boxes.reshape(len(boxes), -1), "amax")
    return joined.view(len(boxes), *move.source)


def _convolved(conv: Conv, boxes: Tensor, lengths: Sequence[int]) -> Tensor:
    if boxes.shape[2] > 1:
        boxes = _joined(boxes.unflatten(2, (conv.groups, -1)), 3, lengths).squeeze(3)
        if conv.groups > 1:
            boxes = boxes.repeat_interleave(conv.target[1] // conv.groups, 2)
    for space, count in enumerate(conv.target[2:]):
        axis, stride = 3 + space, conv.stride[space]
        if conv.transposed or count == 1 or boxes.shape[axis] == 1:
            boxes = _resized(boxes, axis, count)
            continue
        # The cell of one stride that lies in the middle of the kernel.
        reach = (conv.weight.shape[2 + space] - 1) * conv.dilation[space] + 1
        first = (reach - stride + 1) // 2 - conv.padding[space]
        index = torch.arange(first, first + count * stride, device=boxes.device)
        cells = boxes.index_select(axis, index.clamp(0, boxes.shape[axis] - 1))
        boxes = cells.unflatten(axis, (count, stride)).amax(axis + 1)
    return boxes


def _resized(boxes: Tensor, axis: int, size: int) -> Tensor:
    if boxes.shape[axis] in (1, size):
        return boxes
    lines = boxes.movedim(axis, -1)
    pooled = F.adaptive_max_pool1d(lines.reshape(-1, 1, lines.shape[-1]).float(), size)
    return pooled.view(*lines.shape[:-1], size).movedim(-1, axis).to(boxes.dtype)

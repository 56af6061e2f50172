"""Where the contributions lie at each depth of a traced model, by position in the input."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.contract.traced import Traced
from knowmat.core.given import Part, main_parts
from knowmat.core.memory import allocate
from knowmat.core.pytorch import widest
from knowmat.inside.heatmap import DepthMap, DepthMaps
from knowmat.inside.sweep import Reader
from knowmat.quiver import Adjoint, Arrow, Conv, Gather, Identity, Quiver, Scale, View, positions
from knowmat.quiver.attention import FusedAttention
from knowmat.quiver.moves import is_distinct_view
from knowmat.quiver.parts import Stretch, single_cuts
from knowmat.trace.layers import Layers

# A finer map says nothing more to the eye, and every class would store one for each depth.
_MOST_CELLS = 4096


@dataclass(frozen=True, eq=False)
class _Grid:
    """The cells of one cut.

    Attributes:
        centres: for each axis, where the cells' middles are in the input.
        cells: each unit's flat cell. One past the last stands for no position.
    """

    centres: tuple[Tensor, ...]
    cells: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.centres))


def map_readers(traced: Traced, rows: int, parts: Sequence[Part]) -> list["MapReader"]:
    """One for each input that has a heat map of its own. The other inputs count as biases.

    With a baseline they count as unchanged, so that each map sums to its own input's columns.
    """
    whole = traced.trace.quiver
    if len(parts) == 1:
        return [MapReader(traced, rows, whole, {v: v for v in range(len(whole.shapes))})]
    readers = []
    for part in main_parts(parts):
        stretch = _from_input(whole, part)
        if stretch is None:
            readers.append(MapReader(traced, rows, Quiver((part.shape,), ()), {}))
        else:
            readers.append(MapReader(traced, rows, *stretch.as_quiver(None, None)))
            if traced.trace.start is not None:
                readers[-1].follow_alone(traced, part)
    return readers


def _from_input(quiver: Quiver, part: Part) -> Stretch | None:
    """From one of several inputs to the output. None if nothing passes."""
    for edge in quiver.edges:
        if edge.source == 0 and isinstance(edge.arrow, View) and edge.arrow.offset == part.first:
            return Stretch.of(quiver, edge.target, quiver.output)
    return None


class MapReader(Reader):
    """Sums the contributions at each cut of `quiver`, which leads from one input to the output.

    Args:
        numbers: the number in `quiver` of each vertex of the trace. Empty if nothing passes.

    Attributes:
        cuts: the name and the shape of each map.
    """

    def __init__(self, traced: Traced, rows: int, quiver: Quiver, numbers: dict[int, int]) -> None:
        x = self._x = traced.trace.x.new_zeros(()).expand(quiver.shapes[0])
        self._from_baseline = traced.trace.start is not None
        self._axes, has_positions = (
            position_axes(quiver, x) if numbers else (axes_by_shape(x), False)
        )
        self._lengths = [x.shape[axis] for axis in self._axes]
        layers = traced.trace.layers
        layers = layers if quiver is traced.trace.quiver else layers.within(numbers)
        self._names = _cut_names(quiver, layers) if has_positions else {0: "input"}
        start = positions.own_boxes(x.shape, self._axes, x.device)
        self._grids, self._at_output = _grids(quiver, start, self._lengths, self._names)
        self._classes = np.array(traced.classes) if numbers else None
        self.cuts = [(self._names[cut], grid.shape) for cut, grid in self._grids.items()]
        sizes = [math.prod(grid.shape) + 1 for grid in self._grids.values()]
        whole = allocate((rows, sum(sizes)), x, "Choose fewer classes.").zero_()
        self._sums = dict(zip(self._grids, whole.split(sizes, 1), strict=True))
        self._cut_at = {vertex: cut for vertex, cut in numbers.items() if cut in self._grids}
        self._cut_at |= {min(numbers): 0} if numbers else {}
        self.vertices: Collection[int] = self._cut_at.keys()
        self._own_changes: Mapping[int, Tensor] = {}

    def follow_alone(self, traced: Traced, part: Part) -> None:
        """Read the changes that this input makes, in place of those that all inputs make."""
        own = torch.zeros_like(traced.trace.x)
        own[0, part.columns] = traced.trace.x[0, part.columns]
        self._own_changes, self.vertices = traced.trace.quiver.activations(own, self.vertices), ()

    def slopes(self, vertex: int, rows: slice, slopes: Tensor) -> None:
        if vertex in self._own_changes:
            self.units(vertex, rows, slopes * self._own_changes[vertex])

    def units(self, vertex: int, rows: slice, contributions: Tensor) -> None:
        cut = self._cut_at[vertex]
        cells, sums = self._grids[cut].cells, self._sums[cut]
        units = contributions.sum_to_size(len(contributions), *cells.shape).flatten(1)
        total = units.new_zeros(len(units), sums.shape[1], dtype=widest(units))
        sums[rows] = total.index_add_(1, cells.flatten(), units.to(total.dtype))

    def maps(self, index: Tensor) -> DepthMaps:
        """After a sweep of the rows `index`."""
        maps = tuple(
            DepthMap(
                name=self._names[cut],
                centres=grid.centres,
                cells=self._sums[cut][:, :-1].reshape(len(index), *grid.shape),
                unplaced=self._sums[cut][:, -1],
            )
            for cut, grid in self._grids.items()
        )
        axes, lengths = tuple(self._axes), tuple(self._lengths)
        return DepthMaps(axes, lengths, maps, self._readout(index), self._from_baseline)

    def _readout(self, index: Tensor) -> Tensor:
        """(rows, axes): each output's own position, or else NaN."""
        if self._classes is None:
            return self._x.new_full((len(index), len(self._axes)), torch.nan)
        boxes = self._at_output[..., None]
        places = np.unravel_index(self._classes[index.tolist()], boxes.shape[1:])
        boxes = boxes[:, *(along.tolist() for along in places)]
        centres = positions.centres(boxes, self._lengths)
        is_local = positions.is_local(boxes, self._lengths)
        return centres.masked_fill(~is_local, torch.nan).T.to(self._x)


def position_axes(quiver: Quiver, x: Tensor) -> tuple[list[int], bool]:
    """The input's axes that a heat map has, and whether any layer keeps them apart."""
    axes = _long_axes(x)
    lengths = [x.shape[axis] for axis in axes]
    kept = positions.position_axes(quiver, positions.own_boxes(x.shape, axes, x.device), lengths)
    if kept:
        return [axes[number] for number in kept], True
    return axes_by_shape(x), False


def axes_by_shape(x: Tensor) -> list[int]:
    """The axes to take as positions where the graph does not tell: all but an image's channels."""
    axes = _long_axes(x)
    if x.ndim == 4 and len(axes) == 3:
        axes.remove(min(axes, key=x.size))
    elif x.ndim == 3 and x.shape[:2] == (1, 1):
        axes = [1]  # A text of one token.
    return axes


def _long_axes(x: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size > 1] or [x.ndim - 1]


def _cut_names(quiver: Quiver, layers: Layers) -> dict[int, str]:
    """The input, and each cut that differs from the next by more than a move or a factor."""
    layer_at = layers.by_vertex()
    cuts = single_cuts(quiver)
    names, name, is_input = {0: "input"}, "", True
    for vertex, following in zip(cuts, [*cuts[1:], None], strict=True):
        name = layer_at.get(vertex, name)
        edges = [] if following is None else quiver.incoming[following]
        if len(edges) == 1 and edges[0].source == vertex and _keeps_contributions(edges[0].arrow):
            continue
        if any(isinstance(edge.arrow, FusedAttention) for edge in edges):
            continue  # It only holds the queries, keys and values side by side.
        if not is_input and (place := layers.places.get(vertex)):
            names[vertex] = name or f"{layers.name_of(place.call)} ({place.operation})".lstrip()
        name, is_input = "", False
    return names


def _keeps_contributions(arrow: Arrow) -> bool:
    if isinstance(arrow, Adjoint):
        return is_distinct_view(arrow.arrow)
    if isinstance(arrow, Gather):
        return arrow.windows is None and math.prod(arrow.target) >= math.prod(arrow.source)
    return isinstance(arrow, Identity | Scale) or (isinstance(arrow, View) and not arrow.partial)


def _grids(
    quiver: Quiver, start: Tensor, lengths: list[int], cuts: dict[int, str]
) -> tuple[dict[int, _Grid], Tensor]:
    """The cells of each cut that has positions, and the boxes of the output's units."""
    grids = {}
    convolutions = [edge.arrow for edge in quiver.edges if isinstance(edge.arrow, Conv)]
    has_margins = any(map(_leaves_margins, convolutions))
    # Only a convolution shows that entries side by side are alike. Nodes and columns are not.
    is_signal = any(conv.weight[0, 0].numel() > 1 for conv in convolutions)
    for vertex, boxes in positions.boxes_along(quiver, start, lengths):
        if vertex in cuts:
            merges = len(lengths) > 1 or (is_signal and vertex > 0)
            if grid := _grid(positions.compact(boxes), lengths, vertex == 0, merges, has_margins):
                grids[vertex] = grid
    return grids, boxes


def _leaves_margins(conv: Conv) -> bool:
    sizes = zip(conv.source[2:], conv.target[2:], conv.stride, strict=True)
    return any(after * stride < before for before, after, stride in sizes)


def _grid(
    boxes: Tensor, lengths: list[int], is_input: bool, merges: bool, has_margins: bool
) -> _Grid | None:
    """`merges`: neighbouring cells are joined where there are too many."""
    local = positions.is_local(boxes, lengths) | is_input
    if not local.any():
        return None
    most = _MOST_CELLS if len(lengths) == 1 else round(_MOST_CELLS ** (1 / len(lengths)))
    cells, centres = torch.zeros_like(local, dtype=torch.long), []
    middles, occupied = positions.centres(boxes, lengths), 1
    for axis, length in enumerate(lengths):
        starts, ends = _outermost(boxes[2 * axis : 2 * axis + 2, local], length)
        occupied *= len(starts)
        starts, ends = _with_gaps(starts, ends, length, has_margins)
        step = math.ceil(len(starts) / most) if merges else 1
        last = torch.arange(step - 1, len(ends) + step - 1, step).clamp(max=len(ends) - 1)
        starts, ends = starts[::step], ends[last]
        borders = (ends[:-1] + starts[1:]) / 2
        cells = cells * len(starts) + torch.bucketize(middles[axis].contiguous(), borders)
        centres.append((starts + ends) / 2)
    cells = cells.masked_fill(~local, math.prod(map(len, centres)))
    return _Grid(tuple(centres), cells) if occupied > 1 or is_input else None


def _with_gaps(
    starts: Tensor, ends: Tensor, length: int, has_margins: bool
) -> tuple[Tensor, Tensor]:
    """With empty cells where the cut has no unit, so that nothing is spread onto those positions.

    The margins that an unpadded convolution leaves are no gap: the outermost cells read them.
    """
    side = int((ends - starts).min())
    gaps = torch.stack([F.pad(ends, (1, 0)), F.pad(starts, (0, 1), value=length)], 1).long()
    if has_margins:
        margin = min(int(starts[0]), length - int(ends[-1]))
        for gap in (gaps[0], gaps[-1]):
            gap *= gap[1] - gap[0] > 2 * (margin + side)
    wide = gaps[gaps[:, 1] - gaps[:, 0] >= side].tolist()
    empty = starts.new_tensor([n for a, b in wide for n in range(a, b - side + 1, side)])
    starts, order = torch.cat([starts, empty]).sort()
    return starts, torch.cat([ends, (empty + side).to(ends)])[order]


def _outermost(ranges: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The starts and ends, in order, of the boxes along one axis that lie in no other.

    So a cut that holds fine and coarse units, as in a U-Net, has the coarse cells.
    """
    starts = torch.arange(length, device=ranges.device)
    ends = ranges.new_zeros(length).scatter_reduce_(0, length - ranges[0].long(), ranges[1], "amax")
    reaches_further = ends.cummax(0).values.diff(prepend=ends.new_zeros(1)) > 0
    return starts[reaches_further], ends[reaches_further]

"""Finds the parts of a quiver that are cheaper as one matrix for each position.

Through an MLP a row costs g·W₂, a scaling, and a product with W₁, all in the wide layer. The matrix
W₂·diag(s)·W₁ costs half of that for each narrow unit, and then a row never meets the wide layer.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from knowmat.contract.eliminate.local import Local, as_local, feature_axes, weight_layer
from knowmat.quiver import Edge, Quiver

_MOST_EDGES = 64  # Keeps the search linear in the depth.


@dataclass(frozen=True, eq=False)
class Region:
    """Edges that lead from `start` to `end`, act on each position alone, and share nothing between.

    Attributes:
        steps: in the order of a pull.
        axes: the axis of the features, at each vertex.
    """

    steps: tuple[tuple[Edge, Local], ...]
    axes: dict[int, int]
    positions: int

    @property
    def end(self) -> int:
        return self.steps[0][0].target

    @cached_property
    def start(self) -> int:
        return min(edge.source for edge, _ in self.steps)

    @cached_property
    def widths(self) -> dict[int, int]:
        """The number of features at each vertex."""
        shapes = {edge.source: edge.arrow.source for edge, _ in self.steps}
        shapes[self.end] = self.steps[0][0].arrow.target
        return {vertex: math.prod(shape) // self.positions for vertex, shape in shapes.items()}

    def cost(self, rows: int) -> int:
        """Multiply-adds to build the matrices, and to take this many rows through them."""
        varying, building = set(), 0
        for edge, local in self.steps:
            building += local.work * (self.positions if edge.target in varying else 1)
            if local.varies or edge.target in varying:
                varying.add(edge.source)
        return self.widths[self.end] * (building + rows * self.positions * self.widths[self.start])

    def saving(self, rows: int) -> int:
        return rows * sum(edge.arrow.cost for edge, _ in self.steps) - self.cost(rows)

    def numbers(self, rows: int) -> int:
        """The size of the largest temporary, for each position that is in work."""
        start, end = self.widths[self.start], self.widths[self.end]
        return max(end * max(self.widths.values()), rows * max(start, end))


class Matrices:
    """Builds a region's matrices, by pulling the identity. What positions share is done once."""

    def __init__(self, region: Region, like: Tensor) -> None:
        identity = torch.eye(region.widths[region.end], dtype=like.dtype, device=like.device)
        self._start, self._varying = region.start, []
        shared, varying = {region.end: identity[None]}, set()
        for edge, local in region.steps:
            if local.varies or edge.target in varying:
                varying.add(edge.source)
                self._varying.append((edge, local))
            else:
                _carry(shared, edge, local, slice(0, 1))
        needed = {self._start, *varying, *(edge.target for edge, _ in self._varying)}
        self._shared = {vertex: shared[vertex] for vertex in needed & shared.keys()}

    def at(self, some: slice) -> Tensor:
        """(positions, features at the end, features at the start)."""
        stacks = dict(self._shared)
        for edge, local in self._varying:
            for done in [vertex for vertex in stacks if vertex > edge.target]:
                del stacks[done]
            _carry(stacks, edge, local, some)
        return stacks[self._start].expand(some.stop - some.start, -1, -1)


def _carry(stacks: dict[int, Tensor], edge: Edge, local: Local, some: slice) -> None:
    term = local.pull(stacks[edge.target], some)
    stacks[edge.source] = stacks[edge.source] + term if edge.source in stacks else term


def find_regions(quiver: Quiver, rows: int) -> list[Region]:
    """Regions that save work on this many rows. They share no edge."""
    search, regions = _Search(quiver), []
    for edge in reversed(quiver.edges):
        layer = None if edge in search.taken else weight_layer(edge.arrow)
        if layer is None:
            continue
        axis, (narrow, wide) = layer[0], layer[1].shape
        if not 0 < narrow <= min(wide, 2 * rows) or not quiver.size(edge.target):
            continue
        around = search.around(edge, axis, quiver.size(edge.target) // narrow)
        best = max(around, key=lambda region: region.saving(rows), default=None)
        if best is not None and best.saving(rows) > 0:
            regions.append(best)
            search.taken.update(edge for edge, _ in best.steps)
    return regions


class _Search:
    def __init__(self, quiver: Quiver) -> None:
        self.quiver = quiver
        self.taken: set[Edge] = set()

    def around(self, layer: Edge, axis: int, positions: int) -> Iterator[Region]:
        """The regions that end at a weight layer, or at the local arrows that follow it."""
        ends = [(layer, axis)]
        for last, end_axis in ends:
            incoming = self.quiver.incoming[last.target]
            yield from self._ending([last], end_axis, positions)
            if len(incoming) > 1:
                yield from self._ending(incoming, end_axis, positions)
            for edge in self.quiver.outgoing[last.target]:
                if len(ends) >= _MOST_EDGES or weight_layer(edge.arrow):
                    continue
                for option in feature_axes(edge.arrow.target, positions):
                    if edge not in self.taken and as_local(edge.arrow, end_axis, option, positions):
                        ends.append((edge, option))
                        break

    def _ending(self, edges: list[Edge], axis: int, positions: int) -> Iterator[Region]:
        """The regions whose last edges are these, from the shortest to the longest."""
        axes, waiting = {edges[0].target: axis}, set()
        steps: dict[Edge, Local] = {}
        while edges and len(steps) < _MOST_EDGES:
            for edge in edges:
                local = self._step(edge, axes, positions)
                if local is None:
                    return
                steps[edge] = local
                waiting.add(edge.source)
            vertex = max(waiting)
            waiting.remove(vertex)
            if not waiting and sum(local.work > 0 for local in steps.values()) > 1:
                yield Region(tuple(steps.items()), dict(axes), positions)
            if any(edge not in steps for edge in self.quiver.outgoing[vertex]):
                return
            edges = self.quiver.incoming[vertex]

    def _step(self, edge: Edge, axes: dict[int, int], positions: int) -> Local | None:
        """The edge as a local one. Notes the axis of its source."""
        if edge in self.taken:
            return None
        known = edge.source in axes
        for axis in [axes[edge.source]] if known else feature_axes(edge.arrow.source, positions):
            if local := as_local(edge.arrow, axis, axes[edge.target], positions):
                axes[edge.source] = axis
                return local
        return None

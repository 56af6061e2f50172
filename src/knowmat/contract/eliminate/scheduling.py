"""The order of work, and where rows wait, when regions are multiplied out.

A region's matrices are too large to keep, so each is built, applied to a whole group of rows, and
dropped. Between regions the same rows go through the other edges in small blocks. They wait in the
result's own memory where they fit, and otherwise in a workspace, whose size limits the group.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from knowmat.contract.budget import row_bytes
from knowmat.contract.eliminate.columns import without_unread_columns
from knowmat.contract.eliminate.regions import Region, find_regions
from knowmat.quiver import Edge, Quiver

TEMPORARIES = 6
"""How many times its largest temporary a region may hold at once."""
_WORKSPACE_SHARE = 0.8


@dataclass(frozen=True)
class Slot:
    """Where a vertex waits in each row of the result or the workspace, and which axis lies last."""

    in_result: bool
    offset: int
    size: int
    axis: int | None


Slots = Mapping[int, Slot]


@dataclass(frozen=True, eq=False)
class Phase:
    """A region, or edges in the order of a pull, and the vertices that wait before and after.

    The first phase starts from the seeds, and the last leaves the input in the result.
    """

    work: Region | tuple[Edge, ...]
    before: Slots
    after: Slots


@dataclass(frozen=True, eq=False)
class Leg:
    """Phases that `group` rows go through together, with `width` numbers of workspace for each."""

    phases: list[Phase]
    width: int
    group: int

    @property
    def regions(self) -> list[Region]:
        return [phase.work for phase in self.phases if isinstance(phase.work, Region)]


@dataclass(frozen=True, eq=False)
class Schedule:
    """How to pull `rows` rows. Without legs, they go through `quiver` in the plain way.

    Attributes:
        quiver: the edges that no region replaces.
    """

    quiver: Quiver
    legs: list[Leg]
    rows: int

    @property
    def workspace(self) -> int:
        return max((leg.width * leg.group for leg in self.legs), default=0)

    @property
    def row_cost(self) -> float:
        regions = (r.cost(leg.group) / leg.group for leg in self.legs for r in leg.regions)
        return self.quiver.cost + sum(regions)


def schedule(quiver: Quiver, rows: int, spare: int, itemsize: int, room: int) -> Schedule:
    """Keeps the regions that save work on as many rows as `room` bytes hold at once.

    Args:
        spare: how many numbers each row may keep in the result.
    """
    quiver = without_unread_columns(quiver)
    workspace = min(int(room * _WORKSPACE_SHARE), room - row_bytes(quiver, itemsize))
    most = (room - workspace) // (TEMPORARIES * itemsize)
    regions = find_regions(quiver, rows)
    while regions:
        legs = list(_legs(_phases(quiver, regions, spare), rows, workspace // itemsize))
        kept = [
            region
            for leg in legs
            for region in leg.regions
            if region.saving(leg.group) > 0 and region.numbers(leg.group) <= most
        ]
        if len(kept) == len(regions):
            return Schedule(_without(quiver, regions), legs, rows)
        regions = kept
    return Schedule(quiver, [], rows)


def _without(quiver: Quiver, regions: list[Region]) -> Quiver:
    gone = {edge for region in regions for edge, _ in region.steps}
    inner = {v for region in regions for v in region.widths if v not in (region.start, region.end)}
    shapes = tuple((0,) if v in inner else shape for v, shape in enumerate(quiver.shapes))
    return Quiver(shapes, tuple(edge for edge in quiver.edges if edge not in gone))


def _in_order(quiver: Quiver, regions: list[Region]) -> Iterator[Region | Edge]:
    """What a pull passes, last vertex first. At each vertex its regions come before its edges."""
    rest, reached = _without(quiver, regions), {quiver.output}
    ending = {end: [*some] for end, some in groupby(sorted(regions, key=_target), _target)}
    for vertex in range(quiver.output, 0, -1):
        if vertex in reached:
            reached.update(region.start for region in ending.get(vertex, []))
            reached.update(edge.source for edge in rest.incoming[vertex])
            yield from ending.get(vertex, [])
            yield from rest.incoming[vertex]


def _target(item: Region | Edge) -> int:
    return item.end if isinstance(item, Region) else item.target


def _phases(quiver: Quiver, regions: list[Region], spare: int) -> Iterator[Phase]:
    """Edges and regions in turn. The edges, even if there are none, lay out what a region reads."""
    items = list(_in_order(quiver, regions))
    last_use = {_target(item): item for item in items}
    slots: dict[int, Slot] = {}
    waiting, edges = {quiver.output}, []
    for item in items:
        if isinstance(item, Edge):
            edges.append(item)
            waiting.add(item.source)
        else:
            start, end = item.start, item.end
            axes = {vertex: item.axes[vertex] for vertex in (end, start) if vertex in waiting}
            changed = {edge.source for edge in edges}
            changed |= {v for v, axis in axes.items() if v in slots and slots[v].axis != axis}
            before = {v: slot for v, slot in slots.items() if v in waiting - changed}
            for vertex in [*axes, *sorted(waiting)]:
                if vertex not in before:
                    before[vertex] = _place(before, quiver.size(vertex), axes.get(vertex), spare)
            yield Phase(tuple(edges), slots, before)
            slots = {v: slot for v, slot in before.items() if v != end or last_use[v] is not item}
            if start not in slots:
                in_place = end not in slots and quiver.size(start) == quiver.size(end)
                slot = before[end] if in_place else _place(before, quiver.size(start), None, spare)
                slots[start] = replace(slot, axis=item.axes[start])
            yield Phase(item, before, slots)
            waiting, edges = set(slots), []
        if last_use[_target(item)] is item:
            waiting.discard(_target(item))
    yield Phase(tuple(edges), slots, {})


def _place(slots: Slots, size: int, axis: int | None, spare: int) -> Slot:
    """The first gap that is large enough, in the result if it has one."""

    def first_gap(in_result: bool) -> int:
        offset = 0
        for start, length in sorted(
            (slot.offset, slot.size) for slot in slots.values() if slot.in_result == in_result
        ):
            if start - offset >= size:
                break
            offset = start + length
        return offset

    in_result = first_gap(True) + size <= spare
    return Slot(in_result, first_gap(in_result), size, axis)


def _legs(phases: Iterator[Phase], rows: int, workspace: int) -> Iterator[Leg]:
    """A leg ends where the result holds all that waits, so the next may group rows anew."""
    together, width = [], 0
    for phase in phases:
        together.append(phase)
        ends = [slot.offset + slot.size for slot in phase.after.values() if not slot.in_result]
        width = max([width, *ends])
        if not ends:
            fitting = max(0, workspace) // width if width else rows
            group = math.ceil(rows / math.ceil(rows / fitting)) if fitting else 0
            yield Leg(together, width, group)
            together, width = [], 0

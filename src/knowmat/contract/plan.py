"""Which units are live, what a row costs, and where the quiver is narrowest."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from knowmat.contract.backends import dense
from knowmat.quiver import Adjoint, Arrow, Edge, Gather, Identity, Quiver, Scale, View

# One block of the live back end. For fewer rows, looking for a cut costs more than it saves.
_FEW_ROWS = 16
_HEAD_BUDGET = 1 << 26

Masks = list[Tensor | None]
"""For each vertex, the units that can depend on the input. None means all of them."""


def reached(quiver: Quiver, device: torch.device) -> Masks:
    masks: Masks = [None]
    for shape, edges in zip(quiver.shapes[1:], quiver.incoming[1:], strict=True):
        total: Tensor | None = None
        if not edges:
            total = torch.zeros(shape, dtype=torch.bool, device=device)
        # A sum is whole if one summand is, and finding that out first saves the others' masks.
        elif not any(masks[e.source] is None and _keeps_whole(e.arrow) for e in edges):
            for edge in edges:
                part = _reach(edge.arrow, masks[edge.source], device)
                if part is None:
                    total = None
                    break
                total = part if total is None else total | part
        masks.append(total)
    return masks


def _keeps_whole(arrow: Arrow) -> bool:
    return not isinstance(arrow, Scale | Adjoint)


def _reach(arrow: Arrow, mask: Tensor | None, device: torch.device) -> Tensor | None:
    if isinstance(arrow, Scale):
        on = nonzero(arrow)
        if on is None:
            return mask
        return on.expand(arrow.target) if mask is None else mask & on
    if isinstance(arrow, Identity | View | Gather):
        return None if mask is None else arrow.push(mask[None])[0]
    if isinstance(arrow, Adjoint):
        if mask is None:
            if isinstance(arrow.arrow, View) and not arrow.arrow.partial:
                return None
            mask = torch.ones(arrow.source, dtype=torch.bool, device=device)
        return arrow.push(mask[None])[0].bool()
    return None


def nonzero(arrow: Scale) -> Tensor | None:
    """Where the factor is not zero; None if that is everywhere."""
    if arrow.factor.dtype is torch.bool:
        return arrow.factor
    return None if arrow.factor.count_nonzero() == arrow.factor.numel() else arrow.factor != 0


def _live_cost(quiver: Quiver, counts: list[int]) -> float:
    """An estimate of the multiply-adds for one row, between live units only."""
    share = [count / max(1, quiver.size(vertex)) for vertex, count in enumerate(counts)]
    needed = [0.0] * quiver.output + [1.0]
    cost = 0.0
    for edge in reversed(quiver.edges):
        arrow, need = edge.arrow, min(needed[edge.target], share[edge.target])
        cost += arrow.cost * need * share[edge.source]
        if isinstance(arrow, Gather | View):
            need *= min(1, quiver.size(edge.target) / max(1, quiver.size(edge.source)))
        elif not isinstance(arrow, Scale | Identity | Adjoint):
            need = 1
        needed[edge.source] = max(needed[edge.source], need)
    return cost


@dataclass(frozen=True, eq=False)
class Cut:
    """A quiver's linear part as `tail ∘ body`, through a vertex of `width` units."""

    body: Quiver
    tail: Quiver
    width: int
    like: Tensor

    @cached_property
    def head(self) -> Tensor:
        """The tail as a matrix, (C, width)."""
        identity = torch.eye(self.width, dtype=self.like.dtype, device=self.like.device)
        return dense.push_rows(self.tail, identity, _HEAD_BUDGET).T.contiguous()


class Plan:
    """What is worth knowing about a quiver with output (samples, C), each found on first use."""

    def __init__(self, quiver: Quiver, x: Tensor) -> None:
        self._quiver, self._x = quiver, x

    def masks_of(self, part: Quiver) -> Masks:
        """For the quiver or its cut's body, which differ from the vertices that gather the cut."""
        if part is self._quiver:
            return self._masks
        shared = part.output - len(part.incoming[-1])
        return self._masks[:shared] + [None] * (len(part.shapes) - shared)

    @cached_property
    def cut(self) -> Cut | None:
        """The narrowest cut, if two factors through it are smaller than J."""
        (samples, rows), columns = self._quiver.shapes[-1], self._x.numel()
        if samples > 1:
            return None
        below = rows * columns / (rows + columns)
        return _narrowest_cut(self._quiver, self._masks, self._counts, below, self._x)

    def cut_for(self, rows: int, live: bool, budget: int) -> Cut | None:
        """The cut, if that many rows come cheaper through it."""
        if rows <= _FEW_ROWS or (cut := self.cut) is None or cut.width >= rows:
            return None
        if 2 * cut.width * self._quiver.shapes[-1][1] * self._x.element_size() > budget:
            return None
        whole: float = self._quiver.cost
        body = whole - cut.tail.cost
        if live:
            whole = body = _live_cost(self._quiver, self._counts)
        through = cut.width * (body + cut.tail.cost + rows * self._x.numel())
        return cut if through < rows * whole else None

    @cached_property
    def planning_cost(self) -> int:
        """What listing the live units takes, in multiply-adds of the dense back end."""
        size = self._quiver.size
        return 100 * sum(max(size(edge.source), size(edge.target)) for edge in self._quiver.edges)

    @cached_property
    def _masks(self) -> Masks:
        return reached(self._quiver, self._x.device)

    @cached_property
    def _counts(self) -> list[int]:
        size = self._quiver.size
        return [size(v) if m is None else int(m.count_nonzero()) for v, m in enumerate(self._masks)]


def _narrowest_cut(
    quiver: Quiver, masks: Masks, counts: list[int], below: float, like: Tensor
) -> Cut | None:
    """Split where the fewest live units cross, skips included, if they are fewer than `below`."""
    last_use = {edge.source: edge.target for edge in quiver.edges}
    change = [0] * len(counts)
    for vertex, last in last_use.items():
        change[vertex] += counts[vertex]
        change[last] -= counts[vertex]
    widths = list(accumulate(change))[:-1]
    # Of equally narrow cuts the last has the cheapest tail.
    at = min(reversed(range(len(widths))), key=widths.__getitem__)
    if not 0 < widths[at] < below:
        return None

    shape: tuple[int, ...] = (widths[at],)
    body_shapes, body_edges = (
        [*quiver.shapes[: at + 1]],
        [e for e in quiver.edges if e.target <= at],
    )
    tail_shapes, tail_edges = [shape], []
    joins, renumbered, first = [], {}, 0
    for vertex in sorted(v for v, last in last_use.items() if v <= at < last):
        mask, count = masks[vertex], counts[vertex]
        index = (
            torch.arange(count, device=like.device)
            if mask is None
            else mask.flatten().nonzero()[:, 0]
        )
        pick = Gather(quiver.shapes[vertex], (count,), index)
        part = View(shape, (count,), (0,), (1,), first)
        first += count
        body_edges.append(Edge(vertex, len(body_shapes), pick))
        joins.append((len(body_shapes), Adjoint.of(part)))
        body_shapes.append(pick.target)
        new = len(tail_shapes)
        tail_edges += [Edge(0, new, part), Edge(new, new + 1, Adjoint.of(pick))]
        tail_shapes += [part.target, pick.source]
        renumbered[vertex] = new + 1
    body_edges += [Edge(vertex, len(body_shapes), arrow) for vertex, arrow in joins]
    renumbered |= {v: v - at - 1 + len(tail_shapes) for v in range(at + 1, len(counts))}
    tail_edges += [
        replace(edge, source=renumbered[edge.source], target=renumbered[edge.target])
        for edge in quiver.edges
        if edge.target > at
    ]
    body = Quiver((*body_shapes, shape), tuple(body_edges))
    return Cut(
        body, Quiver((*tail_shapes, *quiver.shapes[at + 1 :]), tuple(tail_edges)), shape[0], like
    )

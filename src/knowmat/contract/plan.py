"""Which units are live, what a row costs, and where the quiver is narrowest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from knowmat.contract.budget import push_rows
from knowmat.quiver import Adjoint, Arrow, Edge, Gather, Identity, Quiver, Scale, Shape, View
from knowmat.quiver.packing import Packing

# One block of the live back end. For fewer rows, looking for a cut costs more than it saves.
_FEW_ROWS = 16
_HEAD_BUDGET = 1 << 26
_MASKING = Scale, Adjoint  # The arrows that can turn units off.

Masks = list[Tensor | None]
"""For each vertex, the units that can depend on the input. None means all of them."""


def reached(quiver: Quiver, device: torch.device) -> Masks:
    masks: Masks = [None]
    for shape, edges in zip(quiver.shapes[1:], quiver.incoming[1:], strict=True):
        total: Tensor | None = None
        if not edges:
            total = torch.zeros(shape, dtype=torch.bool, device=device)
        # A sum is whole if one summand is, and finding that out first saves the others' masks.
        elif all(masks[e.source] is not None or isinstance(e.arrow, _MASKING) for e in edges):
            for edge in edges:
                part = _reach(edge.arrow, masks[edge.source], device)
                if part is None:
                    total = None
                    break
                total = part if total is None else total | part
        masks.append(total)
    return masks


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
    """Where the factor is not zero; None if that is known to be everywhere."""
    if arrow.factor.dtype is torch.bool:
        return arrow.factor
    if not arrow.factor.is_cpu:  # Asking would wait for the device.
        return arrow.factor != 0
    return None if arrow.factor.count_nonzero() == arrow.factor.numel() else arrow.factor != 0


@dataclass(frozen=True, eq=False)
class Cut:
    """A quiver's linear part as `tail ∘ body`, through a vertex of `width` units.

    The body's rows are those of single units. A triangular factor would save a little work, but it
    mixes units, which loses exact zeros and the invariance to rescaling.
    """

    body: Quiver
    tail: Quiver
    width: int
    like: Tensor

    @cached_property
    def head(self) -> Tensor:
        """The tail as a matrix, (C, width)."""
        identity = torch.eye(self.width, dtype=self.like.dtype, device=self.like.device)
        return push_rows(self.tail, identity, _HEAD_BUDGET).T.contiguous()


class Plan:
    """The masks, cut and costs of a quiver with output (samples, C), each found on first use.

    Attributes:
        weights_key: a digest of the contents of the model's weights. What is made from the weights
            alone may be kept for another plan with the same key.
        packing: as in `Trace`.
    """

    def __init__(
        self, quiver: Quiver, x: Tensor, weights_key: str, packing: Packing | None = None
    ) -> None:
        self.quiver, self.x, self.weights_key, self.packing = quiver, x, weights_key, packing

    def masks_of(self, part: Quiver) -> Masks:
        """The masks of the quiver, or of its cut's body, whose added last vertices have none."""
        if part is self.quiver:
            return self._masks
        shared = part.output - len(part.incoming[-1])
        return self._masks[:shared] + [None] * (len(part.shapes) - shared)

    @cached_property
    def cut(self) -> Cut | None:
        """The narrowest cut, if two factors through it are smaller than J."""
        (samples, rows), columns = self.quiver.shapes[-1], self.x.numel()
        if samples > 1:
            return None
        after, width = _narrowest_place(self.quiver, self._counts)
        if not 0 < width < rows * columns / (rows + columns):
            return None
        return Cut(*self._split(after, width), width, self.x)

    def cut_for(self, rows: int, cost: Callable[[Cut | None], float], budget: int) -> Cut | None:
        """The cut, if that many rows come cheaper through it, at a back end's `row_cost`."""
        if rows <= _FEW_ROWS or self.cut is None or self.cut.width >= rows:
            return None
        cut = self.cut
        if 2 * cut.width * self.quiver.shapes[-1][1] * self.x.element_size() > budget:
            return None
        through = cut.width * (cost(cut) + cut.tail.cost + rows * self.x.numel())
        return cut if through < rows * cost(None) else None

    @cached_property
    def live_cost(self) -> float:
        """An estimate of the multiply-adds for one row, between live units only."""
        quiver = self.quiver
        share = [count / max(1, quiver.size(vertex)) for vertex, count in enumerate(self._counts)]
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

    @cached_property
    def planning_cost(self) -> int:
        """What listing the live units takes, in multiply-adds of the dense back end."""
        size = self.quiver.size
        return 100 * sum(max(size(edge.source), size(edge.target)) for edge in self.quiver.edges)

    @cached_property
    def _masks(self) -> Masks:
        return reached(self.quiver, self.x.device)

    @cached_property
    def _counts(self) -> list[int]:
        masked = [mask.count_nonzero() for mask in self._masks if mask is not None]
        counts, size = iter(torch.stack(masked).tolist() if masked else ()), self.quiver.size
        return [size(v) if mask is None else next(counts) for v, mask in enumerate(self._masks)]

    def _split(self, after: int, width: int) -> tuple[Quiver, Quiver]:
        """A body that ends by gathering the live units that cross the cut, and the tail."""
        quiver = self.quiver
        body_shapes = list(quiver.shapes[: after + 1])
        body_edges = [edge for edge in quiver.edges if edge.target <= after]
        late = quiver.edges[len(body_edges) :]
        tail_shapes: list[Shape] = [(width,)]
        tail_edges, joins, in_tail, offset = [], [], {}, 0
        for vertex in sorted({edge.source for edge in late if edge.source <= after}):
            mask, count = self._masks[vertex], self._counts[vertex]
            if mask is None:
                index = torch.arange(count, device=self.x.device)
            else:
                index = mask.flatten().nonzero()[:, 0]
            pick = Gather(quiver.shapes[vertex], (count,), index)
            part = View((width,), (count,), order=(0,), strides=(1,), offset=offset)
            offset += count
            body_edges.append(Edge(vertex, len(body_shapes), pick))
            joins.append((len(body_shapes), Adjoint.of(part)))
            body_shapes.append(pick.target)
            new = len(tail_shapes)
            tail_edges += [Edge(0, new, part), Edge(new, new + 1, Adjoint.of(pick))]
            tail_shapes += [part.target, pick.source]
            in_tail[vertex] = new + 1
        body_edges += [Edge(vertex, len(body_shapes), arrow) for vertex, arrow in joins]
        for vertex in range(after + 1, len(quiver.shapes)):
            in_tail[vertex] = len(tail_shapes)
            tail_shapes.append(quiver.shapes[vertex])
        tail_edges += [replace(e, source=in_tail[e.source], target=in_tail[e.target]) for e in late]
        body = Quiver((*body_shapes, (width,)), tuple(body_edges))
        return body, Quiver(tuple(tail_shapes), tuple(tail_edges))


def _narrowest_place(quiver: Quiver, counts: list[int]) -> tuple[int, int]:
    """The vertex after which the fewest live units cross, skips included, and their number."""
    change = [0] * len(counts)
    for vertex, last in quiver.last_reader.items():
        change[vertex] += counts[vertex]
        change[last] -= counts[vertex]
    widths = list(accumulate(change))[:-1]
    # Of equally narrow cuts the last has the cheapest tail.
    after = min(reversed(range(len(widths))), key=widths.__getitem__)
    return after, widths[after]

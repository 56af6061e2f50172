"""The induced quiver representation: an affine map, laid out on the network's graph."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import torch
from torch import Tensor

from knowmat.core.pytorch import mask_size
from knowmat.quiver.arrow import Adjoint, Arrow, Scale, Shape
from knowmat.quiver.attention import FrozenWeights
from knowmat.quiver.biases import written_out
from knowmat.quiver.moves import Gather, View, is_packed
from knowmat.quiver.weights import Conv, MatMul

Visitor = Callable[[int, Tensor], None]


@dataclass(frozen=True, eq=False, slots=True)
class Edge:
    """An arrow between two vertices. `str(place)` names the operation that it came from."""

    source: int
    target: int
    arrow: Arrow
    place: object = None

    @property
    def operation(self) -> str:
        """That operation's name, or nothing."""
        return getattr(self.place, "operation", "")


@dataclass(frozen=True, eq=False)
class Quiver:
    """Each vertex holds its bias plus the sum of the arrows into it.

    Vertex 0 is the input and the last vertex is the output. Edges lead from lower vertices to
    higher ones and are sorted by target. A bias broadcasts against its vertex's shape.

    Attributes:
        known: what some vertices hold at the input that this was frozen at, from the model's pass.
    """

    shapes: tuple[Shape, ...]
    edges: tuple[Edge, ...]
    biases: Mapping[int, Tensor] = field(default_factory=dict)
    known: Mapping[int, Tensor] = field(default_factory=dict)

    @property
    def output(self) -> int:
        return len(self.shapes) - 1

    @cached_property
    def cost(self) -> int:
        """Multiply-adds for one row, with every unit counted."""
        return sum(edge.arrow.cost for edge in self.edges)

    @cached_property
    def incoming(self) -> list[list[Edge]]:
        """The edges into each vertex."""
        incoming: list[list[Edge]] = [[] for _ in self.shapes]
        for edge in self.edges:
            incoming[edge.target].append(edge)
        return incoming

    @cached_property
    def outgoing(self) -> list[list[Edge]]:
        """The edges out of each vertex."""
        outgoing: list[list[Edge]] = [[] for _ in self.shapes]
        for edge in self.edges:
            outgoing[edge.source].append(edge)
        return outgoing

    @cached_property
    def last_reader(self) -> dict[int, int]:
        """The highest vertex that each vertex has an edge to."""
        return {edge.source: edge.target for edge in self.edges}

    @cached_property
    def _masked(self) -> set[int]:
        """The vertices that hold scores with a mask of the lowest finite number added.

        A second mask or a factor makes them overflow, as in the model. They only ever meet a zero.
        """
        found: set[int] = set()
        if biases := written_out(self.biases):
            lowest = torch.stack([bias.detach().amin() for bias in biases.values()])
            is_mask = lowest.isfinite() & (lowest < -mask_size(lowest))
            found.update(compress(biases, is_mask.tolist()))
        for edge in self.edges if found else ():
            if edge.source in found and not isinstance(edge.arrow, MatMul | Conv | FrozenWeights):
                found.add(edge.target)
        return found

    @cached_property
    def sizes(self) -> list[int]:
        return list(map(math.prod, self.shapes))

    @cached_property
    def widest_pull(self) -> int:
        """The most numbers that one row has at once: the waiting sums, and an arrow's own."""
        sizes = self.sizes
        waiting, total, peak = {self.output}, sizes[-1], 0
        for vertex in range(self.output, 0, -1):
            for edge in self.incoming[vertex]:
                if edge.source not in waiting:
                    waiting.add(edge.source)
                    total += sizes[edge.source]
                peak = max(peak, total + sizes[edge.source] + sizes[vertex])
            total -= sizes[vertex] if vertex in waiting else 0
        return max(peak, total)

    def size(self, vertex: int) -> int:
        return self.sizes[vertex]

    def then(self, arrow: Arrow) -> "Quiver":
        """This map, followed by one more arrow."""
        edge = Edge(self.output, self.output + 1, arrow)
        return replace(self, shapes=(*self.shapes, arrow.target), edges=(*self.edges, edge))

    def push(self, v: Tensor, affine: int = 0, visit: Visitor | None = None) -> Tensor:
        """(R, *input) -> (R, *output). The first `affine` rows also collect the biases.

        `visit(vertex, stack)` sees each vertex, in order, once it is complete.
        """
        sums = Sums({0: v}, in_place=visit is None and not torch.is_grad_enabled())
        self._complete(range(len(self.shapes)), sums, affine, visit)
        return sums.stacks[self.output]

    def _complete(
        self, vertices: Iterable[int], sums: "Sums", affine: int, visit: Visitor | None
    ) -> None:
        """Push to these vertices in turn, from the input's stack in `sums` and any others."""
        v = sums.stacks[0]
        for vertex in vertices:
            for edge in self.incoming[vertex]:
                uses = self.outgoing[edge.source]
                sums.carry(edge, pull=False, only_use=len(uses) == 1)
                if uses[-1] is edge:
                    del sums.stacks[edge.source]
            if vertex not in sums.stacks:
                sums.stacks[vertex] = v.new_zeros(len(v), *self.shapes[vertex])
            if affine and vertex in self.biases:
                sums.own(vertex)[:affine] += self.biases[vertex]
            if affine and vertex in self._masked:
                sums.own(vertex)[:affine].nan_to_num_(torch.nan, 0.0, 0.0)
            if visit:
                visit(vertex, sums.stacks[vertex])

    def pull(self, g: Tensor, visit: Visitor | None = None) -> Tensor:
        """The transpose of the linear part: (R, *output) -> (R, *input).

        `visit(vertex, stack)` sees each vertex that the output depends on, last to first.
        """
        in_place = visit is None and not torch.is_grad_enabled()
        for vertex, waiting in self.pull_steps(g, in_place):
            if visit:
                visit(vertex, waiting[vertex])
            if vertex == 0:
                return waiting[0]
        return g.new_zeros(len(g), *self.shapes[0])

    def pull_steps(self, g: Tensor, in_place: bool) -> Iterator[tuple[int, Mapping[int, Tensor]]]:
        """Each vertex as a pull completes it, with the sums that wait there and at lower vertices.

        If `in_place`, the next step may overwrite them.
        """
        sums = Sums({self.output: g}, in_place)
        for vertex in range(self.output, -1, -1):
            if vertex not in sums.stacks:
                continue
            yield vertex, sums.stacks
            for edge in self.incoming[vertex]:
                sums.carry(edge, pull=True, only_use=len(self.incoming[vertex]) == 1)
            del sums.stacks[vertex]

    def activations(self, x: Tensor, vertices: Collection[int]) -> dict[int, Tensor]:
        """What these vertices hold when the input is x."""
        found: dict[int, Tensor] = {}

        def keep(vertex: int, stack: Tensor) -> None:
            if vertex in vertices:
                found[vertex] = stack[0]

        self.push(x[None], affine=1, visit=keep)
        return found

    def own_activations(self, x: Tensor, vertices: Collection[int]) -> dict[int, Tensor]:
        """`activations`, at the input that this was frozen at. What is `known` needs no push."""
        known = {0: x, **self.known}
        found = {vertex: known[vertex] for vertex in vertices if vertex in known}
        if not (missing := set(vertices) - known.keys()):
            return found
        for edge in reversed(self.edges):
            if edge.target in missing and edge.source not in known:
                missing.add(edge.source)

        def keep(vertex: int, stack: Tensor) -> None:
            if vertex in vertices:
                found[vertex] = stack[0]

        part = replace(self, edges=tuple(edge for edge in self.edges if edge.target in missing))
        sums = Sums({vertex: held[None] for vertex, held in known.items()}, in_place=False)
        part._complete(sorted(missing), sums, 1, keep)
        return found


@dataclass
class Sums:
    """Running sums at vertices.

    Attributes:
        in_place: stacks may be overwritten. Not so if autograd or a visitor may keep them.
        owned: the vertices whose stacks share memory with nothing else.
    """

    stacks: dict[int, Tensor]
    in_place: bool
    owned: set[int] = field(default_factory=set)

    def own(self, vertex: int) -> Tensor:
        if vertex not in self.owned:
            self._put(vertex, self.stacks[vertex].clone())
        return self.stacks[vertex]

    def carry(self, edge: Edge, pull: bool, only_use: bool) -> None:
        """Push or pull the stack at one end of the edge, and add it to the sum at the other."""
        start, end = (edge.target, edge.source) if pull else (edge.source, edge.target)
        arrow = edge.arrow
        if isinstance(arrow, Adjoint):
            arrow, pull = arrow.arrow, not pull
        stack, reusable = self.stacks[start], only_use and start in self.owned
        if isinstance(arrow, Gather) or (isinstance(arrow, View) and arrow.partial):
            # A model that goes step by step has one such edge a step. None may copy the whole.
            if pull and end in self.stacks:
                self.stacks[end] = arrow.pull_onto(self.own(end), stack)
                return
            if not pull and not only_use:
                laid = arrow.laid_out(stack) if isinstance(arrow, View) else stack.contiguous()
                stack = self.stacks[start] = laid
        if reusable and isinstance(arrow, Scale):
            term = arrow.apply_in_place(stack)
        else:
            term = arrow.pull(stack) if pull else arrow.push(stack)
        shared = term.untyped_storage().data_ptr() == stack.untyped_storage().data_ptr()
        fresh = self.in_place and (reusable or not shared) and is_packed(term)
        if end not in self.stacks:
            self.stacks[end] = term
            if fresh:
                self.owned.add(end)
        elif end in self.owned:
            self.stacks[end].add_(term)
        else:
            self._put(end, term.add_(self.stacks[end]) if fresh else self.stacks[end] + term)

    def _put(self, vertex: int, fresh: Tensor) -> None:
        self.stacks[vertex] = fresh
        if self.in_place:
            self.owned.add(vertex)

"""The induced quiver representation: an affine map, laid out on the network's graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from knowmat.quiver.arrow import Adjoint, Arrow, Shape
from knowmat.quiver.moves import View

Visitor = Callable[[int, Tensor], None]


@dataclass(frozen=True, eq=False)
class Edge:
    """An arrow between two vertices. `str(place)` names the operation that it came from."""

    source: int
    target: int
    arrow: Arrow
    place: object = None


@dataclass(frozen=True, eq=False)
class Quiver:
    """Each vertex holds its bias plus the sum of the arrows into it.

    Vertex 0 is the input and the last vertex is the output. Edges lead from lower vertices to
    higher ones and are sorted by target. A bias broadcasts against its vertex's shape.
    """

    shapes: tuple[Shape, ...]
    edges: tuple[Edge, ...]
    biases: dict[int, Tensor] = field(default_factory=dict)

    @property
    def output(self) -> int:
        return len(self.shapes) - 1

    @property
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

    def size(self, vertex: int) -> int:
        return math.prod(self.shapes[vertex])

    def then(self, arrow: Arrow) -> "Quiver":
        """This map, followed by one more arrow."""
        edge = Edge(self.output, self.output + 1, arrow)
        return replace(self, shapes=(*self.shapes, arrow.target), edges=(*self.edges, edge))

    def push(self, v: Tensor, affine: int = 0, visit: Visitor | None = None) -> Tensor:
        """(R, *input) -> (R, *output). The first `affine` rows also collect the biases.

        `visit(vertex, stack)` sees each vertex, in order, once it is complete.
        """
        last_use = {edge.source: edge for edge in self.edges}
        sums = _Sums({0: v})
        for vertex, edges in enumerate(self.incoming):
            for edge in edges:
                arrow, stack = edge.arrow, sums.stacks[edge.source]
                if isinstance(arrow, Adjoint):
                    sums.add_pull(vertex, arrow.arrow, stack)
                else:
                    sums.add(vertex, arrow.push(stack), stack)
                if last_use[edge.source] is edge:
                    del sums.stacks[edge.source]
            if vertex not in sums.stacks:
                sums.stacks[vertex] = v.new_zeros(len(v), *self.shapes[vertex])
            if affine and vertex in self.biases:
                sums.own(vertex)[:affine] += self.biases[vertex]
            if visit:
                visit(vertex, sums.stacks[vertex])
        return sums.stacks[self.output]

    def pull(self, g: Tensor, visit: Visitor | None = None) -> Tensor:
        """The transpose of the linear part: (R, *output) -> (R, *input).

        `visit(vertex, stack)` sees each vertex that the output depends on, last to first.
        """
        sums = _Sums({self.output: g})
        for vertex in range(self.output, -1, -1):
            if (stack := sums.stacks.pop(vertex, None)) is None:
                continue
            if visit:
                visit(vertex, stack)
            if vertex == 0:
                return stack
            for edge in self.incoming[vertex]:
                sums.add_pull(edge.source, edge.arrow, stack)
        return g.new_zeros(len(g), *self.shapes[0])


@dataclass
class _Sums:
    """Running sums at vertices, added in place wherever no other stack shares their memory."""

    stacks: dict[int, Tensor]
    owned: set[int] = field(default_factory=set)

    def own(self, vertex: int) -> Tensor:
        # Autograd may have saved the tensor, so it is never overwritten while gradients are on.
        if vertex not in self.owned or torch.is_grad_enabled():
            self.stacks[vertex] = self.stacks[vertex].clone()
            self.owned.add(vertex)
        return self.stacks[vertex]

    def add(self, vertex: int, term: Tensor, origin: Tensor) -> None:
        shared = term.untyped_storage().data_ptr() == origin.untyped_storage().data_ptr()
        fresh = not shared and 0 not in term.stride() and not torch.is_grad_enabled()
        if vertex not in self.stacks:
            self.stacks[vertex] = term
            if fresh:
                self.owned.add(vertex)
        elif vertex in self.owned:
            self.own(vertex).add_(term)
        else:
            total = self.stacks[vertex]
            self.stacks[vertex] = term.add_(total) if fresh else total + term
            self.owned.add(vertex)

    def add_pull(self, vertex: int, arrow: Arrow, stack: Tensor) -> None:
        if isinstance(arrow, View) and arrow.partial and vertex in self.stacks:
            self.stacks[vertex] = arrow.pull_onto(self.own(vertex), stack)
        else:
            self.add(vertex, arrow.pull(stack), stack)

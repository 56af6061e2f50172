"""Parts of a quiver: its cuts, and what lies between two vertices."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from knowmat.quiver.arrow import Adjoint, Identity
from knowmat.quiver.graph import Edge, Quiver
from knowmat.quiver.moves import View


def single_cuts(quiver: Quiver) -> list[int]:
    """The vertices that every path to the output passes through, or comes in after."""
    cuts, reach = [], 0
    for vertex in range(quiver.output + 1):
        if reach <= vertex:
            cuts.append(vertex)
        reach = max(reach, quiver.last_reader.get(vertex, 0))
    return cuts


def crossing(quiver: Quiver, cuts: Iterable[int]) -> set[int]:
    """These vertices, and those with an edge that passes over one of them."""
    found = set(cuts)
    following = quiver.output + 1
    for vertex in range(quiver.output, -1, -1):
        if vertex in found:
            following = vertex
        elif following < quiver.last_reader.get(vertex, 0):
            found.add(vertex)
    return found


@dataclass(frozen=True, eq=False)
class Stretch:
    """The vertices of a quiver that lie on a path from `start` to `end`, both included."""

    quiver: Quiver
    vertices: list[int]

    @staticmethod
    def of(quiver: Quiver, start: int, end: int) -> "Stretch | None":
        """None if no path leads from one to the other."""
        reached, leading = {start}, {end}
        for edge in quiver.edges:
            if edge.source in reached:
                reached.add(edge.target)
        for edge in reversed(quiver.edges):
            if edge.target in leading:
                leading.add(edge.source)
        return Stretch(quiver, sorted(reached & leading)) if end in reached else None

    @property
    def feeding(self) -> set[int]:
        """The vertices outside it that have an edge into it, past its start."""
        edges = (edge for vertex in self.vertices[1:] for edge in self.quiver.incoming[vertex])
        return {edge.source for edge in edges} - set(self.vertices)

    def as_quiver(
        self, activations: Mapping[int, Tensor] | None, view: View | None
    ) -> tuple[Quiver, dict[int, int]]:
        """A quiver of its own, and the new number of each vertex. All that feeds it is a bias.

        Args:
            activations: at `feeding` and at the start. None leaves out what feeds it.
            view: the part of the start that is the new input, if not all of it as it stands.
        """
        whole, start = self.quiver, self.vertices[0]
        shape = whole.shapes[start]
        number = {vertex: new for new, vertex in enumerate(self.vertices, 1)}
        edges = [Edge(0, 1, Identity(shape, shape) if view is None else Adjoint.of(view))]
        biases = {}
        if view is not None and view.partial and activations:
            held = activations[start][None]
            biases[1] = (held - view.pull(view.push(held)))[0]
        for vertex in self.vertices[1:]:
            parts = [whole.biases[vertex]] if vertex in whole.biases else []
            for edge in whole.incoming[vertex]:
                if edge.source in number:
                    edges.append(replace(edge, source=number[edge.source], target=number[vertex]))
                elif activations:
                    parts.append(edge.arrow.push(activations[edge.source][None])[0])
            if parts:
                biases[number[vertex]] = sum(parts[1:], parts[0])
        shapes = (edges[0].arrow.source, *(whole.shapes[vertex] for vertex in self.vertices))
        return Quiver(shapes, tuple(edges), biases), number

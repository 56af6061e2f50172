"""`M.quiver()`: the induced representation, for reading."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from torch import Tensor

from knowmat.contract.traced import Traced
from knowmat.core.errors import InvalidInput
from knowmat.quiver import Adjoint, Arrow, Shape
from knowmat.quiver.moves import is_distinct_view

_KINDS = {
    "Identity": "identity",
    "Scale": "diagonal",
    "View": "view",
    "Gather": "gather",
    "MatMul": "matrix",
    "FrozenWeights": "matrix",
    "Conv": "convolution",
}


@dataclass(frozen=True, eq=False)
class InducedArrow:
    """One linear map of the frozen graph.

    Attributes:
        source: the vertex that it starts at.
        target: the vertex that it ends at.
        kind: "matrix", "convolution", "diagonal", "view", "gather", "sum", "padding", "identity"
            or "operator".
        layer: the module that it ran in; empty for the outermost.
        place: the operation, module and line of code, as text.
    """

    source: int
    target: int
    kind: str
    layer: str
    place: str
    _arrow: Arrow = field(repr=False)
    _traced: Traced = field(repr=False)

    def apply(self, v: Tensor) -> Tensor:
        """The map, on a tensor in the shape of `source`."""
        if not isinstance(v, Tensor) or v.shape != self._arrow.source:
            raise InvalidInput(f"This arrow takes a tensor of shape {self._arrow.source}.")
        with self._traced.computing():
            return self._arrow.push(v.to(self._traced.trace.x)[None])[0].clone()


@dataclass(frozen=True, eq=False, repr=False)
class InducedQuiver:
    """The model's graph, frozen at the input. A vertex holds its bias plus its arrows' images.

    Attributes:
        shapes: of the vertices. The first is the input, and the last is the model's output.
        arrows: sorted by target. Each leads to a higher vertex.
        layers: the vertex that holds each layer's output, for those that are in the graph.
    """

    shapes: tuple[Shape, ...]
    arrows: tuple[InducedArrow, ...]
    layers: Mapping[str, int]
    _biases: Mapping[int, Tensor]

    def bias(self, vertex: int) -> Tensor | None:
        """A copy of the vertex's bias, in the vertex's shape. None if it has none."""
        bias = self._biases.get(vertex)
        return None if bias is None else bias.expand(self.shapes[vertex]).clone()

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language. Vertices with a bias are shaded."""
        names = {vertex: name for name, vertex in self.layers.items()} | {0: "input"}
        lines = ["digraph quiver {", "  node [shape=box];"]
        for vertex, shape in enumerate(self.shapes):
            size = " × ".join(map(str, shape)) or "scalar"
            label = _quoted(f"{names[vertex]}\n{size}" if vertex in names else size)
            shading = ", style=filled" if vertex in self._biases else ""
            lines.append(f"  {vertex} [label={label}{shading}];")
        for arrow in self.arrows:
            about = f"label={_quoted(arrow.kind)}, tooltip={_quoted(arrow.place)}"
            lines.append(f"  {arrow.source} -> {arrow.target} [{about}];")
        return "\n".join([*lines, "}"]) + "\n"

    def __repr__(self) -> str:
        return f"<InducedQuiver of {len(self.shapes):,} vertices and {len(self.arrows):,} arrows>"


def induced_quiver(traced: Traced) -> InducedQuiver:
    quiver, layers = traced.trace.quiver, traced.trace.layers
    arrows = []
    for edge in quiver.edges:
        place = layers.places.get(edge.target)
        layer = layers.name_of(None if place is None else place.call)
        about = _kind(edge.arrow), layer, "" if edge.place is None else str(edge.place)
        arrows.append(InducedArrow(edge.source, edge.target, *about, edge.arrow, traced))
    vertices = MappingProxyType(layers.vertices)
    return InducedQuiver(quiver.shapes, tuple(arrows), vertices, quiver.biases)


def _kind(arrow: Arrow) -> str:
    if isinstance(arrow, Adjoint):
        return "padding" if is_distinct_view(arrow.arrow) else "sum"
    return _KINDS.get(type(arrow).__name__, "operator")


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

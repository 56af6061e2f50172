"""The constants of an activation that a model ends in, which bound how finely a row can sum."""

from torch import Tensor

from knowmat.quiver import Adjoint, Edge, Gather, Identity, Quiver, Scale, View
from knowmat.trace.rules import is_linear
from knowmat.trace.tape import Place


def last_constants(quiver: Quiver, like: Tensor) -> Tensor:
    """The size at each output of the f(0) of activations that no weight layer follows.

    A sigmoid's output of 1e-9 is 0.5 less almost 0.5. No row can resolve that, and none need.
    """
    steps: dict[int, list[Edge]] = {}
    sizes: dict[int, Tensor] = {}
    needed = {quiver.output}
    for vertex in range(quiver.output, -1, -1):
        if vertex not in needed:
            continue
        edges, sizes[vertex] = quiver.incoming[vertex], like.new_zeros(1, *quiver.shapes[vertex])
        if any(map(_is_activation, edges)):
            sizes[vertex] += quiver.biases.get(vertex, like.new_zeros(())).abs()
        else:
            moves = Identity | View | Gather | Adjoint | Scale
            steps[vertex] = [edge for edge in edges if isinstance(edge.arrow, moves)]
            needed.update(edge.source for edge in steps[vertex])
    for vertex, edges in reversed(steps.items()):
        for edge in edges:
            sizes[vertex] += edge.arrow.push(sizes[edge.source]).abs()
    return sizes[quiver.output][0]


def _is_activation(edge: Edge) -> bool:
    return isinstance(edge.place, Place) and not is_linear(edge.place.operation)

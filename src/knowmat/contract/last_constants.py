"""The constants of an activation that a model ends in, which bound how finely a row can sum."""

from torch import Tensor

from knowmat.quiver import Adjoint, Edge, Gather, Identity, Quiver, Scale, View
from knowmat.trace.rules.base import is_linear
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
        if any(map(_is_activation, edges)) and vertex in quiver.biases:
            sizes[vertex] += quiver.biases[vertex].abs()
        moves = Identity | View | Gather | Adjoint | Scale
        steps[vertex] = [e for e in edges if isinstance(e.arrow, moves) and not _is_steep(e)]
        needed.update(edge.source for edge in steps[vertex])
    for vertex, edges in reversed(steps.items()):
        for edge in edges:
            sizes[vertex] += edge.arrow.push(sizes[edge.source]).abs()
    return sizes[quiver.output][0]


def _is_steep(edge: Edge) -> bool:
    """What such a chord magnifies is no constant of the model's."""
    arrow = edge.arrow
    return (
        isinstance(arrow, Scale)
        and _is_activation(edge)
        and float(arrow.factor.float().abs().max()) > 1
    )


def _is_activation(edge: Edge) -> bool:
    return isinstance(edge.place, Place) and not is_linear(edge.place.operation)

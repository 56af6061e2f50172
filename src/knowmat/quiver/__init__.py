"""The frozen graph: vertices are tensors, arrows are linear maps. Internal."""

from knowmat.quiver.arrow import Adjoint, Arrow, Identity, Operator, Scale, Shape
from knowmat.quiver.graph import Edge, Quiver
from knowmat.quiver.moves import Gather, View
from knowmat.quiver.weights import Conv, MatMul

__all__ = [
    "Adjoint",
    "Arrow",
    "Conv",
    "Edge",
    "Gather",
    "Identity",
    "MatMul",
    "Operator",
    "Quiver",
    "Scale",
    "Shape",
    "View",
]

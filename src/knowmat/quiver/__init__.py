"""The frozen graph: vertices are tensors, arrows are linear maps."""
# ruff: noqa: F401

from knowmat.quiver.arrow import Adjoint, Arrow, Identity, Operator, Scale, Shape
from knowmat.quiver.attention import AttentionSecant, AttentionTangent, FrozenWeights
from knowmat.quiver.graph import Edge, Quiver
from knowmat.quiver.moves import Gather, View
from knowmat.quiver.scores import Scores
from knowmat.quiver.weights import Conv, MatMul

"""The arrows of message passing: those that pick a graph's nodes, or collect at them."""

from torch import Tensor

from knowmat.quiver.arrow import Operator
from knowmat.quiver.attention import FrozenWeights
from knowmat.quiver.graph import Edge, Quiver
from knowmat.quiver.moves import Gather
from knowmat.quiver.weights import MatMul

_PICKS = {"index", "_unsafe_index", "index_select", "gather", "take", "embedding"}
# As operators these add by index, or multiply by a sparse matrix.
_SUMS = {
    "index_add", "scatter_add", "scatter", "index_put", "_index_put_impl", "_unsafe_index_put",
    "mm", "addmm", "_sparse_addmm",
}  # fmt: skip
# A small one of these is written out, as a matrix between two reshapes.
_REDUCTIONS = {"scatter_reduce", "index_reduce", "segment_reduce"}


def picks(edge: Edge) -> bool:
    """Whether it takes entries by a tensor of indices."""
    return isinstance(edge.arrow, Gather) and edge.operation in _PICKS


def jumps(places: Tensor) -> bool:
    """Whether picked positions go both up and down along an axis, as slices and frames do not."""
    steps = (places.diff(dim=axis) for axis in range(places.ndim))
    return any((step > 0).any() and (step < 0).any() for step in steps)


def collects(edge: Edge) -> bool:
    """Whether each row of its target combines the rows that an index or an adjacency names."""
    arrow = edge.arrow
    if isinstance(arrow, MatMul) and arrow.left:
        nodes = arrow.weight.shape[-1]
        is_square = arrow.weight.numel() == nodes * nodes == arrow.weight.shape[-2] ** 2
        return is_square and bool((arrow.weight == 0).any())
    if isinstance(arrow, FrozenWeights):
        return arrow.source[0] == 1 and arrow.source == arrow.target and arrow.has_zeros()
    is_sum = isinstance(arrow, Operator) and edge.operation in _SUMS
    return is_sum or edge.operation in _REDUCTIONS


def is_halfway(quiver: Quiver, vertex: int) -> bool:
    """Whether the vertex lies between two arrows of one reduction."""
    incoming = quiver.incoming[vertex]
    if not incoming or incoming[0].operation not in _REDUCTIONS:
        return False
    readers = quiver.incoming[quiver.last_reader.get(vertex, 0)]
    return any(edge.place is incoming[0].place for edge in readers)

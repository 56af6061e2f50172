"""Drops the columns of a matrix product that nothing reads, such as fused queries and keys."""

from dataclasses import replace

import torch
from torch import Tensor

from knowmat.quiver import Edge, MatMul, Quiver, Shape, View


def without_unread_columns(quiver: Quiver) -> Quiver:
    """The same linear part. Vertices keep their numbers, and those that go are left empty."""
    shapes = list(quiver.shapes)
    changed: dict[Edge, Edge | None] = {}
    for edge in quiver.edges:
        product = edge.arrow
        if not isinstance(product, MatMul) or product.left or product.weight.ndim != 2:
            continue
        views, vertex = [], edge.target
        while len(quiver.incoming[vertex]) == len(quiver.outgoing[vertex]) == 1:
            (reader,) = quiver.outgoing[vertex]
            if not isinstance(reader.arrow, View):
                break
            views.append(reader)
            vertex = reader.target
        found = _narrowed(product, [e.arrow for e in views if isinstance(e.arrow, View)])
        if found is None:
            continue
        narrow, view = found
        changed |= dict.fromkeys(views)
        changed[edge] = replace(edge, arrow=narrow)
        changed[views[-1]] = replace(views[-1], source=edge.target, arrow=view)
        shapes[edge.target] = narrow.target
        for gone in views[:-1]:
            shapes[gone.target] = (0,)
    if not changed:
        return quiver
    edges = (changed.get(edge, edge) for edge in quiver.edges)
    return Quiver(tuple(shapes), tuple(edge for edge in edges if edge is not None))


def _narrowed(product: MatMul, views: list[View]) -> tuple[MatMul, View] | None:
    """A product with fewer columns, and one view of it that gives what the views gave."""
    if not any(view.partial for view in views):
        return None
    count, width = product.target
    index = torch.arange(count * width, device="cpu").view(1, count, width)
    for view in views:
        index = view.push(index)
    if not index.numel():
        return None
    row, column = index[0] // width, index[0] % width
    first, end = int(column.min()), int(column.max()) + 1
    if end - first == width:
        return None
    narrow = replace(product, target=(count, end - first), weight=product.weight[:, first:end])
    taken = _as_view(narrow.target, row * (end - first) + column - first)
    return None if taken is None else (narrow, taken)


def _as_view(source: Shape, index: Tensor) -> View | None:
    """The view that takes these flat positions, if one does."""
    offset = int(index.flatten()[0])
    strides = tuple(
        int(index.select(axis, min(1, length - 1)).flatten()[0]) - offset
        for axis, length in enumerate(index.shape)
    )
    reach = sum(stride * (length - 1) for stride, length in zip(strides, index.shape, strict=True))
    if min(strides, default=0) < 0 or offset + reach != index.max():
        return None
    numbered = torch.arange(offset + reach + 1, device="cpu")
    if not numbered.as_strided(index.shape, strides, offset).equal(index):
        return None
    return View(source, tuple(index.shape), (0, 1), strides, offset)

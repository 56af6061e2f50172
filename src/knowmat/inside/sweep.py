"""One pull of some rows, which any number of readers take what they need from."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from knowmat.contract.traced import Traced
from knowmat.core.memory import allocate
from knowmat.quiver import Shape

_WAYS_OUT = "Make the matrix with fewer rows, as with classes='top5', or name fewer layers."


class Reader:
    """Gets each stack in blocks of rows, and must copy what it keeps.

    Attributes:
        vertices: where it wants the units' contributions.
        traced: a recording of its own, if it reads one. It is then swept alone.
    """

    vertices: Collection[int] = ()
    traced: Traced | None = None

    def units(self, vertex: int, rows: slice, contributions: Tensor) -> None:
        """Called at each of `vertices`."""

    def slopes(self, vertex: int, rows: slice, slopes: Tensor) -> None:
        """Called at every vertex."""


def sweep(traced: Traced, index: Tensor, *readers: Reader) -> dict[int, Tensor]:
    """Pull the rows `index` once. Returns the activations at the readers' vertices."""

    def on_units(vertex: int, rows: slice, contributions: Tensor) -> None:
        for reader in readers:
            if vertex in reader.vertices:
                reader.units(vertex, rows, contributions)

    def on_slopes(vertex: int, rows: slice, slopes: Tensor) -> None:
        for reader in readers:
            reader.slopes(vertex, rows, slopes)

    vertices = {vertex for reader in readers for vertex in reader.vertices}
    swept, index = readers[0].traced or traced, index.to(traced.trace.x.device)
    activations = swept.contributions.sweep(index, vertices, on_units, on_slopes)
    traced.check.count(swept.check.residuals)
    return activations


def all_rows(traced: Traced) -> Tensor:
    return torch.arange(len(traced.classes), device=traced.trace.x.device)


def zeros_for(traced: Traced, rows: int, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """(rows, *shape) for each name. One allocation, so that too much is refused at once."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    flat = allocate((rows * sum(sizes),), traced.trace.x, _WAYS_OUT).zero_()
    parts = flat.split([rows * size for size in sizes]) if sizes else ()
    return {name: part.view(rows, *shapes[name]) for name, part in zip(shapes, parts, strict=True)}

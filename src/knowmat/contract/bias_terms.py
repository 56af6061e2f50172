"""The bias column as a pull finds it: the sum of g·b over the vertices that it passes."""

from functools import cached_property

import torch
from torch import Tensor

from knowmat.quiver import Conv, MatMul, Quiver, Shape


def bias_terms(g: Tensor, bias: Tensor) -> Tensor:
    """g·b for each entry of the bias, which may serve many units."""
    shape = (1,) * (g.ndim - 1 - bias.ndim) + bias.shape
    return g.sum_to_size(len(g), *shape) * bias


class BiasTerms:
    """Collects them sample by sample. It gives up if a vertex does not show its samples first."""

    def __init__(self, quiver: Quiver, samples: int) -> None:
        self._quiver, self._samples = quiver, samples
        self._terms: list[Tensor] | None = []

    def add(self, vertex: int, g: Tensor) -> None:
        """`g` is the stack at a vertex that has a bias."""
        bias, shape = self._quiver.biases[vertex], self._quiver.shapes[vertex]
        if self._terms is None:
            return
        if self._samples == 1:
            self._terms.append(bias_terms(g, bias).reshape(len(g), -1).sum(1, keepdim=True))
        elif self._starts_with_samples(vertex):
            each = bias.expand(self._samples, *((1,) * (len(shape) - bias.ndim) + bias.shape)[1:])
            terms = g @ bias if bias.shape == shape[1:] and bias.ndim == 1 else bias_terms(g, each)
            self._terms.append(terms.reshape(len(g), self._samples, -1).sum(2))
        else:
            self._terms = None

    def add_by_image(self, vertex: int, terms: Tensor) -> None:
        """`terms` is (rows, the vertex's first axis)."""
        if self._terms is not None and self._samples == 1:
            self._terms.append(terms.sum(1, keepdim=True))
        elif self._terms is not None and self._starts_with_samples(vertex):
            self._terms.append(terms)
        else:
            self._terms = None

    def column(self) -> Tensor | None:
        """(2, samples, rows): the bias column, and the same sum with each term made positive."""
        if not self._terms:
            return None
        stacked = torch.stack(self._terms, -1).transpose(0, 1)
        return torch.stack([stacked.sum(-1), stacked.abs().sum(-1)])

    def _starts_with_samples(self, vertex: int) -> bool:
        """Where another axis is as long, a weight layer that keeps samples apart tells which."""
        shape, edges = self._quiver.shapes[vertex], self._quiver.incoming[vertex]
        if shape[:1] != (self._samples,) or self._samples not in shape[1:]:
            return shape[:1] == (self._samples,)
        if any(isinstance(edge.arrow, MatMul) and not edge.arrow.left for edge in edges):
            return len(shape) == 2
        return len(shape) > 3 and shape in self._convolved

    @cached_property
    def _convolved(self) -> set[Shape]:
        return {edge.arrow.target for edge in self._quiver.edges if isinstance(edge.arrow, Conv)}

"""Readers of a sweep: the contributions of a traced model's layers, heads and biases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from knowmat.contract.bias_terms import bias_terms
from knowmat.contract.traced import Traced
from knowmat.inside.again import with_layers
from knowmat.inside.heads import head_maps
from knowmat.inside.sweep import Reader, zeros_for
from knowmat.quiver import Shape, View
from knowmat.trace.layers import Site, numbered


class SiteReader(Reader):
    """Finds {name: (rows, *shape of the site)}, with every reader of each site's vertex."""

    def __init__(self, traced: Traced, rows: int, sites: Mapping[str, Site]) -> None:
        self.sites = sites
        self.found = zeros_for(traced, rows, {name: site.shape for name, site in sites.items()})
        self._names: dict[int, list[str]] = {}
        for name, site in self.sites.items():
            if site.vertex is not None:
                self._names.setdefault(site.vertex, []).append(name)
        self.vertices = self._names.keys()

    def units(self, vertex: int, rows: slice, contributions: Tensor) -> None:
        for name in self._names.get(vertex, ()):
            self.found[name][rows] += self.sites[name].taken_from(contributions)


class LayerReader(SiteReader):
    """For the layers that match `patterns`, as forward hooks would see them."""

    traced: Traced

    def __init__(self, traced: Traced, rows: int, patterns: Sequence[str]) -> None:
        self.traced = with_layers(traced, patterns)
        super().__init__(traced, rows, self.traced.trace.layers.matching(patterns))


class HeadReader(Reader):
    """Finds {attention's name: (rows, heads, query positions)}."""

    def __init__(self, traced: Traced, rows: int) -> None:
        trace = traced.trace
        self._heads = head_maps(trace.quiver, trace.layers, trace.x.device)
        self.found = zeros_for(traced, rows, {name: own.shape for name, own in self._heads.items()})
        self._names = {vertex: name for name, own in self._heads.items() for vertex in own.cells}
        self.vertices = self._names.keys()

    def units(self, vertex: int, rows: slice, contributions: Tensor) -> None:
        name = self._names[vertex]
        self.found[name][rows] += self._heads[name].summed(vertex, contributions)


class BiasReader(Reader):
    """Finds {layer's name: (rows,)}, or each unit's share if `located`."""

    def __init__(self, traced: Traced, rows: int, located: bool = False) -> None:
        self._biases, self._located = traced.quiver.biases, located
        self._groups = _bias_groups(traced)
        shapes = {name: group.shape if located else () for name, group in self._groups.items()}
        self.found = zeros_for(traced, rows, shapes)
        self._names = {v: name for name, group in self._groups.items() for v in group.vertices}

    def slopes(self, vertex: int, rows: slice, slopes: Tensor) -> None:
        if (name := self._names.get(vertex)) is None:
            return
        if self._located:
            units, view = slopes * self._biases[vertex], self._groups[name].view
            self.found[name][rows] += units if view is None else view.push(units)
        else:
            terms = bias_terms(slopes, self._biases[vertex])
            self.found[name][rows] += terms.reshape(len(slopes), -1).sum(1)


class SlopeReader(Reader):
    """Finds the rows of J, (rows, d)."""

    def __init__(self, traced: Traced, rows: int) -> None:
        self.found = zeros_for(traced, rows, {"J": (traced.trace.x.numel(),)})["J"]

    def slopes(self, vertex: int, rows: slice, slopes: Tensor) -> None:
        if vertex == 0:
            self.found[rows] = slopes.reshape(len(slopes), -1)


@dataclass(frozen=True)
class _BiasGroup:
    """Biases that are added up under one name, in `shape`: their own, or that of `view`."""

    vertices: list[int]
    shape: Shape
    view: View | None


def _bias_groups(traced: Traced) -> dict[str, _BiasGroup]:
    """By the module that adds them. Those not in its output's shape also name their operation."""
    quiver, layers = traced.quiver, traced.trace.layers
    groups: dict[tuple[str, Shape], _BiasGroup] = {}
    for vertex in sorted(quiver.biases):
        place, shape, view = layers.places.get(vertex), quiver.shapes[vertex], None
        call = None if place is None else place.call
        name, site = layers.name_of(call), layers.output_of(call)
        fits = site is not None and site.vertex is not None and quiver.shapes[site.vertex] == shape
        if traced.trace.start is not None and vertex == traced.trace.quiver.output:
            name = "baseline"
        elif name and site and fits and math.prod(site.shape) == math.prod(shape):
            shape, view = site.shape, site.view
        else:
            name = f"{name} ({'output' if place is None else place.operation})".lstrip()
        groups.setdefault((name, shape), _BiasGroup([], shape, view)).vertices.append(vertex)
    return dict(zip(numbered(name for name, _ in groups), groups.values(), strict=True))

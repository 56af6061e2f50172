"""The contributions of a traced model's layers, heads and biases."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.api.heads import head_maps
from knowmat.api.traced import Traced
from knowmat.contract.bias_terms import bias_terms
from knowmat.contract.contributions import Receiver
from knowmat.core.errors import InvalidInput
from knowmat.core.memory import allocate
from knowmat.quiver import Shape, View
from knowmat.trace.layers import Site, numbered

_WAYS_OUT = "Make the matrix with fewer rows, as with classes='top5', or name fewer layers."


def through(traced: Traced, patterns: Iterable[str]) -> dict[str, Tensor]:
    sites = traced.trace.layers.matching(patterns)
    if not sites:
        raise InvalidInput("Name at least one layer. M.layers lists them, and '*' matches a level.")
    with traced.computing():
        results = zeros_for(traced, {name: site.shape for name, site in sites.items()})
        vertices = {site.vertex for site in sites.values() if site.vertex is not None}
        traced.contributions.sweep(all_rows(traced), vertices, on_units=adder(sites, results))
    return results


def heads(traced: Traced) -> dict[str, Tensor]:
    def receive(vertex: int, rows: slice, units: Tensor) -> None:
        if name := named_at.get(vertex):
            results[name][rows] += found[name].summed(vertex, units)

    with traced.computing():
        found = head_maps(traced.trace)
        named_at = {vertex: name for name, own in found.items() for vertex in own.cells}
        results = zeros_for(traced, {name: own.shape for name, own in found.items()})
        if named_at:
            traced.contributions.sweep(all_rows(traced), named_at, on_units=receive)
    return results


def biases(traced: Traced, located: bool) -> dict[str, Tensor]:
    quiver, groups = traced.quiver, _bias_groups(traced)
    named_at = {vertex: name for name, group in groups.items() for vertex in group.vertices}

    def receive(vertex: int, rows: slice, g: Tensor) -> None:
        if (name := named_at.get(vertex)) is None:
            return
        if located:
            units, view = g * quiver.biases[vertex], groups[name].view
            results[name][rows] += units if view is None else view.push(units)
        else:
            results[name][rows] += bias_terms(g, quiver.biases[vertex]).reshape(len(g), -1).sum(1)

    with traced.computing():
        results = zeros_for(traced, {n: g.shape if located else () for n, g in groups.items()})
        traced.contributions.sweep(all_rows(traced), (), on_slopes=receive)
    return results


def all_rows(traced: Traced) -> Tensor:
    return torch.arange(traced.check.logits.shape[1], device=traced.trace.x.device)


def zeros_for(traced: Traced, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """(C, *shape) for each name. One allocation, so that too much is refused at once."""
    rows, sizes = traced.check.logits.shape[1], [math.prod(shape) for shape in shapes.values()]
    flat = allocate((rows * sum(sizes),), traced.trace.x, _WAYS_OUT).zero_()
    parts = flat.split([rows * size for size in sizes]) if sizes else ()
    return {name: part.view(rows, *shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def adder(sites: Mapping[str, Site], results: Mapping[str, Tensor]) -> Receiver:
    """Adds each stack to the results of the sites at its vertex."""
    named_at: dict[int | None, list[str]] = {}
    for name, site in sites.items():
        named_at.setdefault(site.vertex, []).append(name)

    def receive(vertex: int, rows: slice, stack: Tensor) -> None:
        for name in named_at.get(vertex, ()):
            results[name][rows] += sites[name].taken_from(stack)

    return receive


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
        if name and site and fits and math.prod(site.shape) == math.prod(shape):
            shape, view = site.shape, site.view
        else:
            name = f"{name} ({'output' if place is None else place.operation})".lstrip()
        groups.setdefault((name, shape), _BiasGroup([], shape, view)).vertices.append(vertex)
    return dict(zip(numbered(name for name, _ in groups), groups.values(), strict=True))

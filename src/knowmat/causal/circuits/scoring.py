"""Scores over all pairs: first to prune units, and then of the edges, with the self-check."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from knowmat.causal.circuits.batches import Batch, Batches
from knowmat.causal.circuits.scores import edge_scores, show_slopes
from knowmat.causal.circuits.wiring import Wiring
from knowmat.core.errors import Inexact, InvalidInput, TooLarge
from knowmat.core.memory import free_memory, readable
from knowmat.core.progress import Progress
from knowmat.core.pytorch import exact
from knowmat.trace.tape import Value

_BYTES_OF_AN_EDGE = 200  # In the tables, and in the scores that they are made from.
_ROUNDINGS = 64


@dataclass(frozen=True, eq=False)
class Graph:
    """The fields are as in `Wiring`."""

    names: list[str]
    ports: list[tuple[str, str]]
    is_edge: Tensor

    def check(self, wiring: Wiring, batch: Batch) -> None:
        if (wiring.names, wiring.ports) != (self.names, self.ports):
            raise InvalidInput(
                f"{batch.name} gives the model another graph than the first: its two inputs differ "
                "in another argument, or in their padding. Use pairs of one kind."
            )


@dataclass(frozen=True, eq=False)
class Scored:
    """Means over the pairs.

    Attributes:
        edges: (ports, nodes).
        effects: (pairs, nodes). Those of the input and the output are the real changes.
        residual: the largest miss of a node's sums, in the output's units.
        rounding: how large a change rounding alone could give.
    """

    graph: Graph
    edges: Tensor
    effects: Tensor
    residual: float
    rounding: float


def prune(batches: Batches, most_units: int, shown: bool) -> None:
    """Of the units that wildcards name, keep those whose mean effects are largest."""
    prunable = batches.first.nodes.prunable
    units = [(layer, number) for layer, numbers in prunable.items() for number in numbers]
    named = sum(len(site.names) for site in batches.first.nodes.sites.values())
    _require_room_for(named - len(units) + min(len(units), most_units))
    if len(units) <= most_units:
        return
    sites = list(batches.first.nodes.sites.values())
    totals = [torch.zeros(len(site.names), dtype=torch.float64) for site in sites]
    held = sum(math.prod(value.shape) for value in batches.first.recording.steps)
    with Progress("Ranking units", len(batches.pairs), shown) as bar:
        for batch in batches.each(2 * held):
            own = dict(zip(batch.nodes.sites, totals, strict=True))

            def add(
                value: Value, g: Tensor, batch: Batch = batch, own: dict[Value, Tensor] = own
            ) -> None:
                units = g * batch.recording.changes[value]
                own[value] += batch.by_pair(batch.nodes.sites[value], units).sum(0)

            with exact(batch.recording.trace.x.device):
                show_slopes(batch.recording, own.keys() & batch.recording.changes.keys(), add)
            bar.advance(len(batch.numbers))
            del batch, add
    sizes = {
        n: abs(e)
        for s, t in zip(sites, totals, strict=True)
        for n, e in zip(s.names, t.tolist(), strict=True)
    }
    units.sort(key=lambda unit: -sizes[f"{unit[0]}[{unit[1]}]"])
    kept = {name: [n for layer, n in units[:most_units] if layer == name] for name in prunable}
    batches.choose(replace(batches.choice, kept=kept))


def scored(batches: Batches, shown: bool) -> Scored:
    first = batches.wiring(batches.first)
    graph, count = Graph(first.names, first.ports, first.is_edge.clone()), len(batches.pairs)
    edges = torch.zeros(graph.is_edge.shape, dtype=torch.float64)
    effects = edges.new_zeros(count, len(graph.names))
    misses, rounding = edges.new_zeros(2, len(graph.names)), 0.0
    with Progress("Scoring edges", count, shown) as bar:
        for batch in batches.each(first.numbers_held):
            wiring = batches.wiring(batch)
            graph.check(wiring, batch)
            graph.is_edge.logical_or_(wiring.is_edge)
            own, effects[batch.numbers], own_rounding = _of_batch(batch, wiring)
            misses += _checked_misses(graph, own, effects[batch.numbers], own_rounding, batch)
            edges += own
            rounding += own_rounding
            bar.advance(len(batch.numbers))
            del batch, wiring  # The next one is recorded before these names are set again.
    return Scored(
        graph, edges / count, effects, float(misses.abs().max()) / count, rounding / count
    )


def _of_batch(batch: Batch, wiring: Wiring) -> tuple[Tensor, Tensor, float]:
    """The edges, each pair's effects at the nodes, and the size of their sum's rounding."""
    recording, trace = batch.recording, batch.recording.trace
    assert trace.start is not None
    effects = torch.zeros(len(batch.numbers), len(wiring.names), dtype=torch.float64)
    effects[:, 0] = effects[:, -1] = trace.output.cpu().double() - trace.start.cpu().double()
    levels = [trace.output.abs().sum() + trace.start.abs().sum()]

    def add(value: Value, g: Tensor) -> None:
        if value in recording.changes:
            units = g * recording.changes[value]
            effects[:, wiring.numbers[value]] += batch.by_pair(wiring.sites[value], units)
            levels.append(g.norm() * recording.sizes[value])

    with exact(trace.x.device):
        edges = edge_scores(wiring, add)
    return edges, effects, trace.eps * float(torch.stack(levels).norm())


def _checked_misses(
    graph: Graph, edges: Tensor, effects: Tensor, rounding: float, batch: Batch
) -> Tensor:
    """(2, nodes): by how much the edges into each node, and those out of it, miss its effect.

    A node's effect is its slope times its real change, which no push has a part in.
    """
    places = {name: place for place, name in enumerate(graph.names)}
    receivers = torch.tensor([places[name] for name, _ in graph.ports])

    def sums(terms: Tensor) -> Tensor:
        entering = terms.new_zeros(len(places)).index_add_(0, receivers, terms.sum(1))
        return torch.stack([entering, terms.sum(0)])

    misses = sums(edges) - effects.sum(0)
    misses[0, 0] = misses[1, -1] = 0
    share = batch.recording.trace.eps**0.5
    allowed = share * (sums(edges.abs()) + effects[:, 0].abs().sum()) + _ROUNDINGS * rounding
    if not (misses.abs() <= allowed).all():
        side, place = divmod(
            int((misses.abs() / allowed).nan_to_num(math.inf).argmax()), len(places)
        )
        raise Inexact(
            f"{batch.name} has edges {('into', 'out of')[side]} "
            f"{graph.names[place]!r} that miss its effect by {abs(misses[side, place]):.2g}, which "
            "rounding cannot explain. A rule given to register_rule may not match its operation; "
            "otherwise try float64, and please report it."
        )
    return misses


def _require_room_for(nodes: int) -> None:
    """Each node may feed all later ones, at up to three ports."""
    edges = 3 * nodes * nodes // 2
    if (needed := edges * _BYTES_OF_AN_EDGE) > (free := free_memory(torch.device("cpu"))):
        raise TooLarge(
            f"{nodes:,} nodes may have {edges:,} edges, which need {readable(needed)}, and "
            f"{readable(free)} of memory is free. Name fewer nodes, or lower most_units."
        )

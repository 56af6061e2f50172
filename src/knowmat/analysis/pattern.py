"""Activation patterns: the side of each ReLU-like unit, and the winner of each pooling window."""

from collections import defaultdict

import torch
from torch import Tensor

from knowmat.analysis.arguments import check_ends
from knowmat.contract.plan import reached
from knowmat.core.errors import UnsupportedOperation
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model, own_model
from knowmat.core.pytorch import exact
from knowmat.quiver import Edge, Gather, Identity, Quiver, Scale, View
from knowmat.trace.freeze import trace
from knowmat.trace.result import Trace


@leaves_as_found
def hamming(model: Model, x: Tensor, y: Tensor) -> int:
    """How many units are on at one input only, plus how many pooling windows changed their winner.

    A window that is wholly off at either input counts as no change. x and y are single samples of
    one shape. A model that is not ReLU-like raises `UnsupportedOperation`.
    """
    check_ends(model, x, y)
    return distance(*traced_ends(model, x, y))


def traced_ends(model: Model, x: Tensor, y: Tensor) -> tuple[Trace, Trace]:
    """A ReLU-like model at two inputs, frozen on one graph."""
    model = own_model(model)
    first, second = trace(model, x), trace(model, y)
    if cause := first.not_relu_like or second.not_relu_like:
        raise UnsupportedOperation(
            f"The model is not ReLU-like, because of {cause}. Walls and patterns need affine "
            "layers, max pooling, and activations with two slopes through the origin (ReLU, leaky "
            "ReLU, PReLU, abs). knowmat.displacement works on any model."
        )
    if not same_graph(first, second):
        raise UnsupportedOperation(
            "The model runs different operations at the two inputs, so their units do not "
            "correspond. Pass a function that follows one branch."
        )
    return first, second


def same_graph(first: Trace, second: Trace) -> bool:
    ours, theirs = (
        [(e.source, e.target, type(e.arrow), str(e.place)) for e in end.quiver.edges]
        for end in (first, second)
    )
    return first.quiver.shapes == second.quiver.shapes and ours == theirs


def distance(first: Trace, second: Trace) -> int:
    """The Hamming distance between two traces on one graph."""
    count, device = 0, first.x.device
    with exact(device):
        awake = [awake_windows(end.quiver, device) for end in (first, second)]
        for number, edges in enumerate(zip(first.quiver.edges, second.quiver.edges, strict=True)):
            a, b = (edge.arrow for edge in edges)
            if isinstance(a, Scale) and isinstance(b, Scale) and is_units(edges[0]):
                assert a.on is not None and b.on is not None
                count += int((a.on != b.on).count_nonzero())
            elif isinstance(a, Gather) and isinstance(b, Gather) and is_windows(edges[0]):
                changed = (a.index != b.index) & awake[0][number] & awake[1][number]
                count += int(changed.count_nonzero())
    return count


def is_units(edge: Edge) -> bool:
    return isinstance(edge.arrow, Scale) and edge.arrow.sides is not None


def is_windows(edge: Edge) -> bool:
    return isinstance(edge.arrow, Gather) and edge.arrow.windows is not None


def awake_windows(quiver: Quiver, device: torch.device) -> dict[int, Tensor]:
    """For each pooling edge, by number, which of its windows are not wholly off.

    A window is off if all its entries are, as in pool(relu(z)), or its result is: relu(pool(z)).
    """
    pools = {number: edge for number, edge in enumerate(quiver.edges) if is_windows(edge)}
    if not pools:
        return {}
    masks, outgoing, awake = reached(quiver, device), defaultdict(list), {}
    for edge in quiver.edges:
        outgoing[edge.source].append(edge)
    for number, edge in pools.items():
        assert isinstance(edge.arrow, Gather) and edge.arrow.windows is not None
        awake[number] = _unsilenced(quiver.shapes[edge.target], outgoing, edge.target, device)
        if (mask := masks[edge.source]) is not None:
            # Padding is position -1, which finds the False at the end.
            entries = torch.cat([mask.flatten(), mask.new_zeros(1)])[edge.arrow.windows()]
            awake[number] = awake[number] & entries.any(-1)
    return awake


def _unsilenced(
    shape: tuple[int, ...], outgoing: dict[int, list[Edge]], vertex: int, device: torch.device
) -> Tensor:
    """The entries of a vertex that are not silenced by the units that follow it directly."""
    passed = torch.full(shape, not outgoing[vertex], device=device)
    for edge in outgoing[vertex]:
        arrow = edge.arrow
        if isinstance(arrow, Scale) and is_units(edge):
            passed |= arrow.factor != 0
        elif isinstance(arrow, Scale | Identity | View):
            later = _unsilenced(arrow.target, outgoing, edge.target, device)
            passed |= arrow.pull(later[None].float())[0] != 0
        else:
            return passed.fill_(True)
    return passed

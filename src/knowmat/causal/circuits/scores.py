"""The scores of all edges of one batch, from one pull.

The two sides of an edge meet on the stream. Each sender's change is pushed along it, each port's
slope is pulled back to it, and their products are the edges.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from knowmat.causal.circuits.ports import along, indices_of, pulled_through, writing
from knowmat.causal.circuits.recording import Recording
from knowmat.causal.circuits.senders import Sent, last_uses, sent_through
from knowmat.causal.circuits.steps import Steps, add_to
from knowmat.causal.circuits.wiring import Receiver, Wiring
from knowmat.core.pytorch import matmul
from knowmat.trace.tape import Value

_IN_CACHE = 1 << 20  # Bytes.

OnSite = Callable[[Value, Tensor], None]
"""Gets a site's value, and the slope of the batch's summed outputs there."""


def show_slopes(recording: Recording, values: set[Value], on_site: OnSite) -> None:
    """A pull that scores no edges."""
    steps, waiting = recording.steps, set(values)
    sums = {steps.output: recording.trace.x.new_ones(1, *steps.output.shape)}
    for value in reversed(steps):
        if waiting and (g := sums.pop(value, None)) is not None:
            if value in waiting:
                on_site(value, g[0])
                waiting.remove(value)
            steps[value].pull(g, sums)


def edge_scores(wiring: Wiring, on_site: OnSite) -> Tensor:
    """(ports, nodes), summed over the batch, in float64 on the CPU."""
    steps, sent = wiring.steps, _sent(wiring)
    scores = torch.zeros(wiring.is_edge.shape, dtype=torch.float64)
    sums = {steps.output: wiring.recording.trace.x.new_ones(1, *steps.output.shape)}
    for value in reversed(steps):
        sent.pop(value, None)
        if value in wiring.early or (g := sums.pop(value, None)) is None:
            continue
        if (receiver := wiring.receivers.get(value)) is not None:
            if value in wiring.sites:
                on_site(value, g[0])
            for source, slopes in _at_the_stream(wiring, receiver, g).items():
                if (own := sent.get(source)) is not None:
                    found = matmul(slopes.reshape(len(slopes), -1), own.stack.flatten(1).T)
                    scores[receiver.lines[:, None], own.nodes] += found.cpu()
                if source not in wiring.early:
                    add_to(sums, source, slopes.sum(0, keepdim=True))
        if receiver is None or value in wiring.partial:
            steps[value].pull(g if receiver is None else g * (receiver.site.labels < 0), sums)
    return scores


def _sent(wiring: Wiring) -> dict[Value, Sent]:
    """At the values that receivers read."""
    steps, recording = wiring.steps, wiring.recording
    values = steps.before(wiring.read, wiring.passes_on)
    sent, done = {steps.input: Sent([0], recording.trace.x[None])}, last_uses(values, steps)
    for value in filter(steps.__contains__, values):
        found = sent_through(steps[value], sent) if wiring.passes_on(value) else None
        if (site := wiring.sites.get(value)) is not None and value in recording.changes:
            own = Sent.at(site, wiring.numbers[value], recording.changes[value])
            found = own + Sent(found.nodes, found.stack * (site.labels < 0)) if found else own
        if found is not None:
            sent[value] = found
        for source in set(done[value]) - wiring.read:
            sent.pop(source, None)
    return sent


def _at_the_stream(wiring: Wiring, receiver: Receiver, g: Tensor) -> dict[Value, Tensor]:
    """The slope through each port, as a stack, at the values that the receiver reads."""
    site, core, ports, steps = receiver.site, receiver.core, receiver.ports, wiring.steps
    if len(ports.in_turn) > 1 or site.value in wiring.partial:
        g = g * site.spread(ports.in_turn)
    by_turn = pulled_through(core.values, steps, {site.value: g})
    turns = ports.turns[ports.nodes].tolist()
    sums: dict[Value, Tensor] = {}
    projected: dict[Value, Tensor] = {}
    for entry, weights, reads in zip(core.entries, core.weights, ports.reads, strict=True):
        if (stack := by_turn.pop(entry, None)) is None:
            continue
        if weights is None:
            is_read = reads.to(g.device).view(-1, *(1,) * len(entry.shape))
            add_to(sums, entry, stack if len(turns) == 1 else stack[turns] * is_read)
            continue
        source = steps[entry].sources[0]
        if source not in projected:
            projected[source] = g.new_zeros(len(turns), *source.shape)
        for port in reads.any(1).nonzero()[:, 0].tolist():
            channels = indices_of(reads[port])
            own = stack[turns[port]][along(weights, channels)]
            projected[source][port] += writing(weights, channels).pull(own[None])[0]
    for source in list(projected):
        add_to(sums, source, projected.pop(source))
    return _pulled_in_blocks(receiver.own, steps, sums)


def _pulled_in_blocks(
    values: list[Value], steps: Steps, sums: dict[Value, Tensor]
) -> dict[Value, Tensor]:
    """A norm takes many passes over its stack, which are quicker while that is in the cache."""
    if not sums or not values:
        return sums
    first = next(iter(sums.values()))
    rows = max(1, _IN_CACHE // first[0].nbytes)
    if rows >= len(first) or not first.is_cpu or any(steps[v].has_weights for v in values):
        return pulled_through(values, steps, sums)
    found: dict[Value, Tensor] = {}
    for start in range(0, len(first), rows):
        block = {value: stack[start : start + rows] for value, stack in sums.items()}
        for value, stack in pulled_through(values, steps, block).items():
            if value not in found:
                found[value] = stack.new_empty(len(first), *value.shape)
            found[value][start : start + rows] = stack
    return found

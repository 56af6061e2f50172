"""Each sender's own change, pushed along the stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.causal.circuits.nodes import Site
from knowmat.causal.circuits.ports import along, by_channel, indices_of, reading
from knowmat.causal.circuits.steps import Step, pushed
from knowmat.quiver import Conv, MatMul
from knowmat.trace.tape import Value


@dataclass(eq=False)
class _Room:
    """Memory that a stream's senders share, with space for those that are yet to join."""

    stack: Tensor
    used: int


@dataclass(frozen=True, eq=False)
class Sent:
    """What some nodes add to the change of one value: a row of `stack` for each of `nodes`."""

    nodes: list[int]
    stack: Tensor
    room: _Room | None = None

    @staticmethod
    def at(site: Site, nodes: list[int], change: Tensor) -> "Sent":
        if len(nodes) == 1 and site.is_whole:
            return Sent(nodes, change[None])
        return Sent(nodes, change * site.spread(torch.eye(len(nodes), dtype=torch.bool)))

    def __add__(self, other: "Sent") -> "Sent":
        if len(other.nodes) > len(self.nodes):
            return other + self
        if other.nodes == self.nodes:
            return Sent(self.nodes, self.stack + other.stack)
        nodes = list(dict.fromkeys(self.nodes + other.nodes))
        count, room = len(self.nodes), self.room
        if len(nodes) < count + len(other.nodes):
            stack = self.stack.new_zeros(len(nodes), *self.stack.shape[1:])
            stack[:count] = self.stack
            places = torch.tensor(list(map(nodes.index, other.nodes)), device=stack.device)
            return Sent(nodes, stack.index_add_(0, places, other.stack))
        if room is None or room.used != count or len(room.stack) < len(nodes):
            spare = 1 if room is None else 3  # A stream that runs through norms never grows twice.
            room = _Room(self.stack.new_empty(spare * len(nodes), *self.stack.shape[1:]), count)
            room.stack[:count] = self.stack
        room.stack[count : len(nodes)], room.used = other.stack, len(nodes)
        return Sent(nodes, room.stack[: len(nodes)], room)


def sent_through(step: Step, given: Mapping[Value, Sent | None]) -> Sent | None:
    """None if nothing comes to it."""
    inner: dict[Value, Sent] = {}
    for value, terms in step.forms:
        for source, path in terms:
            if (sent := inner.get(source) or given.get(source)) is None:
                continue
            if step.weights is not None and len(sent.nodes) > 1:
                sent = Sent(sent.nodes, _through_weights(step.weights, sent.stack))
            elif (stack := pushed(path, sent.stack)) is not sent.stack:
                sent = Sent(sent.nodes, stack)
            inner[value] = inner[value] + sent if value in inner else sent
    return inner.get(step.value)


def last_uses(values: Sequence[Value], steps: Mapping[Value, Step]) -> dict[Value, list[Value]]:
    """For each of the values, the sources that none after it reads."""
    last = {source: value for value in values if value in steps for source in steps[value].sources}
    found: dict[Value, list[Value]] = {value: [] for value in values}
    for source, value in last.items():
        found[value].append(source)
    return found


def _through_weights(weights: MatMul | Conv, stack: Tensor) -> Tensor:
    """A head fills few of a projection's channels, and needs only their weights."""
    used = (by_channel(weights, stack) != 0).cpu()
    if 2 * used.sum() > used.numel():
        return weights.push(stack)
    out = stack.new_empty(len(stack), *weights.target)
    for row, mask in enumerate(used):
        if mask.any():
            channels = indices_of(mask)
            own = stack[row][along(weights, channels)]
            out[row] = reading(weights, channels).push(own[None])[0]
        else:
            out[row] = 0
    return out

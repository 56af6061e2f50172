"""Which nodes of a recording can feed which, and what lies between them."""

import math
from collections.abc import MutableMapping
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.causal.circuits.nodes import INPUT, OUTPUT, Site
from knowmat.causal.circuits.ports import ONE_PORT, Core, Ports, ports_of
from knowmat.causal.circuits.recording import Recording
from knowmat.trace.tape import Value

KnownPorts = MutableMapping[tuple[object, ...], Ports]


@dataclass(frozen=True, eq=False)
class Receiver:
    """A site, and the way that leads to it from the stream.

    Attributes:
        own: the values before the core that no other receiver needs, in order.
        lines: the place of each port in `Wiring.ports`.
    """

    site: Site
    core: Core
    ports: Ports
    own: list[Value]
    lines: Tensor


class Wiring:
    """The graph of one recording.

    Attributes:
        names: of all nodes, from the input to the output.
        numbers: for each site, the places of its nodes among those.
        ports: each node's name and the kind of port, for all ways into a node.
        is_edge: (ports, nodes), whether a path leads there that passes no other node.
        senders: for each value, the nodes that have such a path to it, as bits.
        early: the values that no node but the input comes before.
        read: the values that receivers take from the stream.
    """

    def __init__(self, recording: Recording, sites: dict[Value, Site], known: KnownPorts) -> None:
        self.recording, self.steps, self.sites = recording, recording.steps, sites
        self.names = [
            INPUT,
            *dict.fromkeys(n for site in sites.values() for n in site.names),
            OUTPUT,
        ]
        places = {name: place for place, name in enumerate(self.names)}
        self.numbers = {v: [places[name] for name in site.names] for v, site in sites.items()}
        self.partial = {value for value, site in sites.items() if not site.is_whole}
        self.senders = {self.steps.input: 1}
        self._arriving = {self.steps.input: 1}
        for value, step in self.steps.items():
            arriving = 0
            for source in step.sources:
                arriving |= self.senders[source]
            self._arriving[value] = self.senders[value] = arriving
            if value in sites:
                own = sum(1 << number for number in self.numbers[value])
                self.senders[value] = own | (arriving if value in self.partial else 0)
        self.early = {value for value, bits in self.senders.items() if bits == 1}
        self._readers = self.steps.readers()
        self._lines: dict[tuple[str, str], int] = {}
        self._bits: list[int] = []
        self.read: set[Value] = set()
        last = Site(self.steps.output, (OUTPUT,), recording.trace.x.new_zeros((), dtype=torch.long))
        self.receivers = {s.value: self._receiver(s, known) for s in [*sites.values(), last]}
        self.ports = list(self._lines)
        self.is_edge = torch.tensor([self._flags(bits) for bits in self._bits])

    def is_still(self, value: Value) -> bool:
        """Whether it is the same at both inputs, as a mask mostly is."""
        return value in self.early and value in self.steps and not self.steps[value].forms

    def passes_on(self, value: Value) -> bool:
        """Whether paths from earlier nodes go on through it."""
        return value not in self.sites or value in self.partial

    @property
    def numbers_held(self) -> int:
        """About how many scoring needs at once: the tapes, the senders and a receiver's ports."""
        size = {value: math.prod(value.shape) for value in self.senders}
        # A sum only adds senders to those that it is given, so these need no room of their own.
        stacks = [size[v] * self.senders[v].bit_count() for v in self.read]
        copied = [n for v, n in zip(self.read, stacks, strict=True) if not self._is_sum(v)]
        ports = (
            len(r.ports.nodes) * size[e] for r in self.receivers.values() for e in r.core.entries
        )
        return sum(size.values()) + sum(copied) + 3 * max(stacks, default=0) + 2 * max(ports)

    def _is_sum(self, value: Value) -> bool:
        return value in self.steps and self.steps[value].call.name == "add"

    def _flags(self, bits: int) -> list[bool]:
        return [digit == "1" for digit in f"{bits:0{len(self.names)}b}"[::-1]]

    def _receiver(self, site: Site, known: KnownPorts) -> Receiver:
        steps, end = self.steps, site.value
        if site.attention is None and len(site.names) == 1:
            core, ports = Core([], [end], [None]), ONE_PORT
        else:
            core = self._core(end)
            key = (
                site.names,
                core.form,
                tuple(bool(steps[v].forms) for v in core.values).count(False),
            )
            if key not in known:
                known[key] = ports_of(site, core, steps, self.recording.trace.x)
            ports = known[key]

        def may_join(value: Value) -> bool:
            return value not in self.sites and value not in self.early

        computed = [e for e, own in zip(core.entries, core.weights, strict=True) if own or e is end]
        region = steps.private_to([*core.values, *computed], self._readers, may_join)
        apart = [e for e, own in zip(core.entries, core.weights, strict=True) if own]
        starts = [steps[e].sources[0] if e in apart else e for e in core.entries]
        inner = {value for value in region if may_join(value)} | {end}
        reached = steps.before(starts, inner.__contains__)
        self.read.update(value for value in reached if value not in inner)
        lines = []
        for number, (node, kind) in enumerate(zip(ports.nodes, ports.kinds, strict=True)):
            line = self._lines.setdefault((site.names[node], kind), len(self._lines))
            self._bits += [0] * (line == len(self._bits))
            for entry, reads in zip(core.entries, ports.reads, strict=True):
                if reads[number].any():
                    self._bits[line] |= (self._arriving if entry is end else self.senders)[entry]
            lines.append(line)
        own = [value for value in reached if value in inner]
        return Receiver(site, core, ports, own, torch.tensor(lines))

    def _core(self, end: Value) -> Core:
        steps = self.steps

        def is_inside(value: Value) -> bool:
            if value not in steps or steps[value].has_weights or value in self.recording.starts:
                return False
            return value is end or not (value in self.sites or self.is_still(value))

        found = steps.before([end], is_inside)
        entries = [value for value in found if not is_inside(value) and not self.is_still(value)]
        is_own = [value in steps and (value is end or value not in self.sites) for value in entries]
        weights = [
            steps[v].weights if own else None for v, own in zip(entries, is_own, strict=True)
        ]
        return Core(list(filter(is_inside, found)), entries, weights)

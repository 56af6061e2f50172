"""Which units of a recording each node is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from knowmat.causal.circuits.recording import Recording
from knowmat.causal.parts import PartName, indexed_by, unit_axis
from knowmat.core.errors import InvalidInput
from knowmat.inside.heads import HeadMap, head_maps
from knowmat.trace.attention import Attention
from knowmat.trace.layers import Site as LayerSite
from knowmat.trace.layers import no_such_layer
from knowmat.trace.tape import Value

INPUT, OUTPUT, REST = "input", "output", "[rest]"


@dataclass(frozen=True, eq=False)
class Site:
    """The nodes that lie in one value.

    Attributes:
        labels: each unit's place in `names`, or -1 if it is in no node. They broadcast against the
            value.
        attention: the one whose heads these are.
    """

    value: Value
    names: tuple[str, ...]
    labels: Tensor
    attention: Attention | None = None

    @property
    def is_whole(self) -> bool:
        return bool(self.labels.min() >= 0)

    def spread(self, each: Tensor) -> Tensor:
        """(rows, names) -> a stack that broadcasts against the value's. False for other units."""
        labels = self.labels.view(
            (1,) * (len(self.value.shape) - self.labels.ndim) + self.labels.shape
        )
        return each.to(labels.device)[:, labels] & (labels >= 0)


@dataclass(frozen=True, eq=False)
class Choice:
    """The nodes that the user asked for.

    Attributes:
        parts: none for the default nodes.
        rests: the layers whose other units make one node.
        kept: those that are left of each "NAME[*]" after pruning. None for all.
    """

    parts: Sequence[PartName] = ()
    rests: frozenset[str] = frozenset()
    kept: Mapping[str, Sequence[int]] | None = None

    @staticmethod
    def of(nodes: Sequence[str] | str | None) -> "Choice":
        if nodes is None:
            return Choice()
        names = [
            n for n in ([nodes] if isinstance(nodes, str) else nodes) if n not in (INPUT, OUTPUT)
        ]
        rests = {name for name in names if isinstance(name, str) and name.endswith(REST)}
        if not (parts := [PartName.of(name) for name in names if name not in rests]):
            raise InvalidInput("nodes names no part of the model. Leave it out for the default.")
        return Choice(parts, frozenset(name.removesuffix(REST) for name in rests))


@dataclass(eq=False)
class Nodes:
    """Those of one recording, but for the input and the output.

    Attributes:
        prunable: for each layer whose units a wildcard names, those that nothing else names.
        shared: the marks of named layers, where others than their caller may read the output.
    """

    sites: dict[Value, Site] = field(default_factory=dict)
    prunable: dict[str, list[int]] = field(default_factory=dict)
    shared: set[int] = field(default_factory=set)

    def add(self, site: Site) -> None:
        if (other := self.sites.get(site.value)) is not None:
            both = (site.labels >= 0) & (other.labels >= 0)
            if both.any():
                one, two = (
                    s.names[int(s.labels.expand(both.shape)[both][0])] for s in (other, site)
                )
                raise InvalidInput(f"{one!r} and {two!r} hold the same numbers. Name one of them.")
            labels = other.labels.where(site.labels < 0, site.labels + len(other.names))
            site = Site(site.value, other.names + site.names, labels)
        self.sites[site.value] = site


def nodes_of(recording: Recording, choice: Choice) -> Nodes:
    trace, nodes = recording.trace, Nodes()
    maps = head_maps(trace.quiver, trace.layers, trace.x.device)
    layers = {name: site for name, site in trace.layers.sites_by_name.items() if site.varying}
    heads = {} if choice.parts else {name: set(range(own.shape[0])) for name, own in maps.items()}
    whole = dict.fromkeys(() if choice.parts else recording.branches)
    units: dict[str, set[int]] = {}
    for part in choice.parts:
        if part.is_indexed:
            attentions, names = indexed_by(part, maps, layers)
        else:
            attentions, names = [], list(filter(part.matches, {**recording.branches, **layers}))
            whole |= dict.fromkeys(names)
        if not (attentions or names):
            raise no_such_layer(part.layer, trace.layers.names)
        for name in attentions:
            heads.setdefault(name, set()).update(part.among(maps[name].shape[0], name, "heads"))
        for name in names if part.is_indexed else ():
            count = layers[name].shape[unit_axis(trace.quiver, layers[name], name)]
            own, chosen = units.setdefault(name, set()), part.among(count, name, "units")
            if part.index is None:
                nodes.prunable[name] = list(chosen)
            else:
                own.update(chosen)
    for name in choice.rests - heads.keys():
        if name not in layers:
            raise no_such_layer(name, trace.layers.names)
        units.setdefault(name, set())
    for name, numbers in heads.items():
        _add_heads(nodes, recording, name, maps[name], sorted(numbers), name in choice.rests)
    for name in whole:
        if (value := recording.branches.get(name)) is not None:
            nodes.add(Site(value, (name,), trace.x.new_zeros((), dtype=torch.long)))
        else:
            labels = trace.x.new_zeros((), dtype=torch.long)
            _add_layer(nodes, recording, layers[name], (name,), labels)
    for name, numbers in units.items():
        if is_pruned := name in nodes.prunable:
            nodes.prunable[name] = [n for n in nodes.prunable[name] if n not in numbers]
            numbers.update((nodes.prunable if choice.kept is None else choice.kept)[name])
        site, has_rest = layers[name], is_pruned or name in choice.rests
        axis = unit_axis(trace.quiver, site, name)
        names_there, labels = _numbered(name, sorted(numbers), site.shape[axis], has_rest)
        labels = labels.to(trace.x.device).view(-1, *(1,) * (len(site.shape) - axis - 1))
        _add_layer(nodes, recording, site, names_there, labels)
    return _in_order(nodes, recording, bool(choice.parts))


def _numbered(
    name: str, numbers: list[int], count: int, has_rest: bool
) -> tuple[tuple[str, ...], Tensor]:
    """The nodes' names, and the place among them of each of `count` heads or units."""
    has_rest = has_rest and len(numbers) < count
    labels = torch.full((count,), len(numbers) if has_rest else -1)
    labels[numbers] = torch.arange(len(numbers))
    return (*(f"{name}[{n}]" for n in numbers), *([name + REST] if has_rest else [])), labels


def _add_heads(
    nodes: Nodes, recording: Recording, name: str, own: HeadMap, numbers: list[int], has_rest: bool
) -> None:
    names, places = _numbered(name, numbers, own.shape[0], has_rest)
    for vertex in own.cells:
        attention = recording.attentions[vertex]
        value = attention.product.outputs[0]
        labels = places.to(recording.trace.x.device)[own.heads(vertex)].reshape(value.shape)
        for axis in range(labels.ndim):
            first = labels.narrow(axis, 0, 1)
            labels = first if bool((labels == first).all()) else labels
        nodes.add(Site(value, names, labels.contiguous(), attention))


def _add_layer(
    nodes: Nodes, recording: Recording, site: LayerSite, names: tuple[str, ...], labels: Tensor
) -> None:
    value = recording.marks[site.mark].value
    if value is recording.steps.input and not site.is_shared:
        raise InvalidInput(f"{names[0]!r} is the model's input, which is a node already.")
    if site.view is not None and (labels.ndim or site.view.partial):
        labels = site.view.pull((labels + 1).expand(1, *site.shape))[0].contiguous() - 1
    if site.is_shared and site.mark not in recording.trace.aliased:
        nodes.shared.add(site.mark)
    elif value is not None:
        nodes.add(Site(value, names, labels))


def _in_order(nodes: Nodes, recording: Recording, are_named: bool) -> Nodes:
    """A value that the output does not read is no node."""
    steps = recording.steps
    used = steps.in_order(value for value in nodes.sites if value in steps)
    if are_named and (unused := [site for v, site in nodes.sites.items() if v not in steps]):
        raise InvalidInput(
            f"The output that is read does not depend on {unused[0].names[0]!r}. Leave it out of "
            "nodes."
        )
    if not used and not nodes.shared:
        last = recording.trace.layers.names[:-1][-2:][:1] or ("NAME",)
        raise InvalidInput(
            "The model has no heads, and no branches that join a stream, so it has no nodes by "
            f"default. Name the units of some layers, as in nodes=['{last[0]}[*]']."
        )
    return replace(nodes, sites={value: nodes.sites[value] for value in used})

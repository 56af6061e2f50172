"""The ways into the nodes of a site: which channels of the weight layers before it each reads.

A head's query, key and value are each a few channels of a projection. So one run of the attention
can serve all heads, though each port has another input. Nodes that share channels, as heads do
under grouped-query attention, need separate runs. Each such run is a *turn*.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from knowmat.causal.circuits.nodes import Site
from knowmat.causal.circuits.steps import Step, Steps
from knowmat.quiver import Conv, MatMul
from knowmat.trace.attention import MATRIX_PRODUCTS, Attention
from knowmat.trace.tape import Value

_KINDS = ("q", "k", "v", "")
_NUMBERS_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class Core:
    """What lies between a site and the last weights before it.

    Attributes:
        values: in order. They end in the site's own, unless that is an entry.
        entries: those that it reads: the results of weight layers, and other nodes' values.
        weights: for each entry, its arrow if its channels can be computed one by one.
    """

    values: list[Value]
    entries: list[Value]
    weights: list[MatMul | Conv | None]

    @property
    def form(self) -> tuple[int, ...]:
        """How many channels each entry has. One without weights counts as a single channel."""
        return tuple(1 if own is None else own.target[channel_axis(own)] for own in self.weights)


@dataclass(frozen=True, eq=False)
class Ports:
    """It is the same for inputs of any length. Its tensors are on the CPU.

    Attributes:
        nodes, kinds: for each port, its node's place in the site, and "q", "k", "v" or "".
        turns: that of each node.
        reads: for each entry, (ports, channels).
    """

    nodes: list[int]
    kinds: list[str]
    turns: Tensor
    reads: list[Tensor]

    @property
    def in_turn(self) -> Tensor:
        """(turns, nodes)."""
        return self.turns == torch.arange(int(self.turns.max()) + 1)[:, None]


ONE_PORT = Ports([0], [""], torch.zeros(1, dtype=torch.long), [torch.ones(1, 1, dtype=torch.bool)])


def ports_of(site: Site, core: Core, steps: Steps, like: Tensor) -> Ports:
    """Found by pulling NaN, which no slope that happens to be zero can hide."""
    count = len(site.names)
    if not all(steps[value].forms for value in core.values):  # A decision may read anything.
        reads = [torch.ones(count, channels, dtype=torch.bool) for channels in core.form]
        return Ports(list(range(count)), [""] * count, torch.arange(count), reads)
    found = []
    for own in torch.eye(count, dtype=torch.bool).split(max(1, _NUMBERS_AT_ONCE // _size(site))):
        marked = site.spread(own).expand(-1, *site.value.shape)
        found.append(_reached(core, steps, site.value, _poisoned(marked, like.dtype)))
    read, kinds = torch.cat(found), torch.ones(1, sum(core.form), dtype=torch.bool)
    names: Sequence[str] = [""]
    if site.attention is not None and (operands := _operands(site.attention, core, steps, like)):
        marks = (like.new_full((1, *value.shape), torch.nan) for value in operands)
        each = torch.cat(
            [_reached(core, steps, *pair) for pair in zip(operands, marks, strict=True)]
        )
        if each.sum(0).max() <= 1:  # Otherwise they share channels, and cannot be patched apart.
            kinds, names = torch.cat([each, ~each.any(0, keepdim=True)]), _KINDS
    by_port = read[:, None] & kinds
    nodes, numbers = by_port.any(2).nonzero().T
    parts = list(by_port[nodes, numbers].split(core.form, 1))
    return Ports(nodes.tolist(), [names[n] for n in numbers], _turns(read), parts)


def channel_axis(weights: MatMul | Conv) -> int:
    return 1 if isinstance(weights, Conv) else len(weights.target) - 1


def indices_of(mask: Tensor) -> slice | Tensor:
    """A slice if they are one run, which needs no copy."""
    index = mask.nonzero()[:, 0]
    first, last = int(index[0]), int(index[-1])
    return slice(first, last + 1) if last - first + 1 == len(index) else index


def along(weights: MatMul | Conv, channels: slice | Tensor) -> tuple[slice | Tensor, ...]:
    """The index of these channels in one tensor at either end of the arrow."""
    return (*[slice(None)] * channel_axis(weights), channels)


def writing(weights: MatMul | Conv, channels: slice | Tensor) -> MatMul | Conv:
    """The part of the arrow that gives these channels."""
    is_conv, axis = isinstance(weights, Conv), channel_axis(weights)
    weight = weights.weight[channels] if is_conv else weights.weight[..., channels]
    count = len(weight) if is_conv else weight.shape[-1]
    return replace(weights, weight=weight, target=_with(weights.target, axis, count))


def reading(weights: MatMul | Conv, channels: slice | Tensor) -> MatMul | Conv:
    """The part of the arrow that takes these channels."""
    is_conv, axis = isinstance(weights, Conv), channel_axis(weights)
    weight = weights.weight[:, channels] if is_conv else weights.weight[..., channels, :]
    count = weight.shape[1 if is_conv else -2]
    return replace(weights, weight=weight, source=_with(weights.source, axis, count))


def by_channel(weights: MatMul | Conv, stack: Tensor) -> Tensor:
    """(rows, channels): the sum of each one's absolute values."""
    axes = [axis for axis in range(1, stack.ndim) if axis != channel_axis(weights) + 1]
    return torch.linalg.vector_norm(stack, 1, axes)


def pulled_through(
    values: Sequence[Value], steps: Mapping[Value, Step], sums: dict[Value, Tensor]
) -> dict[Value, Tensor]:
    """What is left of `sums` once those at `values` have been pulled, last to first."""
    for value in reversed(values):
        if value in sums:
            steps[value].pull(sums.pop(value), sums)
    return sums


def _with(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _size(site: Site) -> int:
    return torch.Size(site.value.shape).numel()


def _poisoned(marked: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(marked, dtype=dtype).masked_fill_(marked, torch.nan)


def _reached(core: Core, steps: Steps, start: Value, stack: Tensor) -> Tensor:
    """(rows, the channels of all entries): where the NaN of each row arrives."""
    sums, found = pulled_through(core.values, steps, {start: stack}), []
    for entry, weights, count in zip(core.entries, core.weights, core.form, strict=True):
        if entry not in sums:
            found.append(torch.zeros(len(stack), count, dtype=torch.bool))
        elif weights is None:
            found.append(sums[entry].isnan().reshape(len(stack), -1).any(1, keepdim=True).cpu())
        else:
            found.append(by_channel(weights, sums[entry]).isnan().cpu())
    return torch.cat(found, 1)


def _operands(attention: Attention, core: Core, steps: Steps, like: Tensor) -> list[Value]:
    """The query, the key and the value. Empty if there is not one product of the first two."""
    product = attention.product
    if product.stays_fused:
        return [product[name] for name in ("query", "key", "value")]
    inside = set(core.values)
    before = steps.before([attention.weights], lambda v: v in inside and not _multiplies(steps[v]))
    scores = [value for value in before if value in inside and _multiplies(steps[value])]
    if len(scores) != 1:
        return []
    first, second = steps[scores[0]].call.values[-2:]
    (value,) = [v for v in product.values[-2:] if v is not attention.weights] or [first]
    # One output follows from one query, and from all keys.
    out = product.outputs[0]
    marked = like.new_zeros(1, *out.shape, dtype=torch.bool)
    marked.view(-1)[-1] = True
    between = [v for v in core.values if steps[v].number > steps[scores[0]].number]
    reached = pulled_through(between, steps, {out: _poisoned(marked, like.dtype)})[
        scores[0]
    ].isnan()
    is_turned = reached.any(-1).sum() > reached.any(-2).sum()
    return [second, first, value] if is_turned else [first, second, value]


def _multiplies(step: Step) -> bool:
    return step.call.name in MATRIX_PRODUCTS and not step.has_weights


def _turns(read: Tensor) -> Tensor:
    """Each node takes the first turn in which none of its channels is taken."""
    taken: list[Tensor] = []
    turns = []
    for own in read:
        turns.append(next((n for n, t in enumerate(taken) if not (t & own).any()), len(taken)))
        taken += [torch.zeros_like(own)] * (turns[-1] == len(taken))
        taken[turns[-1]] = taken[turns[-1]] | own
    return torch.tensor(turns)

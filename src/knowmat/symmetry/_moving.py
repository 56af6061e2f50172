"""`permute` and `widen`: hidden neurons put in another order, or duplicated."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from knowmat.core.memory import allocate
from knowmat.symmetry import _operations as ops
from knowmat.symmetry._draft import Draft, entry_point, number
from knowmat.symmetry._neurons import PINNED, Neurons, SameNeurons, Slot, extent, on_axis, varying
from knowmat.symmetry._record import Recording, Step, Weight
from knowmat.trace.tape import leaves

_ADVICE = "It needs a hidden layer of two or more neurons that the next layer treats alike."


@entry_point
def permute(model: nn.Module, x: Tensor, seed: int = 0) -> nn.Module:
    """A copy of the model with its hidden neurons in another order.

    Args:
        model, x: a module in eval mode, which is not changed, and an example input. The result
            is checked against it, and refuses any call on which it would differ.
    """
    draft = Draft("permute", model, x, seed)
    neurons = _Moving(draft.recording)
    source = torch.arange(neurons.size)
    for family in neurons.families(draft):
        source[family] = family.roll(1)  # A cycle in random order leaves no neuron in place.
    source = neurons.counterparts(source)
    for name, slots in neurons.slots.items():
        for slot in slots:
            held = slot.labels.contiguous()
            if torch.equal(source[held], held):
                continue
            # A flattened neuron holds many positions; its k-th goes to the other's k-th.
            index = torch.empty_like(held)
            index[source[held].argsort(stable=True)] = held.argsort(stable=True)
            weight = draft.weights[name]
            blocks, index, axis = slot.blocks(weight, index.to(weight.device))
            index = (index % blocks.shape[axis]).expand_as(blocks)
            draft.write(name, blocks.gather(axis, index).reshape(weight.shape))
    return draft.verified(draft.model, SameNeurons(_Moving))


@entry_point
def widen(model: nn.Module, x: Tensor, seed: int = 0, *, factor: float = 1.5) -> nn.Module:
    """A copy of the model with wider hidden layers.

    Neurons chosen at random are duplicated, and the copies share out the outgoing weights.

    Args:
        model, x: a module in eval mode, which is not changed, and an example input. The result
            is checked against it, and refuses any call on which it would differ.
        factor: how many times wider each hidden layer becomes, rounded up.
    """
    factor = number("factor", factor, lambda value: value > 1, "a number above 1")
    draft = Draft("widen", model, x, seed)
    size = sum(weight.numel() for weight in draft.weights.values())
    allocate((math.ceil(size * min(factor, 1e9) ** 2),), torch.empty(0), "Use a smaller factor.")
    neurons = _Widening(draft.recording)
    copies = torch.ones(neurons.size, dtype=torch.long)
    for family in neurons.families(draft):
        each, more = divmod(math.ceil(round(factor * len(family), 9)), len(family))
        copies[family] = each
        copies[family[:more]] += 1
    most = int(copies.max())
    shares = (0.25 + draft.uniform(neurons.size * most)).reshape(-1, most)
    shares *= torch.arange(most) < copies[:, None]
    shares /= shares.sum(1, keepdim=True)
    for name, slots in neurons.slots.items():
        for slot in slots:
            held = neurons.classes[slot.labels]
            if (copies[held] == 1).all():
                continue
            index, which = _duplicated(slot.labels, copies[held])
            weight = draft.read(name).index_select(slot.axis, index)
            if slot.power < 0:
                weight *= on_axis(shares[held[index], which], slot.axis - weight.ndim)
            draft.write(name, weight)
    for module in draft.model.modules():
        _restate_sizes(module)
    return draft.verified(draft.model, SameNeurons(_Widening))


def _duplicated(labels: Tensor, copies: Tensor) -> tuple[Tensor, Tensor]:
    """For each position of the wider axis, the old position and which copy of its neuron it is.

    A neuron's copies follow it directly, so each run of positions that it holds is repeated whole.
    """
    run = torch.unique_consecutive(labels, return_inverse=True)[1]
    which, index = (torch.arange(int(copies.max()))[:, None] < copies).nonzero().T
    order = run[index].argsort(stable=True)
    return index[order], which[order]


def _restate_sizes(module: nn.Module) -> None:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is not None:
        module.num_features = len(module.running_mean)
    elif weight is None:
        return
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = weight.shape
    elif isinstance(module, nn.modules.conv._ConvNd) and module.groups == 1:
        sizes = weight.shape[:2]
        module.out_channels, module.in_channels = sizes[::-1] if module.transposed else sizes
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(weight)


class _Moving(Neurons):
    """Tied neurons move together. Two neurons can swap if every operation sees both or neither."""

    def __init__(self, recording: Recording) -> None:
        self._seen: list[Tensor] = []
        self._read = {*recording.outputs, *(v for s in recording.steps for v in s.operands())}
        super().__init__(recording)
        ordered, self._members = self.classes.sort(stable=True)
        self._starts = torch.searchsorted(ordered, torch.arange(self.size))
        self.rank = self._members.argsort() - self._starts[self.classes]
        """Each label's place among the members of its class."""

    def counterparts(self, source: Tensor) -> Tensor:
        """For each label, the one of the same rank in the class that `source` gives for its own."""
        return self._members[self._starts[source[self.classes]] + self.rank]

    def kinds(self) -> Tensor:
        # Each class sums a random 64-bit mark for every set and tie that each of its members is
        # in. Two classes with equal sums can swap member for member, and nothing else notices.
        random, marks = np.random.default_rng(0), np.zeros(self.size, np.uint64)

        def draw(*shape: int) -> np.ndarray:
            return random.integers(2**64, size=shape, dtype=np.uint64) | np.uint64(1)

        classes, rank = self.classes.numpy(), self.rank.numpy()
        first, second = draw(2, len(rank))[:, rank]
        for seen in map(Tensor.numpy, self._seen):
            np.add.at(marks, classes[seen], draw(len(seen), 1) * first[seen])
        for left, right in map(Tensor.numpy, self.ties):
            np.add.at(marks, classes[left], draw(1) * first[left] * second[right])
        return torch.from_numpy(np.unique(marks, return_inverse=True)[1])

    def families(self, draft: Draft) -> list[Tensor]:
        """The sets of two or more interchangeable classes, each in random order."""
        order = 1 + torch.randperm(self.size - 1, generator=draft.generator)
        kinds = self.kinds()[order]
        families = order[kinds.argsort(stable=True)].split(kinds.bincount().tolist() or [0])
        if all(len(family) < 2 for family in families):
            raise self.stuck(draft.symmetry, _ADVICE)
        return [family for family in families if len(family) > 1]

    def confine(self, labels: Tensor, groups: int = 1) -> None:
        """Keep these neurons among themselves, and within each of `groups` equal parts."""
        self._seen.append(labels.reshape(groups, -1))

    def claim(self, step: Step, weight: Weight | None, slot: Slot) -> None:
        self.confine(slot.labels, slot.groups)
        super().claim(step, weight, slot)

    def layer(self, step: Step, layer: ops.Layer) -> Tensor | None:
        if layer.groups == 1 or tuple(layer.weight.shape[:2]) != (layer.groups, 1):
            return super().layer(step, layer)
        labels = self.along(layer.input, layer.axis)  # Depthwise: each channel has its own filter.
        self.claim(step, layer.weight, Slot(0, labels))
        self.claim(step, layer.bias, Slot(0, labels))
        return on_axis(labels, layer.axis)

    def norm(self, step: Step, norm: ops.Norm) -> Tensor | None:
        labels = self.along(norm.input, norm.axis)
        self.confine(labels, norm.groups)
        for tensor in norm.tensors:
            self.claim(step, tensor, Slot(0, labels))
        return on_axis(labels, norm.axis)

    def window(self, step: Step, window: ops.Window) -> Tensor | None:
        # The indices that `max` also returns get no labels; their users could not follow.
        labels = super().window(step, window)
        return None if self._read.intersection(step.outputs[1:]) else labels

    def move(self, step: Step) -> list[Tensor] | None:
        results = super().move(step)
        for labels in results or ():
            self.confine(labels)
        return results

    def elementwise(self, step: Step) -> Tensor | None:
        values = step.operands()
        if step.name == "prelu":
            return self._prelu(step)
        axes = {axis for value in values for axis in varying(self.of(value))}
        spanning = [v for v in values if not axes or any(extent(v, axis) > 1 for axis in axes)]
        if step.returns_operand and spanning[0] is not values[0]:
            return None
        labels = self.of(spanning[0])
        for value in values:
            self.tie(self.of(value), labels if value in spanning else PINNED)
        for constant in step.operands(Weight | Tensor):
            alike = all(extent(constant, axis) == 1 for axis in axes)
            if not alike and not self.follow(step, constant, labels):
                self.pin(labels)
        return labels

    def _prelu(self, step: Step) -> Tensor | None:
        slopes = step.arg(1, "weight")
        if step.operands() != [step.input] or not isinstance(slopes, Weight):
            return None
        if slopes.shape.numel() > 1:
            self.claim(step, slopes, Slot(0, self.along(step.input, 1 - len(step.input.shape))))
        return self.of(step.input)


class _Widening(_Moving):
    """Also pins the neurons whose number the model's code or a statistic depends on."""

    def claim(self, step: Step, weight: Weight | None, slot: Slot) -> None:
        if weight is not None and weight.is_view and len(weight.shape) != 2:
            self.pin(slot.labels)
        super().claim(step, weight, slot)

    def layer(self, step: Step, layer: ops.Layer) -> Tensor | None:
        return super().layer(step, layer) if layer.groups == 1 else None

    def dropout(self, step: Step) -> Tensor | None:
        return None  # A neuron's copies would be dropped one by one.

    def norm(self, step: Step, norm: ops.Norm) -> Tensor | None:
        return None if norm.mean is None else super().norm(step, norm)

    def move(self, step: Step) -> list[Tensor] | None:
        results = super().move(step)
        axes = varying(results[0]) if results else []
        if results is None or len(axes) > 1:
            return None
        if step.name in ops.RESHAPES:
            sizes = leaves((step.args[1:], step.kwargs), int)
            return results if axes and sizes[axes[0]] == -1 else None
        if step.name == "getitem":
            whole = torch.equal(results[0].flatten(), self.of(step.input).flatten())
            return results if whole else None
        return results if step.name in ops.REORDERS else None

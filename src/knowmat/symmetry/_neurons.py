"""Which neuron each entry of each tensor belongs to, and which neurons must change together.

A neuron is one output channel of one weight layer. Walking a recording gives every tensor
*labels*: integers that broadcast against it and name its neurons. Label 0 is pinned: it may not
change. Operations tie labels together, and tying a label to 0 pins it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from knowmat.core.errors import UnsupportedOperation
from knowmat.symmetry import _operations as ops
from knowmat.symmetry._record import Activation, Recording, Step, Weight, replaced

PINNED = torch.zeros((), dtype=torch.long)


@dataclass(frozen=True)
class Slot:
    """An axis of a weight that runs over neurons. `power` is 1 to write them, -1 to read them."""

    axis: int
    labels: Tensor
    power: int = 1
    groups: int = 1

    def blocks(self, weight: Tensor, per_label: Tensor) -> tuple[Tensor, Tensor, int]:
        """`weight` and one number a label, shaped to broadcast, and the axis that they run along.

        Axis 1 of a grouped convolution's weight holds other neurons in each group of axis 0.
        """
        if self.groups > 1 and self.axis == 1:
            shaped = per_label.reshape(self.groups, 1, -1, *[1] * (weight.ndim - 2))
            return weight.unflatten(0, (self.groups, -1)), shaped, 2
        return weight, on_axis(per_label, self.axis - weight.ndim), self.axis


def on_axis(vector: Tensor, axis: int) -> Tensor:
    """`vector`, shaped to broadcast along a negative `axis`."""
    return vector.reshape(-1, *[1] * (-1 - axis))


def varying(labels: Tensor) -> list[int]:
    """The (negative) axes along which `labels` differ."""
    return [axis for axis in range(-labels.ndim, 0) if labels.shape[axis] > 1]


def extent(operand: Activation | Weight | Tensor, axis: int) -> int:
    return operand.shape[axis] if -axis <= len(operand.shape) else 1


class Neurons:
    """The labels and ties of a recording. Subclasses give the rules for each kind of operation.

    A rule returns its output's labels, or None to pin everything that the step touches.
    """

    def __init__(self, recording: Recording) -> None:
        self._count = 1
        self.ties = [torch.zeros(2, 1, dtype=torch.long)]
        self._labels: dict[Activation, Tensor] = {}
        self._uses: dict[str, dict[int, list[Slot]]] = defaultdict(dict)
        self._blockers: dict[str, None] = {}
        for step in recording.steps:
            self._walk(step)
        for value in recording.outputs:
            self.pin(self.of(value))
        self.slots = {
            name: self._agree(list(uses.values()), name in recording.opaque)
            for name, uses in self._uses.items()
        }
        ties = torch.cat(self.ties, 1).numpy()
        graph = coo_array((np.ones(ties.shape[1]), tuple(ties)), shape=(self._count,) * 2)
        self.size, classes = connected_components(graph, directed=False)
        self.classes = torch.from_numpy(classes).long()
        """For each label, its class of tied neurons, below `size`. Class 0 is pinned."""

    def layout(self) -> dict[Hashable, Tensor]:
        """The labels of everything that a change of these neurons rewrites."""
        return {
            (name, position, slot.axis, slot.power, slot.groups): slot.labels
            for name, slots in self.slots.items()
            for position, slot in enumerate(slots)
        }

    def kinds(self) -> Tensor:
        """For each class, a number that is equal for those that every operation treats alike."""
        return torch.zeros(self.size, dtype=torch.long)

    def dropout(self, step: Step) -> Tensor | None:
        """Dropout in training mode."""
        return self.of(step.input)

    def layer(self, step: Step, layer: ops.Layer) -> Tensor | None:
        inputs = self.along(layer.input, layer.axis)
        outputs = self.fresh(step.outputs[0].shape[layer.axis])
        self.claim(step, layer.weight, Slot(layer.out_axis, outputs, groups=layer.groups))
        self.claim(step, layer.weight, Slot(1 - layer.out_axis, inputs, -1, layer.groups))
        self.claim(step, layer.bias, Slot(0, outputs))
        return on_axis(outputs, layer.axis)

    def norm(self, step: Step, norm: ops.Norm) -> Tensor | None:
        raise NotImplementedError

    def elementwise(self, step: Step) -> Tensor | None:
        raise NotImplementedError

    def window(self, step: Step, window: ops.Window) -> Tensor | None:
        labels = self.of(step.input)
        if set(varying(labels)) & set(window.axes):
            return None
        if len(step.outputs[0].shape) < len(step.input.shape):
            return labels.squeeze([axis for axis in window.axes if -axis <= labels.ndim])
        return labels

    def move(self, step: Step) -> list[Tensor] | None:
        """Run the operation on the labels themselves."""
        if any(not value.dtype.is_floating_point for value in step.operands()):
            return None
        tensors = step.operands(Weight | Tensor)
        if any(isinstance(t, Weight) or t.is_floating_point() for t in tensors):
            return None
        args, kwargs = replaced((step.args, step.kwargs), Tensor.cpu)
        args, kwargs = replaced((args, kwargs), self._in_full, Activation)
        if step.returns_operand and step.outputs[0].shape != step.input.shape:
            return None
        if step.outputs[0].dtype != step.operands()[0].dtype:
            return None
        moved = step.function(*args, **kwargs)
        results = [_compact(t).long() for t in ([moved] if isinstance(moved, Tensor) else moved)]
        # Labels that run along the first axis would be wrong at another batch size.
        return None if any(t.ndim > 1 and len(t) > 1 for t in results) else results

    def of(self, value: Activation) -> Tensor:
        return self._labels.get(value, PINNED)

    def along(self, value: Activation, axis: int) -> Tensor:
        """One label for each index of `axis`. Neurons that lie along other axes are pinned."""
        labels = self.of(value)
        if set(varying(labels)) - {axis}:
            self.pin(labels)
            labels = PINNED
        return labels.flatten().expand(value.shape[axis])

    def fresh(self, count: int) -> Tensor:
        self._count += count
        return torch.arange(self._count - count, self._count)

    def tie(self, first: Tensor, second: Tensor) -> None:
        self.ties.append(torch.stack(torch.broadcast_tensors(first, second)).reshape(2, -1))

    def pin(self, labels: Tensor) -> None:
        self.tie(labels, PINNED)

    def claim(self, step: Step, weight: Weight | None, slot: Slot) -> None:
        """Note that an axis of `weight`, as this step sees it, must follow the slot's neurons."""
        if weight is None:
            return
        stored = weight.axes[slot.axis]
        if stored is None:
            self.pin(slot.labels)
        else:
            self._uses[weight.name].setdefault(step.index, []).append(replace(slot, axis=stored))

    def follow(self, step: Step, constant: Weight | Tensor, labels: Tensor) -> bool:
        """Claim an elementwise operand that has one entry a neuron, if it is such a weight."""
        axes = varying(labels)
        if not isinstance(constant, Weight) or len(axes) != 1 or extent(constant, axes[0]) == 1:
            return False
        self.claim(step, constant, Slot(axes[0], labels.flatten()))
        return True

    def stuck(self, symmetry: str, advice: str) -> UnsupportedOperation:
        names = ", ".join(f"`{name}`" for name in list(self._blockers)[:8])
        cause = (
            f"its hidden neurons are held by {names}" if names else "it has no free hidden neuron"
        )
        return UnsupportedOperation(
            f"{symmetry} can change nothing in this model: {cause}. {advice}"
        )

    def _walk(self, step: Step) -> None:
        results = self._rule(step)
        if results is None:
            for value in step.operands():
                self.pin(self.of(value))
                if self.of(value).any():
                    self._blockers[step.name] = None
        else:
            self._labels.update(zip(step.outputs, results, strict=False))
        for weight in step.operands(Weight) if step.name not in ops.COPIES else ():
            self._uses[weight.name].setdefault(step.index, [])

    def _rule(self, step: Step) -> list[Tensor] | None:
        if step.kwargs.get("out") is not None:
            return None
        first = step.operands(Activation | Weight | Tensor)[0]
        if step.returns_operand and not isinstance(first, Activation):
            return None
        labels = None
        if step.name in ops.MOVES:
            return self.move(step)
        if step.name in ops.COPIES:
            if isinstance(step.input, Activation) and step.outputs[0].dtype.is_floating_point:
                drops = step.name in ops.DROPOUT and ops.is_training(step)
                labels = self.dropout(step) if drops else self.of(step.input)
        elif step.name in ops.ELEMENTWISE or step.name == "prelu":
            labels = self.elementwise(step)
        elif (layer := ops.layer_of(step)) and layer.is_stored:
            labels = self.layer(step, layer)
        elif norm := ops.norm_of(step):
            labels = self.norm(step, norm)
        elif window := ops.window_of(step):
            labels = self.window(step, window)
        return None if labels is None else [labels]

    def _in_full(self, value: Activation) -> Tensor:
        return self.of(value).int().expand(value.shape).clone(memory_format=torch.contiguous_format)

    def _agree(self, uses: list[list[Slot]], opaque: bool) -> list[Slot]:
        """One set of slots that serves every use of a weight."""
        forms = {tuple((slot.axis, slot.power, slot.groups) for slot in use) for use in uses}
        for use in uses:
            for position, slot in enumerate(use):
                free = len(forms) == 1 and not opaque
                self.tie(slot.labels, uses[0][position].labels if free else PINNED)
        return uses[0]


class SameNeurons:
    """The condition that a pass leaves the example's free neurons free, and in the same weights."""

    def __init__(self, analyse: Callable[[Recording], Neurons]) -> None:
        self.analyse = analyse

    def learn(self, example: Recording) -> None:
        classes, self.kinds = self._classes(example)
        self.classes = {place: held for place, held in classes.items() if held.any()}

    def holds(self, recording: Recording) -> bool:
        classes, kinds = self._classes(recording)
        if not self.classes:
            return True
        if self.classes.keys() - classes.keys():
            return False
        old = torch.cat([self.classes.get(place, 0 * held) for place, held in classes.items()])
        new = torch.cat(list(classes.values()))
        changed = old > 0
        if not new[changed].all() or torch.isin(new[~changed], new[changed]).any():
            return False
        old, new = old[changed], new[changed]
        return _decides(old, new) and _decides(new, old) and _decides(self.kinds[old], kinds[new])

    def _classes(self, recording: Recording) -> tuple[dict[Hashable, Tensor], Tensor]:
        neurons = self.analyse(recording)
        classes: dict[Hashable, Tensor] = {
            (place, tuple(labels.shape)): neurons.classes[labels].flatten()
            for place, labels in neurons.layout().items()
        }
        return classes, neurons.kinds()


def _decides(first: Tensor, second: Tensor) -> bool:
    """Whether entries that are equal in `first` are equal in `second`."""
    table = torch.zeros(int(first.max()) + 1, dtype=torch.long).scatter(0, first, second)
    return torch.equal(table[first], second)


def _compact(labels: Tensor) -> Tensor:
    """`labels` cut to size 1 along every axis on which they are constant."""
    if not labels.numel():
        return PINNED
    for axis in reversed(range(labels.ndim)):
        first = labels.narrow(axis, 0, 1)
        if torch.equal(labels, first.expand_as(labels)):
            labels = first
    return labels

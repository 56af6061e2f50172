"""`teleport` and `rescale`: every hidden neuron multiplied by a factor of its own."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from knowmat.symmetry import _operations as ops
from knowmat.symmetry._draft import Draft, entry_point, number
from knowmat.symmetry._edited import Conjugate, Edit, Edited
from knowmat.symmetry._neurons import PINNED, Neurons, SameNeurons, Slot, on_axis
from knowmat.symmetry._record import Activation, Recording, Step, Weight


@entry_point
def teleport(
    model: nn.Module, x: Tensor, seed: int = 0, *, radius: float = 1.0, signs: bool = False
) -> nn.Module:
    """The same function in another basis: weights T_out·W·T_in⁻¹, activations τ·f(z/τ).

    Args:
        model, x: a module in eval mode, which is not changed, and an example input. The result
            is checked against it, and refuses any call on which it would differ.
        radius: each neuron's τ is uniform on [1 − radius, 1 + radius].
        signs: also give each τ a random sign.
    """
    radius = number("radius", radius, lambda r: r > 0 or (r == 0 and signs), "a positive number")
    draft = Draft("teleport", model, x, seed)
    neurons = _Scaling(draft.recording, may_edit=True)
    if neurons.size == 1:
        raise neurons.stuck("teleport", "It needs a weight layer whose output feeds another.")
    factors = 1 + radius * (2 * draft.uniform(neurons.size) - 1)
    if signs:
        factors *= torch.where(draft.uniform(neurons.size) < 0.5, -1, 1)
    tau = _scale_weights(draft, neurons, factors)
    edits = {change.step.index: change.edit(tau, x.device) for change in neurons.changes}
    needed = {index: edit for index, edit in edits.items() if edit is not None}
    norms = {index: tau[labels] for index, labels in neurons.batch_norms.items()}
    return draft.verified(Edited(draft.model, draft.recording, needed, norms), neurons.condition())


@entry_point
def rescale(model: nn.Module, x: Tensor, seed: int = 0, *, limit: float = 4.0) -> nn.Module:
    """A copy of the model with neurons scaled by positive factors, by a change of weights alone.

    Args:
        model, x: a module in eval mode, which is not changed, and an example input. The result
            is checked against it, and refuses any call on which it would differ.
        limit: factors are log-uniform on [1 / limit, limit].
    """
    limit = number("limit", limit, lambda value: value > 1, "a number above 1")
    draft = Draft("rescale", model, x, seed)
    neurons = _Scaling(draft.recording, may_edit=False)
    if neurons.size == 1:
        raise neurons.stuck("rescale", "It needs ReLU-like activations; teleport takes any.")
    _scale_weights(draft, neurons, limit ** (2 * draft.uniform(neurons.size) - 1))
    return draft.verified(draft.model, neurons.condition())


def _scale_weights(draft: Draft, neurons: Neurons, factors: Tensor) -> Tensor:
    """Apply one factor a class of neurons to the weights, and return each label's factor."""
    factors[0] = 1
    tau = factors[neurons.classes]
    for name, slots in neurons.slots.items():
        if not any(neurons.classes[slot.labels].any() for slot in slots):
            continue
        weight = draft.read(name)
        for slot in slots:
            blocks, scale, _ = slot.blocks(weight, tau[slot.labels] ** slot.power)
            weight = (blocks * scale).reshape(weight.shape)
        draft.write(name, weight)
    return tau


@dataclass(frozen=True)
class _Change:
    """A step that needs its operands in the bases `wanted`, and its result moved to `after`."""

    step: Step
    given: list[Tensor]
    wanted: list[Tensor]
    after: Tensor
    commutes: bool = False
    """Whether positive factors pass through the step as it is."""

    def edit(self, tau: Tensor, device: torch.device) -> Edit | None:
        if self.commutes and (tau[self.after] > 0).all():
            return None
        ratios = [tau[new] / tau[old] for old, new in zip(self.given, self.wanted, strict=True)]
        values = [*self.step.operands(), self.step.outputs[0]]
        *before, after = scales = [
            None if (scale == 1).all() else _trailing(scale).to(device, value.dtype)
            for scale, value in zip([*ratios, tau[self.after]], values, strict=True)
        ]
        if all(scale is None for scale in scales):
            return None
        return Conjugate(before, after)


class _Scaling(Neurons):
    """Tied neurons share a factor. With `may_edit`, a step is changed where it would tie or pin."""

    def __init__(
        self, recording: Recording, may_edit: bool, mains: Mapping[int, int] | None = None
    ) -> None:
        self.may_edit = may_edit
        self.changes: list[_Change] = []
        self.batch_norms: dict[int, Tensor] = {}
        """The labels of each batch norm's input, by step."""
        self.mains = dict(mains or {})
        """For each step of several operands, the one whose factors the result takes."""
        super().__init__(recording)

    def condition(self) -> SameNeurons:
        return SameNeurons(partial(_Scaling, may_edit=self.may_edit, mains=self.mains))

    def layout(self) -> dict[Hashable, Tensor]:
        places = super().layout()
        if self.may_edit:
            places.update(self.batch_norms.items())
        for change in self.changes:
            edit = change.step.index, change.commutes
            for position, labels in enumerate([*change.given, *change.wanted, change.after]):
                places[edit, position] = _trailing(labels)
        return places

    def dropout(self, step: Step) -> Tensor | None:
        return None if "alpha" in step.name else self.of(step.input)

    def norm(self, step: Step, norm: ops.Norm) -> Tensor | None:
        inputs = self.along(norm.input, norm.axis)
        if norm.mean is None:
            if norm.weight is None:
                return None
            self.pin(inputs)
        elif self.may_edit:
            self.batch_norms[step.index] = inputs
        elif norm.from_batch:  # The batch's statistics would undo the factors.
            self.pin(inputs)
        # With fixed statistics the layer is γ·(z − μ)/σ + β, a diagonal weight layer.
        outputs = inputs if norm.weight is None else self.fresh(len(inputs))
        self.claim(step, norm.mean, Slot(0, inputs))
        self.claim(step, norm.weight, Slot(0, inputs, power=-1))
        self.claim(step, norm.weight, Slot(0, outputs))
        self.claim(step, norm.bias, Slot(0, outputs))
        return on_axis(outputs, norm.axis)

    def window(self, step: Step, window: ops.Window) -> Tensor | None:
        labels = super().window(step, window)
        if labels is None or window.degree == "linear":
            return labels
        return self._conjugate(step, labels, commutes=window.degree == "positive")

    def elementwise(self, step: Step) -> Tensor | None:
        values = step.operands()
        main = values[0] if step.returns_operand else self._main(step, values)
        labels = self.of(main)
        if not step.outputs[0].dtype.is_floating_point:
            return self._conjugate(step, PINNED)
        if step.name == "neg":
            return labels
        if step.name in ops.SUMS and self._constants_follow(step, labels):
            return self._convert(step, labels, [labels] * len(values))
        divides = step.name in ops.QUOTIENTS and not step.kwargs.get("rounding_mode")
        if step.name in ops.PRODUCTS or (divides and main is step.input):
            wanted = [PINNED] * len(values)
            wanted[values.index(main)] = labels
            return self._convert(step, labels, wanted)
        return self._conjugate(step, labels, commutes=len(values) == 1 and ops.is_rectifier(step))

    def _main(self, step: Step, values: list[Activation]) -> Activation:
        """The example's choice is kept, since sizes that tie on one input may not on another."""
        position = values.index(max(values, key=_prominence))
        if len(values) > 1:
            position = self.mains.setdefault(step.index, position) % len(values)
        return values[position]

    def _constants_follow(self, step: Step, labels: Tensor) -> bool:
        """Whether a sum's constant term, if it has one, can be scaled with the neurons."""
        terms = [step.input, step.arg(1, "other")]
        constants = [term for term in terms if not isinstance(term, Activation)]
        return all(
            self.follow(step, c, labels) if isinstance(c, Weight | Tensor) else c == 0
            for c in constants
        )

    def _convert(self, step: Step, labels: Tensor, wanted: list[Tensor]) -> Tensor:
        given = [self.of(value) for value in step.operands()]
        if self.may_edit and all(v.dtype.is_floating_point for v in step.operands()):
            self.changes.append(_Change(step, given, wanted, PINNED))
        else:
            for old, new in zip(given, wanted, strict=True):
                self.tie(old, new)
        return labels

    def _conjugate(self, step: Step, labels: Tensor, commutes: bool = False) -> Tensor | None:
        if not self.may_edit:
            return labels if commutes else None
        given = [self.of(value) for value in step.operands()]
        self.changes.append(_Change(step, given, [PINNED] * len(given), labels, commutes))
        return labels


def _trailing(scale: Tensor) -> Tensor:
    """Without leading axes of size 1, which would give an unbatched input a batch axis."""
    while scale.ndim and len(scale) == 1:
        scale = scale[0]
    return scale


def _prominence(value: Activation) -> tuple[bool, int]:
    """Of a feature map and its mask or gate, the result takes the feature map's factors."""
    return value.dtype.is_floating_point, value.shape.numel()

"""`deepen` and `fold`: layers added, and batch norms taken away."""

from collections import Counter, defaultdict

import torch
from torch import Tensor, nn

from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput, UnsupportedOperation
from knowmat.core.memory import allocate
from knowmat.symmetry import _operations as ops
from knowmat.symmetry._draft import Draft, entry_point
from knowmat.symmetry._edited import Append, Copy, Edited, Identity
from knowmat.symmetry._neurons import Slot
from knowmat.symmetry._record import Activation, Recording, Step, Weight, record

_PLAIN_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_WIDEST = 1024
"""A new layer's weights grow with the square of the width, so narrower places are filled first."""


@entry_point
def deepen(model: nn.Module, x: Tensor, seed: int = 0, *, layers: int = 1) -> nn.Module:
    """The model with more hidden layers, each after a weight layer chosen at random.

    A new layer is z ↦ Qᵀ·(relu(u) − relu(−u) − b), with u = Qz + b and Q a random rotation.

    Args:
        model, x: a module in eval mode, which is not changed, and an example input. The result
            is checked against it, and refuses any call on which it would differ.
        layers: how many to add; at most one for each weight layer.
    """
    layers = whole(layers, "layers", 1)
    draft = Draft("deepen", model, x, seed)
    places = [(step, layer.axis) for step in draft.recording.steps if (layer := ops.layer_of(step))]
    if not places:
        raise UnsupportedOperation(
            "deepen can change nothing in this model: it needs a convolution or a linear layer."
        )
    if layers > len(places):
        raise InvalidInput(
            f"The model has {len(places)} weight layers, so layers={layers} is too many. Ask for "
            "fewer, and deepen the result again."
        )
    last = places[-1][0]
    places = [places[i] for i in torch.randperm(len(places), generator=draft.generator)]
    places.sort(key=lambda p: (max(p[0].outputs[0].shape[p[1]], _WIDEST), p[0] is last))
    edits = {
        step.index: Append(_identity_layers(draft, step.outputs[0], axis))
        for step, axis in places[:layers]
    }
    return draft.verified(Edited(draft.model, draft.recording, edits))


def _identity_layers(draft: Draft, value: Activation, axis: int) -> nn.Module:
    width = value.shape[axis]
    # The rotation, its workspace and both layers, in float64.
    allocate((8, width, width), torch.empty(0).double(), "Ask for fewer layers, or use widen.")
    noise = torch.randn(width, width + 1, generator=draft.generator, dtype=torch.float64)
    rotation, shift = torch.linalg.qr(noise[:, 1:]).Q, 0.1 * noise[:, 0]
    both = torch.cat([rotation, -rotation])
    layers = nn.Sequential(
        _pointwise(both, torch.cat([shift, -shift]), axis),
        nn.ReLU(),
        _pointwise(both.T, -rotation.T @ shift, axis),
    )
    return layers.to(draft.x.device, value.dtype)


def _pointwise(weight: Tensor, bias: Tensor, axis: int) -> nn.Module:
    """A linear layer over a negative `axis`. Made on "meta", so that it draws no random numbers."""
    layer: nn.Linear | nn.modules.conv._ConvNd
    if axis == -1:
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    else:
        kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[-2 - axis]
        layer = kind(weight.shape[1], len(weight), 1, device="meta")
    layer.weight = nn.Parameter(weight.reshape(layer.weight.shape).contiguous())
    layer.bias = nn.Parameter(bias)
    return layer


@entry_point
def fold(model: nn.Module, x: Tensor, seed: int = 0) -> nn.Module:
    """The model with each batch norm merged into the weight layer before it, where there is one.

    Args:
        model, x: a module in eval mode, which is not changed, and an example input. The result
            is checked against it, and refuses any call on which it would differ.
        seed: only chooses the inputs on which the result is checked.
    """
    draft = Draft("fold", model, x, seed)
    means = {norm.mean.name for layer, norm in _pairs(draft) if _merge(draft, layer, norm)}  # type: ignore[union-attr]
    if not means:
        raise UnsupportedOperation(
            "fold can change nothing in this model: no batch norm is the only reader of a "
            "convolution or a linear layer. Use widen or deepen to change its architecture."
        )
    # An `Edited` model counts its operations, so none may be taken out from under it.
    if not any(isinstance(module, Edited) for module in draft.model.modules()):
        owners = {draft.model.get_submodule(name.rpartition(".")[0]): name for name in means}
        for path, module in list(draft.model.named_modules(remove_duplicate=False)):
            if module in owners and type(module) in _PLAIN_NORMS:
                parent, _, name = path.rpartition(".")
                setattr(draft.model.get_submodule(parent), name, Identity(owners[module]).eval())
    recording, _ = record(draft.model, draft.x)
    left = {
        step.index: Copy()
        for step in recording.steps
        if step.name == "batch_norm" and _mean_of(step) in means
    }
    result = Edited(draft.model, recording, left) if left else draft.model
    return draft.verified(result, _StillPaired(means))


class _StillPaired:
    """The condition that each merged layer and its batch norm run together, or not at all."""

    def __init__(self, means: set[str]) -> None:
        self.means = means

    def learn(self, example: Recording) -> None:
        pairs, skipped = self._found(example)
        self.pairs, self.skipped = set(pairs), set(skipped)

    def holds(self, recording: Recording) -> bool:
        pairs, skipped = self._found(recording)
        uses = Counter(w.name for step in recording.steps for w in step.operands(Weight))
        paired = Counter(name for _, weights in pairs for name in weights)
        merged = {name for _, weights in self.pairs for name in weights}
        alone = any(uses[name] != paired[name] or name in recording.opaque for name in merged)
        return not alone and set(pairs) <= self.pairs and set(skipped) == self.skipped

    def _found(self, recording: Recording) -> tuple[list[tuple[str, tuple[str, ...]]], list[int]]:
        """Each folded norm with the weights of the layer that only it reads; the skipped steps."""
        readers, layers = _readers_and_layers(recording)
        pairs, skipped = [], []
        for step in recording.steps:
            if (mean := _mean_of(step)) in self.means:
                layer = layers.get(step.input) if readers[step.input] == 1 else None
                fits = layer and layer.axis == 1 - len(step.input.shape)
                is_merged = fits and not ops.is_training(step)
                weights = (layer.weight, layer.bias) if layer and is_merged else ()
                pairs.append((mean, tuple(w.name for w in weights if isinstance(w, Weight))))
                skipped += [step.index] if step.name == "batch_norm" else []
        return pairs, skipped


def _mean_of(step: Step) -> str:
    """The name of the running mean of a batch norm, folded or not. Empty for other steps."""
    if step.name == "folded_norm":
        return step.arg(1, "norm")
    norm = ops.norm_of(step)
    return norm.mean.name if norm and norm.mean else ""


def _readers_and_layers(
    recording: Recording,
) -> tuple[Counter[Activation], dict[Activation, ops.Layer | None]]:
    """For each activation, how often it is read, and the layer that made it."""
    steps = recording.steps
    readers = Counter([*recording.outputs, *(v for step in steps for v in step.operands())])
    return readers, {step.outputs[0]: ops.layer_of(step) for step in steps if step.name != "addmm"}


def _pairs(draft: Draft) -> list[tuple[ops.Layer, ops.Norm]]:
    """The layers and batch norms whose weights are only ever used one straight after the other."""
    steps = draft.recording.steps
    readers, layers = _readers_and_layers(draft.recording)
    uses = Counter(weight.name for step in steps for weight in step.operands(Weight))
    found = defaultdict(list)
    for step in steps:
        norm = ops.norm_of(step)
        if not norm or not norm.mean or readers[norm.input] > 1:
            continue
        layer = layers.get(norm.input)
        if layer and layer.is_stored and not layer.weight.is_view and layer.axis == norm.axis:
            names = tuple(t.name for t in (layer.weight, layer.bias, *norm.tensors) if t)
            found[names].append((layer, norm))
    return [
        pairs[0]
        for names, pairs in found.items()
        if all(uses[name] == len(pairs) and name not in draft.recording.opaque for name in names)
    ]


def _merge(draft: Draft, layer: ops.Layer, norm: ops.Norm) -> bool:
    """Move the norm's scale and shift into the layer, unless it has nowhere to keep a bias."""
    weight = draft.weights[layer.weight.name]
    holders = [m for m in draft.model.modules() if any(p is weight for p in m.parameters(False))]
    standard = all(isinstance(m, nn.Linear | nn.modules.conv._ConvNd) for m in holders)
    if layer.bias is None and not (holders and standard):
        return False

    def read(tensor: Weight | None, default: float) -> Tensor:
        return torch.tensor(default).double() if tensor is None else draft.read(tensor.name)

    scale = read(norm.weight, 1) / (read(norm.variance, 1) + norm.eps).sqrt()
    bias = (read(layer.bias, 0) - read(norm.mean, 0)) * scale + read(norm.bias, 0)
    slot = Slot(layer.out_axis, torch.arange(len(scale)), groups=layer.groups)
    blocks, scale, _ = slot.blocks(draft.read(layer.weight.name), scale)
    draft.write(layer.weight.name, (blocks * scale).reshape(weight.shape))
    if layer.bias is not None:
        draft.write(layer.bias.name, bias)
    else:
        shared = nn.Parameter(bias.to(weight), weight.requires_grad)
        for module in holders:
            module.bias = shared
    return True

"""Libra FullGrad+, as a peer for `benchmarks.heatmaps`.

It follows sections 2.1 and 3.5 of Mehri, Soleymani Baghshah and Pilehvar, "LibraGrad: Balancing
Gradient Flow for Universally Better Vision Transformer Attributions", CVPR 2025. A ReLU network
has nothing to balance, so there it is plain FullGrad+.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

GRID = 14


def layer_norm(x, shape, weight, bias, eps) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return (
        centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt().detach() * weight + bias
    )


class Balanced(TorchFunctionMode):
    """No gradient flows through attention weights, GELU's gate or a layer norm's denominator."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.softmax:
            return func(*args, **kwargs).detach()
        if func is F.gelu:
            return args[0] * torch.special.ndtr(args[0].detach())
        if func is F.layer_norm:
            return layer_norm(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            raise ValueError('Fused attention hides its weights. Use attn_implementation="eager".')
        return func(*args, **kwargs)


def bias_of(module: nn.Module) -> Tensor:
    if isinstance(module, nn.BatchNorm2d):
        scale = module.weight * (module.running_var + module.eps).rsqrt()
        return (module.bias - module.running_mean * scale)[:, None, None]
    return module.bias


def terms(
    model: nn.Module, blocks: Sequence[nn.Module], x: Tensor, target: int, probability: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Value times balanced gradient: of each block's input, and of each bias where it is added.

    The gradient is the logit's, and then the first input and all the biases sum to that logit. With
    `probability` it is taken through the last softmax, as the authors' code does by default.
    """
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    biases: list[Tensor] = []

    def note_bias(module: nn.Module, _: tuple, output: Tensor) -> Tensor:
        outputs.append(output)
        biases.append(bias_of(module))
        return output.clone()  # The next operation may work in place.

    with ExitStack() as hooks, Balanced():
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda _, a: inputs.append(a[0])))
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.LayerNorm | nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_hook(note_bias))
        logits = model(x.clone().requires_grad_())[0]
    score = (logits.softmax(0) if probability else logits)[target]
    gradients = torch.autograd.grad(score, inputs + outputs, materialize_grads=True)
    products = [(v * g).detach() for v, g in zip(inputs + biases, gradients, strict=True)]
    return products[: len(inputs)], products[len(inputs) :]


def on_grid(term: Tensor) -> Tensor:
    """A term's sum over each cell. The class token has no cell."""
    if term.ndim == 3:
        return term[0, 1:].sum(1).view(GRID, GRID)
    plane = term.sum(1, keepdim=True)
    mode = "area" if plane.shape[-1] >= GRID else "bilinear"
    return F.interpolate(plane, GRID, mode=mode)[0, 0] * plane.numel() / GRID**2


def fullgrad_plus(
    model: nn.Module, blocks: Sequence[nn.Module], x: Tensor, target: int, probability: bool = False
) -> Tensor:
    """The signed sum of all `terms` that have positions, on a grid of 14 × 14 cells."""
    inputs, biases = terms(model, blocks, x, target, probability)
    return torch.stack([on_grid(term) for term in inputs + biases if term.ndim > 2]).sum(0)

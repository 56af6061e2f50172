"""A script with its weight layers packed, and the steps after a convolution joined to it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from knowmat.core.packed import Geometry
from knowmat.quiver.packing import Packing
from knowmat.trace.rules import STEPS
from knowmat.trace.rules.elementwise import STAIRCASES
from knowmat.trace.rules.pooling import per_axis
from knowmat.trace.script.program import needed_steps
from knowmat.trace.script.steps import Step
from knowmat.trace.tape import Value

_NORMS = {"native_batch_norm", "_native_batch_norm_legit_no_training", "cudnn_batch_norm"}
_CHOICES = {*STEPS, "floor_divide", "remainder", "fmod", "frac", "topk", "sort", "max", "min"}


def fused(steps: Sequence[Step], wanted: Sequence[Value], packing: Packing) -> list[Step]:
    """Steps that give the same values but for rounding, and with images in channels-last order.

    A quantiser or a choice would turn other rounding into another result, so what they read stays.
    """
    exact = set(needed_steps(steps, [v for step in steps if _jumps(step) for v in step.reads]))
    readers: dict[Value | None, list[Step | None]] = defaultdict(list)
    for step in steps:
        for value in step.reads:
            readers[value].append(step)
    for value in wanted:
        readers[value].append(None)
    changed: dict[Step, Step | None] = {}

    def after(step: Step) -> Step | None:
        """The only step that reads its results, unless another chain has taken that."""
        first, *others = (readers[out] for out in step.outputs)
        is_alone = len(first) == 1 and not any(others) and first[0] not in changed
        return first[0] if is_alone else None

    for step in steps:
        if step in exact:
            continue
        if step.name == "convolution" and _has_packed_weights(step, "weight", "input", packing):
            chain = [step]
            for fits in (_is_constant_norm, _is_plain_sum, lambda s: s.name == "relu"):
                if (following := after(chain[-1])) is not None and fits(following):
                    chain.append(following)
            changed |= dict.fromkeys(chain)
            changed[chain[-1]] = _convolution(chain, packing)
        elif step.name in ("mm", "addmm") and (product := _product(step, packing)):
            changed[step] = product
        elif step.name == "on":  # What a ReLU returns is positive or zero, and a cast is quicker.
            changed[step] = replace(step, run=Tensor.bool)
    return [new for step in steps if (new := changed.get(step, step)) is not None]


def _jumps(step: Step) -> bool:
    """Whether its result can jump as real numbers change a little."""
    if not any(value.dtype.is_floating_point for value in step.reads) or step.name == "on":
        return False
    first = next((out for out in step.outputs if out is not None), None)
    is_choice = step.name in _CHOICES or first is None or not first.dtype.is_floating_point
    return is_choice or step.name in STAIRCASES


def _has_packed_weights(step: Step, weight: str, source: str, packing: Packing) -> bool:
    if step.reads != [step.args[source]] or step.args[weight].varying:
        return False
    if step.name == "convolution":
        return not step.args["transposed"] and packing.folds(step.args[weight].tensor)
    return packing.packs(step.args[weight].tensor)


def _is_constant_norm(step: Step) -> bool:
    is_norm = step.name in _NORMS and not step.args.get("training")
    return is_norm and step.reads == [step.args["input"]]


def _is_plain_sum(step: Step) -> bool:
    forms = [(v.shape, v.dtype) for v in (*step.reads, *step.outputs) if v is not None]
    return step.name == "add" and step.args["alpha"] == 1 and forms == [forms[0]] * 3


def _convolution(chain: list[Step], packing: Packing) -> Step:
    conv = chain[0].args
    bias, gain = _numbers(conv["bias"]), None
    args, before = {"input": conv["input"]}, chain[0].outputs[0]
    for step in chain[1:]:
        if step.name in _NORMS:
            gain, bias = _folded(step, bias)
        elif step.name == "add":
            args["other"] = next(value for value in step.reads if value is not before)
        before = step.outputs[0]
    stride, padding, dilation = (
        per_axis(conv[key], 2) for key in ("stride", "padding", "dilation")
    )
    geometry = Geometry(stride, padding, dilation, conv["groups"])
    layer = packing.convolution(conv["weight"].tensor, gain, geometry, conv["input"].shape)
    return Step("convolution", partial(layer, bias, chain[-1].name == "relu"), args, [before])


def _folded(norm: Step, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The norm's factor for each channel, and the bias of the convolution and the norm together."""
    names = "weight", "bias", "running_mean", "running_var"
    weight, shift, mean, variance = (_numbers(norm.args[name]) for name in names)
    assert mean is not None and variance is not None
    gain = torch.rsqrt(variance + norm.args["eps" if "eps" in norm.args else "epsilon"])
    gain = gain if weight is None else weight * gain
    bias = (-mean if bias is None else bias - mean) * gain
    return gain, bias if shift is None else bias + shift


def _product(step: Step, packing: Packing) -> Step | None:
    source, args = "self" if step.name == "mm" else "mat1", step.args
    if not _has_packed_weights(step, "mat2", source, packing):
        return None
    weight, bias = args["mat2"].tensor, None
    if step.name == "addmm":
        bias = args["self"].tensor.contiguous()
        if bias.shape != weight.shape[1:] or not args["alpha"] == args["beta"] == 1:
            return None
    layer = packing.product(weight, args[source].shape[0])
    return Step(step.name, partial(layer, bias), {"input": args[source]}, step.outputs)


def _numbers(value: Value | None) -> Tensor | None:
    return None if value is None else value.tensor.contiguous()

"""Checks on what users pass, made before any work."""

import math
import numbers
from collections.abc import Mapping

import torch
from torch import Tensor

from knowmat.core.classes import Classes, class_items
from knowmat.core.errors import InvalidInput


def check_input(x: object, single: bool, batched: bool = False) -> Tensor:
    """Refuse what is not a finite floating-point tensor: of one sample if `single`."""
    if isinstance(x, tuple | Mapping):
        raise InvalidInput(
            f"The input is a {type(x).__name__}, not a tensor. Only matrix, matrices, compute, "
            "patching, faithfulness, circuit and explain take several inputs. Here, pass the one "
            "that varies, and fix the others with a lambda."
        )
    if not isinstance(x, Tensor):
        raise InvalidInput(
            f"The input is a {type(x).__name__}, not a tensor. Convert it to what the model takes, "
            "for example with torch.as_tensor(x, dtype=torch.float32)."
        )
    if not x.is_floating_point():
        raise InvalidInput(
            f"The input is {x.dtype}, and this function needs real numbers. Convert pixels "
            "with x.float() / 255. For token ids, pass the embeddings: "
            "`lambda e: lm(inputs_embeds=e).logits[:, -1]` at `lm.get_input_embeddings()(ids)`."
        )
    if x.layout != torch.strided or x.is_meta or x.is_nested:
        raise InvalidInput("The input must be an ordinary dense tensor; try x.to_dense().")
    shape = tuple(x.shape)
    if not x.numel() or x.ndim < (2 if batched else 1):
        wanted = "a batch of one" if single else "samples along the first axis, as (N, ...)"
        raise InvalidInput(f"The input has shape {shape}. Pass {wanted}.")
    if single:
        check_single(x)
    x = x.as_subclass(Tensor) if type(x) is not Tensor else x
    check_entries(x)
    return x


def check_single(x: Tensor) -> None:
    if x.ndim > 1 and len(x) > 1:
        raise InvalidInput(
            f"The input has shape {tuple(x.shape)}: a batch of {len(x)}, where one sample is "
            "needed. Use knowmat.matrices for a batch, x[i : i + 1] for one of it, or x[None] if "
            "this is a single sample without its batch axis. If the model takes no batch axis, as "
            "with a graph's nodes, pass the tuple (x,)."
        )


def check_entries(x: Tensor, name: str = "The input") -> None:
    if x.is_complex():
        raise InvalidInput(f"{name} is complex. Pass its real and imaginary parts, or hold it.")
    if x.is_floating_point() and not all(math.isfinite(end) for end in torch.aminmax(x.detach())):
        where = tuple((~x.isfinite()).nonzero()[0].tolist())
        raise InvalidInput(
            f"{name} holds NaN or infinity, first at index {where}. Fill in or remove those "
            "values, for example with torch.nan_to_num."
        )


def check_options(
    model: object, classes: Classes | str | None, rule: str, max_memory: float | None
) -> int | None:
    """Refuse a bad option. Returns `max_memory` as an integer."""
    if not callable(model):
        raise InvalidInput(
            f"The model is a {type(model).__name__}, which cannot be called. Pass an nn.Module or "
            "a function of one tensor; load a state dict into its module first."
        )
    if classes is not None and not isinstance(classes, str):
        class_items(classes)
    check_rule(rule)
    if max_memory is None:
        return None
    if not isinstance(max_memory, numbers.Real) or not 0 < max_memory < math.inf:
        raise InvalidInput(
            f"max_memory is a positive number of bytes, such as 2 * 1024**3, not {max_memory!r}."
        )
    return int(max_memory)


def check_rule(rule: str) -> None:
    # Files of format 1 can hold the hybrid rule with the paper's slopes.
    if rule not in ("chord", "tangent", "hybrid", "secant", "paper", "paper-hybrid"):
        raise InvalidInput(
            f"There is no rule {rule!r}. Use 'chord', 'tangent' or 'hybrid', or 'paper' for the "
            "paper's own slope. With a baseline the rule is 'secant'."
        )


def whole(value: object, name: str, least: int | None, most: int | None = None) -> int:
    """`value` if it is a whole number within the bounds, or an error that names the option."""
    if not (
        isinstance(value, numbers.Integral)
        and not isinstance(value, bool)
        and (least is None or int(value) >= least)
        and (most is None or int(value) <= most)
    ):
        span = f", {least} or more" if most is None else f" from {least} to {most}"
        raise InvalidInput(
            f"{name} must be a whole number{'' if least is None else span}, not {value!r}."
        )
    return int(value)

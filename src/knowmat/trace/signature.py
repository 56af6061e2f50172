"""What an operator's schema and tags say of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from knowmat.core import pytorch
from knowmat.core.pytorch import Op

# These read only the shape of `self`.
IGNORE_SELF = {
    "copy", "fill", "zero", "empty_like", "zeros_like", "ones_like", "full_like", "new_empty",
    "new_empty_strided", "new_zeros", "new_ones", "new_full", "is_same_size",
}  # fmt: skip


@dataclass(frozen=True)
class Signature:
    """An operator's arguments, and its out-of-place form."""

    name: str
    names: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    outs: tuple[str, ...]
    pointwise: bool
    is_view: bool
    reshapes_itself: bool
    has_dynamic_shape: bool
    may_train: bool
    function: Callable[[dict[str, Any]], Any]


@cache
def signature_of(op: Op) -> Signature:
    schema = pytorch.schema(op)
    namespace, name = schema.name.split("::")
    arguments = schema.arguments
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    outs = tuple(a.name for a in arguments if a.is_out)
    is_aten = namespace == "aten"
    target: Any = op
    if is_aten and (outs or (written and name.endswith("_"))):
        name = name if name.endswith("__") else name.removesuffix("_")
        target = getattr(torch.ops.aten, name, None)
    positional = [a.name for a in arguments if not a.kwarg_only]
    keywords = [a.name for a in arguments if a.kwarg_only and not a.is_out]

    def function(args: dict[str, Any]) -> Any:
        return target(*(args[n] for n in positional), **{n: args[n] for n in keywords})

    return Signature(
        name=name if is_aten else schema.name,
        names=tuple(a.name for a in arguments),
        defaults={a.name: a.default_value for a in arguments},
        written=written,
        outs=outs,
        pointwise=is_aten and target is not None and _is_pointwise(op, name),
        is_view=op.is_view or (is_aten and name == "_unsafe_view"),
        reshapes_itself=torch.Tag.inplace_view in op.tags,
        has_dynamic_shape=torch.Tag.dynamic_output_shape in op.tags,
        may_train="batch_norm" in name or torch.Tag.nondeterministic_seeded in op.tags,
        function=function,
    )


def _is_pointwise(op: Op, name: str) -> bool:
    """Some overloads of a pointwise operation lack the tag. But `max` and `min` also reduce."""
    if name in ("max", "min"):
        return torch.Tag.pointwise in op.tags
    packet = getattr(torch.ops.aten, name)
    return any(torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads())

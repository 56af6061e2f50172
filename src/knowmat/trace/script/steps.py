"""The steps of a script. None changes its arguments, so any of them can be dropped or joined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from knowmat.core import pytorch
from knowmat.core.pytorch import Op
from knowmat.quiver import Gather, Scale, Shape, View
from knowmat.trace.signature import Signature
from knowmat.trace.tape import Frozen, Value, leaves, substituted

_ANY_LAYOUT = {
    "convolution", "native_batch_norm", "_native_batch_norm_legit_no_training", "mm", "addmm",
    "bmm", "max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "mean", "sum", "cat",
    "constant_pad_nd", "clone", "_to_copy", "hardswish", "native_layer_norm", "upsample_nearest2d",
    "upsample_bilinear2d",
}  # fmt: skip


class Diverged(Exception):
    """At this input the model would run other operations than it did when it was recorded."""


@dataclass(eq=False)
class Step:
    """One operation, which changes none of its arguments.

    Attributes:
        args: by name, with a `Value` for each tensor. The last `keywords` are passed by name.
        outputs: one for each tensor that `run` returns. None for one that is not followed.
        is_condition: it has to run even if nothing reads its outputs, and they keep their shapes.
        takes_any_layout: it is known to be right and quick whatever its arguments' strides.
    """

    name: str
    run: Callable[..., Any]
    args: dict[str, Any]
    outputs: Sequence[Value | None] = ()
    keywords: int = 0
    is_condition: bool = False
    takes_any_layout: bool = True

    @property
    def reads(self) -> list[Value]:
        return [value for value in leaves(self.args.values(), Value) if value.varying]


def view_step(form: Frozen, out: Value, strides: dict[Value, Shape]) -> Step:
    """For a read that `Memory` resolved, given the strides that each value had."""
    (source, (first, *_)), *others = form.terms
    if isinstance(first, View) and not others:
        return Step("view", partial(_viewed, first, strides[source]), {"self": source}, [out])
    sources = [source for source, _ in form.terms]
    return Step("patches", partial(_patched, form), {"tensors": sources}, [out])


def operation_step(op: Op, signature: Signature, args: dict[str, Any], into: Any) -> Step:
    """`args` are those that it reads. `into` is the tensor that a copy fills."""
    name = signature.name
    run: Callable[..., Any] = op
    if name in ("copy", "fill") and isinstance(source := args.get("src", args.get("value")), Value):
        return Step(name, partial(_copied, into.shape, into.dtype, into.device), {"self": source})
    if is_copied_first(signature):
        run = partial(_on_copies, op, signature)
    elif signature.written:
        run = getattr(torch.ops.aten, name)
    return Step(
        name,
        run,
        args,
        keywords=sum(a.kwarg_only and a.name in args for a in pytorch.schema(op).arguments),
        is_condition=signature.has_dynamic_shape or "::" in name,
        takes_any_layout=signature.pointwise or name in _ANY_LAYOUT,
    )


def is_copied_first(signature: Signature) -> bool:
    """Whether it writes to an argument, and may have no form that does not."""
    has_plain_form = signature.pointwise or signature.name in ("copy", "fill")
    has_plain_form |= bool(signature.outs) and "::" not in signature.name
    return bool(signature.written) and not has_plain_form


def _on_copies(op: Op, signature: Signature, *args: Any, **kwargs: Any) -> list[Any]:
    named = dict(zip(signature.names, args, strict=False)) | kwargs
    copies = substituted({key: named[key] for key in signature.written}, Tensor, torch.clone)
    return [pytorch.call_by_name(op, named | copies), *copies.values()]


def _copied(shape: Shape, dtype: torch.dtype, device: torch.device, source: Tensor) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device).copy_(source)


def _viewed(view: View, strides: Shape, source: Tensor) -> Tensor:
    if source.stride() == strides:
        return source.as_strided(view.target, view.strides, source.storage_offset() + view.offset)
    return view.push(source[None])[0]


def _patched(form: Frozen, sources: list[Tensor]) -> Tensor:
    """A read of memory that was written piece by piece."""
    out = form.bias
    for source, (_, (gather, *mask)) in zip(sources, form.terms, strict=True):
        assert isinstance(gather, Gather)
        taken = gather.push(source[None])[0]
        if out is not None and mask and isinstance(mask[0], Scale):
            taken = torch.where(mask[0].factor, taken, out.to(taken.dtype))
        out = taken
    assert out is not None
    return out


def expect(expected: Any, read: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    if read(*args, **kwargs) != expected:
        raise Diverged

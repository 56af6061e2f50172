"""The private parts of PyTorch's dispatcher that knowmat uses, and the settings that it borrows."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as Op
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_flatten_with_path as flatten_with_paths

__all__ = ["DispatchMode", "Op", "StorageWeakRef", "flatten_with_paths"]

_HAS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import the compiler, which would take seconds."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def storage_key(tensor: Tensor) -> int | None:
    """What all views of one storage share. None for sparse and other opaque tensors."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def schema(op: Op) -> Any:
    return op._schema


def call_by_name(op: Op, named: dict[str, Any]) -> Any:
    """Run `op` on every argument of its schema, each under its name."""
    arguments = op._schema.arguments
    keywords = {a.name: named[a.name] for a in arguments if a.kwarg_only}
    return op(*(named[a.name] for a in arguments if not a.kwarg_only), **keywords)


def base_of(tensor: Tensor | None) -> Tensor | None:
    """The tensor that this is a view of."""
    return None if tensor is None else tensor._base


def innermost_mode() -> Any:
    return _get_current_dispatch_mode()


def qualified_name(op: Any) -> str | None:
    """'namespace::name' of an operator, an overload of one, or a `torch.library.custom_op`."""
    if isinstance(op, Op):
        return op._schema.name
    return getattr(op, "_qualified_op_name", None) or getattr(op, "_qualname", None)


@cache
def is_composite(op: Op) -> bool:
    """Whether PyTorch itself would split `op` into other operations, outside inference mode."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not has_kernel(name, "CPU")
    )


def run_composite(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run PyTorch's own splitting of `op`, so the numbers are those of an ordinary call."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices; through oneDNN if large, since MKL uses half an AMD core's width."""
    plain = a.device.type == "cpu" and a.dtype == torch.float32 and not torch.is_grad_enabled()
    packed = b.is_contiguous() or b.T.is_contiguous()
    if plain and packed and _HAS_ONEDNN and len(a) * b.numel() > 1e7:
        return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.T, None, "none", [], "")
    return a @ b


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


@contextmanager
def without_modes() -> Iterator[None]:
    """For knowmat's own work in the middle of a recorded pass."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def negated_view(tensor: Tensor) -> Tensor:
    """A view with the flag turned over that `is_neg` reports."""
    return torch._neg_view(tensor)


def tensor_key(tensor: Tensor) -> int:
    """The same while the tensor lives, also where Python and C++ hand it back and forth."""
    return tensor._cdata


def with_function_modes() -> Any:
    return torch._C._EnableTorchFunction()


@contextmanager
def with_autograd(wanted: bool) -> Iterator[None]:
    """Inside a dispatch mode autograd is off, so copies and views of weights lose their history."""
    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.ADInplaceOrView) if wanted else ():
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


@contextmanager
def eager() -> Iterator[None]:
    """Make compiled and scripted models run their operations one by one."""
    with ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and bfloat16 shortcuts in float32 products, and put the settings back."""
    backends: Any = torch.backends
    switches = [
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.rnn,
        backends.cuda.matmul,
    ]
    on_cuda = device.type == "cuda" or torch.cuda.is_initialized()
    if on_cuda:
        switches += [backends.cudnn.conv, backends.cudnn.rnn]
    before = [switch.fp32_precision for switch in switches]
    with ExitStack() as undo:
        undo.callback(_set_precisions, switches, before)
        # The older switches go first. Their getters raise unless they agree with the newer ones.
        with suppress(RuntimeError):
            if on_cuda and backends.cudnn.allow_tf32:
                backends.cudnn.allow_tf32 = False
                undo.callback(setattr, backends.cudnn, "allow_tf32", True)
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                undo.callback(torch.set_float32_matmul_precision, precision)
        now = [switch.fp32_precision for switch in switches]
        _set_precisions(switches, ["none" if own == "none" else "ieee" for own in now])
        yield


def _set_precisions(switches: list[Any], precisions: list[str]) -> None:
    for switch, precision in zip(switches, precisions, strict=True):
        if switch.fp32_precision != precision:
            switch.fp32_precision = precision


@contextmanager
def exact(device: torch.device, grad: bool = False) -> Iterator[None]:
    """The settings for knowmat's own arithmetic, whatever mode the caller is in."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autocast(device.type, enabled=False),
        full_precision(device),
    ):
        yield


def widest(tensor: Tensor) -> torch.dtype:
    """The dtype for long sums on the tensor's device. Apple's GPUs have no float64."""
    return tensor.dtype if tensor.device.type == "mps" else torch.float64


def storage_bytes(tensor: Tensor) -> Tensor:
    """All the bytes of the tensor's storage, whichever part of it the tensor views."""
    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return flat.set_(tensor.untyped_storage())


def is_in_autograd_function() -> bool:
    """Whether the `forward` of one is running, which turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def wide_device(device: torch.device) -> torch.device:
    """Where float64 can be had."""
    return torch.device("cpu") if device.type == "mps" else device

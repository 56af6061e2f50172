"""The private parts of PyTorch's dispatcher that knowmat uses, and the settings that it borrows."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as Op
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten_with_path as flatten_with_paths
from torch.utils._pytree import tree_map_only as map_only

__all__ = ["DispatchMode", "Op", "StorageWeakRef", "flatten_with_paths", "map_only"]

innermost_mode: Callable[[], Any] = _python_dispatch._get_current_dispatch_mode
with_function_modes: Callable[[], Any] = torch._C._EnableTorchFunction
without_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
negated_view = torch._neg_view  # Turns over the flag that `is_neg` reports.

_CPU_NAME = (
    torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else ""
)
# PyTorch's matrix product is MKL's, which is quickest on Intel's cores and uses half of AMD's.
PREFERS_ONEDNN = not _CPU_NAME.startswith("Intel") and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
_HAS_ONEDNN = PREFERS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import the compiler, which would take seconds."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class StorageWeakRef:
    """Keeps a storage's key from being reused, without keeping its memory.

    Its finaliser runs no Python code, where a Ctrl-C would be printed and then ignored.
    """

    __del__ = property(operator.attrgetter("_free"))

    def __init__(self, storage: Any) -> None:
        self._free = partial(storage._free_weak_ref, storage._weak_ref())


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
    """`a @ b` for matrices; through oneDNN if they are large, and that is quicker here."""
    plain = a.device.type == "cpu" and a.dtype == torch.float32 and not torch.is_grad_enabled()
    packed = b.is_contiguous() or b.T.is_contiguous()
    if plain and packed and _HAS_ONEDNN and len(a) * b.numel() > 1e7:
        return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.T, None, "none", [], "")
    return a @ b


@contextmanager
def without_modes() -> Iterator[None]:
    """For knowmat's own work in the middle of a recorded pass."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextmanager
def outside_own_modes() -> Iterator[None]:
    """Leave knowmat's modes for a while, so that another pass can be recorded."""
    c: Any = torch._C
    with ExitStack() as back:
        while isinstance(innermost_mode(), DispatchMode):
            back.callback(c._push_on_torch_dispatch_stack, c._pop_torch_dispatch_stack(None))
        while type(torch.overrides._get_current_function_mode()).__module__.startswith("knowmat."):
            back.callback(c._push_on_torch_function_stack, c._pop_torch_function_stack())
        yield


def tensor_key(tensor: Tensor) -> int:
    """The same while the tensor lives, also where Python and C++ hand it back and forth."""
    return tensor._cdata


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
    on_cuda = device.type == "cuda" or torch.cuda.is_initialized()
    switches = _precision_switches(on_cuda)
    before = [switch.fp32_precision for switch in switches]
    with ExitStack() as undo:
        undo.callback(_set_precisions, switches, before)
        # The older switches go first. Their getters raise unless they agree with the newer ones.
        with suppress(RuntimeError):
            if on_cuda and backends.cudnn.allow_tf32:
                torch._C._set_cudnn_allow_tf32(False)
                undo.callback(torch._C._set_cudnn_allow_tf32, True)
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                undo.callback(torch.set_float32_matmul_precision, precision)
        now = [switch.fp32_precision for switch in switches]
        _set_precisions(switches, ["none" if own == "none" else "ieee" for own in now])
        yield


def use_cudnn(enabled: bool) -> None:
    """Unlike `torch.backends.cudnn.enabled = ...`, it works where the flags have been frozen."""
    torch._C._set_cudnn_enabled(enabled)


def _precision_switches(with_cudnn: bool) -> list[Any]:
    backends: Any = torch.backends
    mkldnn, cudnn = backends.mkldnn, backends.cudnn
    switches = [mkldnn.matmul, mkldnn.conv, mkldnn.rnn, backends.cuda.matmul]
    return [*switches, cudnn.conv, cudnn.rnn] if with_cudnn else switches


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


class Settings:
    """The modes and switches of PyTorch that knowmat borrows, as they are at one moment."""

    def __init__(self) -> None:
        c: Any = torch._C
        self._function_modes = torch.overrides._get_current_function_mode_stack()
        self._dispatch_depth = c._len_torch_dispatch_stack()
        self._mode_flags = {name: getattr(_python_dispatch, name) for name in _MODE_FLAGS}
        self._has_functions = c._is_torch_function_enabled()
        self._is_inference = torch.is_inference_mode_enabled()
        self._keys = c._dispatch_tls_local_include_set(), c._dispatch_tls_local_exclude_set()
        self._autocasts = _autocast_depth()
        self._switches = [_read(get) for get, _ in _SWITCHES]
        self._precisions = [switch.fp32_precision for switch in _precision_switches(True)]
        self._stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)

    def restore(self) -> None:
        c: Any = torch._C
        while c._len_torch_function_stack():
            c._pop_torch_function_stack()
        while c._len_torch_dispatch_stack() > self._dispatch_depth:
            c._pop_torch_dispatch_stack(None)
        vars(_python_dispatch).update(self._mode_flags)
        if tell := getattr(_python_dispatch, _TELL_COMPILER, None):
            tell(_python_dispatch.is_in_any_mode_without_ignore_compile_internals())
        if self._has_functions:
            _enter_for_good(c._EnableTorchFunction)
        if torch.is_inference_mode_enabled() != self._is_inference:
            _enter_for_good(c._InferenceMode, self._is_inference)
        _enter_for_good(c._ForceDispatchKeyGuard, *self._keys)
        while (depth := _autocast_depth()) != self._autocasts:
            is_deeper = depth > self._autocasts
            (torch.autocast_decrement_nesting if is_deeper else torch.autocast_increment_nesting)()
        for (get, put), before in zip(_SWITCHES, self._switches, strict=True):
            if before is not None and _read(get) != before:
                put(before)
        _set_precisions(_precision_switches(True), self._precisions)
        if self._stance is not None:
            vars(sys.modules["torch._dynamo.eval_frame"])["_stance"] = self._stance
        for mode in self._function_modes:
            c._push_on_torch_function_stack(mode)


_MODE_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]
_TELL_COMPILER = "set_is_in_mode_without_ignore_compile_internals"
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.is_grad_enabled, torch._C._set_grad_enabled),
    (torch._C._is_fwd_grad_enabled, torch._C._set_fwd_grad_enabled),
    (torch._C._is_multithreading_enabled, torch._C._set_multithreading_enabled),
    (torch._C._get_graph_executor_optimize, torch._C._set_graph_executor_optimize),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    (torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
]


def _read(get: Callable[[], Any]) -> Any:
    """The older precision switches raise unless they agree with the newer ones."""
    try:
        return get()
    except RuntimeError:
        return None


def _autocast_depth() -> int:
    """It has no getter. In `map`, a Ctrl-C cannot come between the two steps."""
    steps = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    return list(map(operator.call, steps))[1]


def _enter_for_good(guard: Any, *state: Any) -> None:
    """For state that has no setter. The guard that leaves last puts back what the other set."""
    first, second = guard(*state), guard(*state)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)


def widest(tensor: Tensor) -> torch.dtype:
    """The dtype for long sums on the tensor's device. Apple's GPUs have no float64."""
    return tensor.dtype if tensor.device.type == "mps" else torch.float64


def mask_size(like: Tensor) -> float:
    """A number of its dtype that is larger than this was put there by a mask."""
    return torch.finfo(like.dtype).max / 1024


def storage_bytes(tensor: Tensor) -> Tensor:
    """All the bytes of the tensor's storage, whichever part of it the tensor views."""
    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return flat.set_(tensor.untyped_storage())


def has_function_modes() -> bool:
    return torch._C._len_torch_function_stack() > 0


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for all modules."""
    module = torch.nn.modules.module
    return bool(module._global_forward_hooks or module._global_forward_pre_hooks)


def is_in_autograd_function() -> bool:
    """Whether the `forward` of one is running, which turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def wide_device(device: torch.device) -> torch.device:
    """Where float64 can be had."""
    return torch.device("cpu") if device.type == "mps" else device


def attention_backward(
    given: list[Tensor], is_causal: bool, scale: float
) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """From a gradient of the CPU's fused attention to those of its query, key and value."""
    aten, given = torch.ops.aten, [t if t.stride(-1) == 1 else t.contiguous() for t in given]
    saved = aten._scaled_dot_product_flash_attention_for_cpu(*given, 0.0, is_causal, scale=scale)
    return lambda g: aten._scaled_dot_product_flash_attention_for_cpu_backward(
        g.contiguous(), *given, *saved, 0.0, is_causal, scale=scale
    )

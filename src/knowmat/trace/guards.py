"""What a forward pass may not do: train, draw random numbers, or slip past the recorder."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from knowmat.core.errors import KnowmatError, TrainingMode, UnsupportedOperation
from knowmat.core.pytorch import Op, use_cudnn, without_function_modes, without_modes
from knowmat.trace.memory import Memory
from knowmat.trace.tape import Place, leaves

_ESCAPES = {
    "numpy", "tolist", "item", "__array__", "__dlpack__", "__float__", "__complex__",
    "__cuda_array_interface__", "__reduce_ex__", "apply_", "map_", "map2_",
}  # fmt: skip
_POINTERS = {"data_ptr", "untyped_storage", "storage", "_typed_storage", "const_data_ptr"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_DECISIONS = {"__bool__", "__int__", "__index__", "is_nonzero"}
_PRINTING = {"__repr__", "__str__", "__format__"}
_SET_DATA = vars(Tensor.__base__)["data"].__set__
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# These read sizes from a tensor's memory, with no operation.
_READ_SIZES = {"tensor_split", "_pad_packed_sequence", "__deepcopy__", *_RECURRENT}


def training_error(op: Op, name: str, args: dict[str, Any]) -> TrainingMode | None:
    """The error for an operation that updates running statistics or draws random numbers."""
    if "batch_norm" in name:
        updates = args.get("training", "with_update" in name)
        return _updating(name) if updates and args.get("running_mean") is not None else None
    if torch.Tag.nondeterministic_seeded not in op.tags or name == "_fused_sdp_choice":
        return None
    if args.get("dropout_p") == 0 or False in (args.get("training"), args.get("train")):
        return None
    return TrainingMode(
        f"{Place.here(name)} draws random numbers, as dropout does in training mode, so the model "
        "is not a function of its input. Call model.eval() first. If the model samples in eval "
        "mode too, draw the noise once outside it."
    )


def _updating(name: str) -> TrainingMode:
    return TrainingMode(
        f"{Place.here(name)} is in training mode and would update its running statistics. "
        "Call model.eval() first (for an exported model, before exporting it)."
    )


def escape_error(name: str) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"{Place.here(name)} takes input-dependent numbers out of PyTorch (to NumPy, a list or a "
        "Python float), where they cannot be followed. Keep them as tensors: use torch.stack for "
        "torch.tensor([...]), and compare tensors directly in an `if`. To keep the foreign code, "
        "wrap it in an operator and give that a rule with knowmat.register_rule."
    )


class Watched(Protocol):
    """What the guard needs of the recorder."""

    branched: bool
    literals: int
    error: KnowmatError | None
    memory: Memory

    def paused(self) -> AbstractContextManager[None]: ...
    def varies(self, tensor: Tensor) -> bool: ...
    def depends(self, tensor: Tensor) -> bool: ...
    def python_reads(self, tensor: Tensor) -> None: ...


class Guard(TorchFunctionMode):
    """Watches the Python-level calls that never reach the dispatcher."""

    def __init__(self, recorder: Watched) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        recorder, name = self._recorder, getattr(func, "__name__", "")
        if name in _POINTERS or name in _PRINTING or name in _ESCAPES:
            with without_function_modes():
                recorder.memory.unseen.hand_out(args[0], name, recorder.memory.varies(args[0]))
                recorder.python_reads(args[0])
        if name in _PRINTING or name in _DECISIONS:
            recorder.branched |= name in _DECISIONS and recorder.depends(args[0])
            if name in _DECISIONS:  # PyTorch's own calls of these may run with no dispatch mode.
                recorder.python_reads(args[0])
            with recorder.paused():
                return func(*args, **kwargs)
        if name == "__deepcopy__" and recorder.memory.varies(args[0]):
            return args[0].clone()
        if name.partition(".")[0] in _READ_SIZES:
            for tensor in leaves([args, kwargs], Tensor):
                if name == "__deepcopy__" or not tensor.is_floating_point():
                    recorder.python_reads(tensor)
        if name in _ESCAPES:
            self._leaving(name, list(args))
        elif name == "__set__" and func == _SET_DATA:
            with without_modes():
                recorder.memory.before_rebinding(args[0])
        elif name in _FROM_DATA:
            self._leaving(name, [a for a in (*args, *kwargs.values()) if not isinstance(a, Tensor)])
        elif func is F.batch_norm and kwargs.get("training") and args[1] is not None:
            # With one value per channel, PyTorch raises its own error before dispatching.
            self._refuse(_updating(name))
        elif name.partition(".")[0] in _RECURRENT and args[0].is_cuda:
            # cuDNN runs all layers and steps as one operation that keeps no gate values.
            enabled = torch.backends.cudnn.enabled
            use_cudnn(False)
            try:
                return func(*args, **kwargs)
            finally:
                use_cudnn(enabled)
        literals = recorder.literals
        result = func(*args, **kwargs)
        if recorder.literals != literals:  # A list may have become a tensor, as in `x[:, [i, 0]]`.
            is_index = name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple)
            items = [*args[1], *args[2:]] if is_index else [*args, *kwargs.values()]
            for tensor in leaves([item for item in items if not isinstance(item, Tensor)], Tensor):
                recorder.python_reads(tensor)
        return result

    def _leaving(self, name: str, data: list[Any]) -> None:
        for tensor in leaves(data, Tensor):
            if self._recorder.varies(tensor):
                self._refuse(escape_error(name))
            self._recorder.branched |= self._recorder.depends(tensor)
            self._recorder.python_reads(tensor)

    def _refuse(self, error: KnowmatError) -> None:
        self._recorder.error = error
        raise error

"""One forward pass as a list of calls to PyTorch functions.

The engine records below autograd, where the calls depend on device and memory layout. Symmetries
record above it: these calls are the same everywhere, and `Edited` can replace them and keep
gradients right.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from itertools import chain
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from knowmat.core import pytorch
from knowmat.core.errors import UnsupportedOperation
from knowmat.trace.marks import alias_of
from knowmat.trace.tape import leaves

_ESCAPES = {"bool", "item", "tolist", "numpy", "array", "dlpack", "float", "int", "index"} | {
    "equal", "allclose", "is_nonzero", "contains",
}  # fmt: skip
_DATA_SHAPED = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "empty_like", "full_like"} | {
    "new_zeros", "new_ones", "new_empty", "new_full",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Activation:
    """A tensor that depends on the input, between two writes to it."""

    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer, or a view of the whole of one such as `w.T` or `w.view(-1, 1, 1)`."""

    name: str
    shape: torch.Size
    axes: tuple[int | None, ...]
    """The stored tensor's axis for each axis of the view."""
    is_view: bool = False


@dataclass(frozen=True)
class Step:
    """A call that reads the input. Its tensors are `Activation`s, `Weight`s or plain constants."""

    index: int
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Activation, ...]
    returns_operand: bool
    """Whether the result is the first argument itself, as after an in-place operation."""

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def input(self) -> Any:
        return self.arg(0, "input")

    def operands(self, kind: Any = Activation) -> list[Any]:
        return leaves((self.args, self.kwargs), kind)


@dataclass(frozen=True)
class Recording:
    """The steps of one forward pass, and the activations that the model returned."""

    steps: list[Step]
    outputs: list[Activation]
    opaque: set[str]
    """Weights that are read in some way that is not a step, and so must stay as they are."""

    @property
    def weights(self) -> set[str]:
        """The names of all that are read."""
        return self.opaque | {w.name for step in self.steps for w in step.operands(Weight)}

    @property
    def eps(self) -> float:
        """The rounding unit of the narrowest floating-point type that the input passes through."""
        dtypes = {value.dtype for step in self.steps for value in step.outputs}
        return max((torch.finfo(d).eps for d in dtypes if d.is_floating_point), default=0.0)


def replaced(tree: Any, change: Callable[[Any], Any], kind: Any = Tensor) -> Any:
    """A call's arguments with `change` applied to each instance of `kind`, in order."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) is dict:
        return {key: replaced(item, change, kind) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(replaced(item, change, kind) for item in tree)
    return tree


def output_tensors(output: Any) -> list[Tensor]:
    """Every tensor that a model returned, in containers or as attributes, at any depth."""
    opened: dict[int, Any] = {}

    def inside(tree: Any) -> Iterator[Tensor]:
        if isinstance(tree, Tensor):
            yield tree
        elif id(tree) not in opened and not isinstance(tree, type | ModuleType | nn.Module):
            opened[id(tree)] = tree
            for part in _parts(tree):
                yield from inside(part)

    return list(inside(output))


def _parts(tree: Any) -> list[Any]:
    if isinstance(tree, list | tuple | Mapping):
        return list(tree.values() if isinstance(tree, Mapping) else tree)
    if is_dataclass(tree):
        return [getattr(tree, field.name, None) for field in fields(tree)]
    return list(getattr(tree, "__dict__", {}).values()) or [getattr(tree, "logits", None)]


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def name_of(function: Callable[..., Any]) -> str:
    """One name for `F.relu`, `Tensor.relu_` and `aten.relu.default`."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        name = function.__self__.__name__  # type: ignore[attr-defined]
    return name.partition(".")[0].strip("_")


def results_of(name: str, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    """The tensors that a call computed. A call that reads the input and has any is a step."""
    if name in _SHAPE_ONLY:
        return []
    return [args[0]] if name == "setitem" else leaves(result)


def record(model: nn.Module, x: Tensor) -> tuple[Recording, Any]:
    """Run `model` on x once; the recording, and what the model returned."""
    x = x.clone()
    recorder = Recorder(model, [x])
    with pytorch.eager(), _UnseenOperations(recorder) as watch, recorder:
        output = model(x)
    if watch.unseen is not None:
        raise UnsupportedOperation(
            f"The model runs `{watch.unseen}` on its activations from TorchScript or an extension, "
            "where neurons cannot be followed. Call a plain Python function in its place."
        )
    return recorder.recording(output), output


class Recorder(TorchFunctionMode):
    """Records the calls that depend on `inputs`.

    Attributes:
        lenient: put the activations that become Python values in `escaped`, and raise no error.
    """

    def __init__(self, model: nn.Module, inputs: list[Tensor], lenient: bool = False) -> None:
        super().__init__()
        self.lenient = lenient
        self.steps: list[Step] = []
        self.opaque: set[str] = set()
        self.escaped: list[Activation] = []
        self.busy = False
        self.values = WeakIdKeyDictionary({x: Activation(x.shape, x.dtype) for x in inputs})
        self.weights = WeakIdKeyDictionary(
            {t: Weight(n, t.shape, tuple(range(t.ndim))) for n, t in weights_of(model).items()}
        )

    def recording(self, output: Any) -> Recording:
        tensors = output_tensors(output)
        outputs = [self.values[t] for t in tensors if t in self.values]
        returned = {self.weights[t].name for t in tensors if t in self.weights}
        return Recording(self.steps, outputs, self.opaque | returned)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, tensors = name_of(func), leaves((args, kwargs))
        outer, self.busy = self.busy, True
        try:
            result = func(*args, **kwargs)
        finally:
            self.busy = outer
        if func is alias_of:
            if args[0] in self.values:
                self.values[result] = self.values[args[0]]
            return result
        results = results_of(name, args, result)
        escapes = name in _ESCAPES and not results
        if not any(t in self.values for t in tensors):
            if results or escapes:
                self._constant(tensors, results)
            return result
        if self.lenient:
            self.escaped += [self.values[t] for t in tensors if escapes and t in self.values]
        elif escapes or self._data_shaped(name, tensors):
            raise UnsupportedOperation(
                f"The model turns a value that depends on its input into a Python value or a "
                f"shape (`{name}`, after {len(self.steps)} operations). Other inputs may take "
                "other paths, so no change can be shown to keep the function. Write the branch "
                "with torch.where, or transform the submodules on either side of it."
            )
        if results:
            args, kwargs = replaced((args, kwargs), self._describe)
            outputs = tuple(Activation(t.shape, t.dtype) for t in results)
            same = results[0] is tensors[0]
            self.steps.append(Step(len(self.steps), name, func, args, kwargs, outputs, same))
            self.values.update(dict(zip(results, outputs, strict=True)))
        return result

    def _describe(self, tensor: Tensor) -> Any:
        return self.values.get(tensor) or self.weights.get(tensor) or debug_unwrap(tensor)

    def _data_shaped(self, name: str, tensors: list[Tensor]) -> bool:
        masks = (t.dtype == torch.bool and t in self.values for t in tensors[1:])
        return name in _DATA_SHAPED or (name == "getitem" and any(masks))

    def _constant(self, tensors: list[Tensor], results: list[Tensor]) -> None:
        read = [t for t in tensors if t in self.weights]
        view = self._view(read[0], results[0]) if len(read) == len(results) == 1 else None
        if view is not None:
            self.weights[results[0]] = view
        else:
            self.opaque.update(self.weights[t].name for t in read)

    def _view(self, base: Tensor, view: Tensor) -> Weight | None:
        """`view` as a `Weight`, if it only reorders the axes of `base` or adds axes of size 1."""
        if view is base or base.layout != torch.strided or view.layout != torch.strided:
            return None
        if debug_unwrap(view).untyped_storage() is not debug_unwrap(base).untyped_storage():
            return None
        if len({(t.storage_offset(), t.dtype, t.numel()) for t in (view, base)}) > 1:
            return None
        weight = self.weights[base]
        known = dict(zip(zip(base.shape, base.stride(), strict=True), weight.axes, strict=True))
        layout = list(zip(view.shape, view.stride(), strict=True))
        if any(size > 1 and (size, stride) not in known for size, stride in layout):
            return None
        axes = tuple(known[size, stride] if size > 1 else None for size, stride in layout)
        return Weight(weight.name, view.shape, axes, is_view=True)


class _UnseenOperations(pytorch.DispatchMode):
    """Sees the operations that are part of no recorded call.

    Their results would pass for constants, and the check of the outputs misses that wherever the
    example leaves their branch off.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.unseen: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        for tensor in () if recorder.busy else leaves((args, kwargs)):
            if tensor in recorder.values:
                self.unseen = self.unseen or name_of(func)
            elif tensor in recorder.weights:
                recorder.opaque.add(recorder.weights[tensor].name)
        with pytorch.without_function_modes():
            return func(*args, **(kwargs or {}))

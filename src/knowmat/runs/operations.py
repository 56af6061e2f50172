"""What a function does to its input: the operations and their constants, to know it again later.

One input's outputs do not show a limit or a threshold that the input never reaches; its operations
do. They are taken as Python calls them, which is the same on every device. Only those that read the
input count, and any other tensor is a constant, however and whenever it was made.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from knowmat.core.hashing import digest_tensors
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.pytorch import (
    DispatchMode,
    StorageWeakRef,
    eager,
    exact,
    storage_key,
    tensor_key,
    without_modes,
)

_MOST_STEPS = 20_000
_FINGERPRINTED = 1 << 12  # A larger parameter is left to the fingerprint of the weights.
_MOVES = {"to", "_to_copy", "cpu", "cuda", "type", "type_as", "float", "double", "contiguous"}
_READS = {"item", "tolist", "numpy", "__array__", "__float__", "_local_scalar_dense"}
_BRANCHES = _READS | {"__bool__", "__int__", "__index__", "is_nonzero", "equal", "allclose"}
_BRANCHES |= {"nonzero", "argwhere", "masked_select", "unique", "cond", "while_loop"}


class Constant(NamedTuple):
    """`text` must stay the same, and `numbers` may be rounded in proportion to `scale`."""

    text: str
    numbers: Sequence[float] = ()
    scale: float = 0.0

    def __str__(self) -> str:
        return self.text or f"{self.numbers[0]:.9g}"

    def equals(self, other: "Constant", rounding: float) -> bool:
        gaps = (abs(a - b) for a, b in zip(self.numbers, other.numbers, strict=True))
        return self.text == other.text and all(gap <= rounding * self.scale for gap in gaps)


class Step(NamedTuple):
    """`arguments` names each one, and for what came from the input, the step that gave it."""

    name: str
    arguments: str
    constants: Sequence[Constant]


class Operations(NamedTuple):
    """The record of one call. Folders on disk hold it, so what is recorded must not change.

    Attributes:
        machine: the kind of device and PyTorch's version, on which the steps may depend.
        is_whole: False if other inputs may take other steps, or the call did not end.
    """

    machine: str
    is_whole: bool
    steps: Sequence[Step]

    @staticmethod
    def of(plain: Sequence[Any]) -> "Operations":
        """From the tuples that a file gives back."""
        machine, is_whole, steps = plain
        return Operations(
            machine, is_whole, [Step(s[0], s[1], [Constant(*c) for c in s[2]]) for s in steps]
        )


class Change(NamedTuple):
    """How a function differs from its record.

    Attributes:
        of_constant: the same operation has another constant. Otherwise the operations differ.
        elsewhere: the machine may be the cause, as when the record is from another kind.
    """

    text: str
    of_constant: bool
    elsewhere: bool

    @property
    def is_in_the_code(self) -> bool:
        """Whether the machine cannot be its cause."""
        return self.of_constant or not self.elsewhere


def record(call: Callable[[], Any], inputs: Sequence[Tensor], grad: bool = False) -> Operations:
    """The operations of `call()` on `inputs`. If it fails or runs long, those up to that point."""
    device, steps = inputs[0].device, _Steps(inputs)
    machine = f"{device.type} {torch.__version__}"

    @leaves_as_found
    def watched() -> Any:
        with exact(device, grad), eager(), steps, _ScriptedCalls(steps):
            return call()

    with suppress(Exception, _Enough):
        steps.add("return", (watched(),), {}, None, always=True)
        return Operations(machine, not steps.branches, steps.found)
    return Operations(machine, False, steps.found)


def change_since(
    kept: Operations, again: Callable[[], Operations], now: Operations | None = None
) -> Change | None:
    """The first difference. What differs from one call to the next, as noise does, is none."""
    now = now or again()
    return _first_change(kept, now, now) and _first_change(kept, now, again())


def _first_change(kept: Operations, now: Operations, repeat: Operations) -> Change | None:
    elsewhere = kept.machine != now.machine
    rounding = 1e-3 if elsewhere else 1e-5
    steps = zip(kept.steps, now.steps, repeat.steps, strict=False)
    for number, (old, new, same) in enumerate(steps, 1):
        if new[:2] != same[:2]:
            return None
        place = f"its operation {number:,}"
        if old.name != new.name:
            return Change(f"{place} was {old.name}, and is now {new.name}", False, elsewhere)
        if old.arguments != new.arguments:
            return Change(f"{place}, {new.name}, takes other arguments", False, elsewhere)
        for a, b, c in zip(old.constants, new.constants, same.constants, strict=True):
            if not a.equals(b, rounding) and b.equals(c, rounding):
                other = "other values in it" if str(a) == str(b) else b
                text = f"{place}, {new.name}, took {a}, and now takes {other}"
                return Change(text, True, elsewhere)
    if len(now.steps) != len(kept.steps):  # One of the calls failed, as for lack of memory.
        return Change("it could not be followed to its end", False, True)
    return None


class _Enough(BaseException):
    """Ends a call that has gone on for long, also where it catches its own errors."""


class _Steps(TorchFunctionMode):
    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.found: list[Step] = []
        self.branches = self.is_in_call = self._has_read_numbers = False
        # By storage, so that writing into a view reaches its base. A weak reference keeps the key.
        self._origins: dict[int, tuple[Any, dict[int, str]]] = {}
        self._mark("input", inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_in_call:
            return func(*args, **kwargs)
        self.is_in_call = True
        try:
            result = func(*args, **kwargs)
            with without_modes():
                self.add(_name_of(func), args, kwargs, result)
        finally:
            self.is_in_call = False
        return result

    def add(self, name: str, args: Any, kwargs: Any, result: Any, always: bool = False) -> None:
        outputs = [leaf for _, leaf in leaves(result) if isinstance(leaf, Tensor)]
        if "empty" in name:  # Otherwise the buffer would be a constant with arbitrary values.
            for output in outputs:
                output.detach().zero_()
        if name.startswith("new_") or name.endswith("_like"):
            return
        if name in _MOVES and outputs:
            if (origin := self._origin(args[0])) is None:
                return
            if outputs[0].dtype == args[0].dtype:
                self._note(outputs[0], origin)
                return
            name, args, kwargs = "to", (args[0], outputs[0].dtype), {}
        named = {key: kwargs[key] for key in sorted(kwargs) if key not in ("inplace", "device")}
        given = [(path, leaf, self._origin(leaf)) for path, leaf in leaves((args, named))]
        if not any(origin for *_, origin in given):
            if not always:
                return
            self.branches = True  # The result came by a way that was not seen.
        self.branches |= name in _BRANCHES or (name == "where" and len(given) == 1)
        self._has_read_numbers |= name in _READS
        if name == "__setitem__":
            outputs = [args[0]]
        if not outputs and not always:
            return
        if len(self.found) == _MOST_STEPS:
            raise _Enough
        arguments = " ".join(f"{path}={origin or ''}" for path, _, origin in given)
        constants = [self._constant(leaf) for _, leaf, origin in given if not origin]
        self.found.append(Step(name, arguments, constants))
        self._mark(str(len(self.found)), outputs)

    def _mark(self, step: str, tensors: Iterable[Tensor]) -> None:
        for number, tensor in enumerate(tensors):
            self._note(tensor, f"{step}.{number}")

    def _note(self, tensor: Tensor, origin: str) -> None:
        if (key := storage_key(tensor)) is not None:
            held = self._origins.setdefault(key, (StorageWeakRef(tensor.untyped_storage()), {}))
            held[1][tensor_key(tensor)] = origin

    def _origin(self, value: Any) -> str | None:
        key = storage_key(value) if isinstance(value, Tensor) else None
        if key is None or key not in self._origins:
            return None
        return self._origins[key][1].get(tensor_key(value), "view")

    def _constant(self, value: Any) -> Constant:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(value.copy())
        if isinstance(value, Tensor):
            return _tensor_constant(value)
        if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
            # It may have been computed from the numbers that were read.
            rounded = self._has_read_numbers and not isinstance(value, int)
            return Constant("", [float(value)], max(abs(float(value)), 1) if rounded else 0)
        is_plain = isinstance(value, Real | complex | str | torch.dtype | np.bool_ | None)
        return Constant(str(value) if is_plain else type(value).__name__)


class _ScriptedCalls(DispatchMode):
    """Sees what TorchScript and C++ call, which no function mode does."""

    def __init__(self, steps: _Steps) -> None:
        super().__init__()
        self._steps = steps

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._steps.__torch_function__(func, types, args, kwargs)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":  # An attribute, such as T.
        name = getattr(function.__self__, "__name__", name)
    return name.partition(".")[0]


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, slice):
        value = {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}.{key}")
    else:
        yield path, value


def _tensor_constant(tensor: Tensor) -> Constant:
    text = f"a tensor of shape {tuple(tensor.shape)}"
    is_weight = isinstance(tensor, nn.Parameter) and tensor.numel() > _FINGERPRINTED
    if is_weight or storage_key(tensor) is None or tensor.is_quantized:
        return Constant(text)
    tensor = tensor.detach().resolve_conj()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if not tensor.is_floating_point():
        return Constant(text, [int(digest_tensors(tensor)[:12], 16)])
    coarseness = max(1.0, 4e3 * torch.finfo(tensor.dtype).eps)
    if tensor.numel() == 1 and math.isfinite(value := float(tensor)):
        return Constant("", [value], abs(value) * coarseness)
    # A weighted sum shows a change to any one entry, and unlike a hash it survives rounding.
    total = squares = 0.0
    first = 0
    for part in tensor.flatten().split(1 << 20):
        # On a logarithmic scale, so that the huge entries of a mask do not hide the others.
        values = part.cpu().double().nan_to_num(1e30, 1e31, -1e31).asinh()
        total += float(values @ scattered(first, first + len(values)))
        squares += float(values @ values)
        first += len(values)
    return Constant(text, [total, squares**0.5], squares**0.5 * coarseness)


def scattered(start: int, stop: int) -> Tensor:
    """Fixed numbers of either sign and of sizes from 0.5 to 1.5, one for each index, in float64."""
    mixed = torch.arange(start + 1, stop + 1, device="cpu") * 1_327_217_885 % (1 << 31)
    even = mixed.double() / (1 << 30) - 1
    return even + even.sign() / 2

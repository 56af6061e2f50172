"""The steps that give a tape its numbers, noted while it is recorded.

A tape follows only real numbers, and takes masks, indices and ids for constants. The script follows
all that comes from any input. Whatever Python read of that becomes a condition for running again.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core import pytorch
from knowmat.core.errors import UnsupportedOperation
from knowmat.core.pytorch import Op, storage_key
from knowmat.quiver import Shape
from knowmat.trace.memory import Memory
from knowmat.trace.script.steps import Step, expect, is_copied_first, operation_step, view_step
from knowmat.trace.signature import IGNORE_SELF, Signature, signature_of
from knowmat.trace.tape import Call, Place, Value, leaves, substituted
from knowmat.trace.unseen import UNFILLED

# What is done after these operations follows such an argument, with no read that shows.
_READ_UNSEEN = {"_grouped_mm": "offs", "_pack_padded_sequence": "lengths"}

Assigned = set[tuple[nn.Module, str]]
"""The attributes of modules that a pass sets, such as a counter or a cache."""


@dataclass(eq=False)
class Script:
    """Its own values are `varying` if they follow any input.

    Attributes:
        strides: those that each value had.
        held: the source of the numbers that a value of the tape holds.
        masks: the source of a call's argument "on".
        biases: the source of the bias of a call's given form.
        obstacle: why the pass cannot run again, if it cannot.
    """

    inputs: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    strides: dict[Value, Shape] = field(default_factory=dict)
    held: dict[Value, Value] = field(default_factory=dict)
    masks: dict[Call, Value] = field(default_factory=dict)
    biases: dict[Call, Value] = field(default_factory=dict)
    assigned: Assigned = field(default_factory=set)
    obstacle: str | None = None


class Scribe:
    """Writes the script of one pass. The recorder has it run every operation.

    Args:
        beside: the tensors other than x that the model is given.
    """

    def __init__(self, beside: Sequence[Tensor]) -> None:
        self.script, self._beside = Script(), beside
        self._views: list[Call] = []
        self._memory = Memory(self._views, differentiable=False)
        self._is_scripted = self._has_integers = False
        self._unfilled: set[int | None] = set()
        self._strangers: list[weakref.ref[Tensor]] = []  # Tensors that no operation made.

    def start(self, x: Tensor) -> None:
        for tensor in (x, *self._beside):
            if not _is_plain(tensor):
                self.give_up("an input is sparse or complex")
            else:
                self._has_integers |= not tensor.is_floating_point()
                self.script.inputs.append(self._written(tensor, True))

    def finish(self, assigned: Iterable[tuple[nn.Module, str]]) -> None:
        """It may be called twice."""
        self._memory.restore()
        self.script.assigned.update(assigned)
        if self._is_scripted and self._has_integers:
            self.give_up("TorchScript can read its masks and indices with no sign")
        if any(stranger() is None for stranger in self._strangers):
            self.give_up("part of the pass runs where it cannot be recorded")

    def give_up(self, obstacle: str) -> None:
        self.script.obstacle = self.script.obstacle or obstacle

    def run(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        signature = signature_of(op)
        named = signature.defaults | dict(zip(signature.names, args, strict=False)) | kwargs
        step = self._guarded(self._before, op, signature, named)
        result = op(*args, **kwargs)
        self._guarded(self._after, step, signature, named, result)
        return result

    def hold(self, value: Value, tensor: Tensor) -> None:
        """The tape's `value` keeps the numbers that are in `tensor` now."""
        if source := self._source(tensor):
            self.script.held[value] = source

    def hold_mask(self, call: Call, output: Tensor) -> None:
        if source := self._source(output):
            self.script.masks[call] = self._derived("on", _is_positive, source, torch.bool)

    def hold_bias(self, call: Call, tensor: Tensor, where: Tensor | None = None) -> None:
        """The bias of the call's form is `tensor`, or the part of it that `where` marks."""
        if source := self._source(tensor):
            part = torch.clone if where is None else partial(_part, where)
            self.script.biases[call] = self._derived("bias", part, source, source.dtype)

    def require(self, tensor: Tensor, read: Callable[[Tensor], Any] | None = None) -> None:
        """What follows depends on `read(tensor)`, or else on all of the tensor's numbers."""
        if source := self._source(tensor):
            with pytorch.without_modes():
                test = read or partial(torch.equal, tensor.clone())
                run = partial(expect, test(tensor) if read else True, test)
            self.script.steps.append(Step("read", run, {"self": source}, is_condition=True))

    def _guarded(self, note: Callable[..., Any], *args: Any) -> Any:
        """What the script cannot follow is no fault of the model's."""
        if self.script.obstacle is None:
            try:
                with pytorch.without_modes():
                    return note(*args)
            except UnsupportedOperation:
                self.give_up(f"{Place.here('view(dtype)')} reads a tensor's bits as another type")
        return None

    def _source(self, tensor: Tensor) -> Value | None:
        value = self._guarded(self._read, tensor) if self._memory.varies(tensor) else None
        return value if value is not None and value.varying else None

    def _derived(self, name: str, run: Any, source: Value, dtype: torch.dtype) -> Value:
        out = Value(source.shape, dtype, True)
        self.script.steps.append(Step(name, run, {"self": source}, [out]))
        return out

    def _before(self, op: Op, signature: Signature, named: dict[str, Any]) -> Step | None:
        name, memory = signature.name, self._memory
        tensors = leaves(named.values(), Tensor)
        for tensor in tensors:
            is_known = isinstance(tensor, nn.Parameter) or name.startswith("lift_fresh")
            if not is_known and storage_key(tensor) is not None and not memory.has_met(tensor):
                self._strangers.append(weakref.ref(tensor))
            memory.meet(tensor, name)
        if signature.is_view or signature.reshapes_itself:
            if name.startswith("resize") and memory.varies(tensors[0]):
                self.give_up(f"{Place.here(name)} resizes a tensor in place")
            return None
        unread = {*signature.outs, *(["self"] if name in IGNORE_SELF else [])}
        args = {key: item for key, item in named.items() if key not in unread}
        read, step = leaves(args.values(), Tensor), None
        if any(storage_key(tensor) in self._unfilled for tensor in read):
            is_filled = [named[key] for key in signature.written]
            if any(storage_key(t) in self._unfilled and not _among(t, is_filled) for t in read):
                self.give_up(f"{Place.here(name)} reads memory that no operation has filled")
        if any(map(memory.varies, read)):
            if not all(_is_plain(t) or (storage_key(t) is None) for t in read):
                self.give_up(f"{Place.here(name)} works on complex numbers")
                return None
            args = substituted(args, Tensor, self._read)
            step = operation_step(op, signature, args, named.get("self"))
            step = step if step.reads else None
        if name in _READ_UNSEEN and isinstance(sizes := named[_READ_UNSEEN[name]], Tensor):
            self.require(sizes)
        for tensor in leaves([named[key] for key in signature.written], Tensor):
            memory.before_write(tensor)
            self._unfilled.discard(storage_key(tensor))
        return step

    def _after(
        self, step: Step | None, signature: Signature, named: dict[str, Any], result: Any
    ) -> None:
        if signature.is_view or signature.reshapes_itself:
            return
        given = set(map(storage_key, leaves(named.values(), Tensor)))
        written = leaves([named[key] for key in signature.written], Tensor)
        returned = leaves(result, Tensor)
        if step is not None and not all(map(_is_plain, returned)):
            self.give_up(f"{Place.here(step.name)} gives a sparse or complex tensor")
            return
        outputs: list[Value | None] = []
        for tensor in returned:  # One that shares an argument's memory is written, or a view.
            is_new = storage_key(tensor) not in given or _among(tensor, written)
            outputs.append(self._written(tensor, step is not None) if is_new else None)
        others = [tensor for tensor in written if not _among(tensor, returned)]
        if signature.name in UNFILLED and returned[0].numel():
            self._unfilled.add(storage_key(returned[0]))
        if step is None:
            for tensor in others:
                self._written(tensor, False)
            return
        if is_copied_first(signature):  # Such a step also returns all that it has written.
            outputs += [None if _among(t, returned) else self._written(t, True) for t in written]
        if not (returned or written):
            step.run, step.is_condition = partial(expect, result, step.run), True
        step.outputs = outputs
        self._is_scripted |= pytorch.has_function_modes()  # A call from Python has passed them all.
        self._has_integers |= bool(returned) and not returned[0].is_floating_point()
        self.script.steps.append(step)

    def _read(self, tensor: Tensor) -> Value:
        if not _is_plain(tensor) and self._memory.varies(tensor):
            self.give_up("the pass works on complex numbers")
        value = self._memory.read(tensor, hold=False)
        for call in self._views:
            (out,) = call.outputs
            assert call.frozen is not None
            out.call = None
            self.script.steps.append(view_step(call.frozen, out, self.script.strides))
        self._views.clear()
        if value.varying:
            self.script.strides.setdefault(value, tensor.stride())
        return value

    def _written(self, tensor: Tensor, varying: bool) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, varying and tensor.numel() > 0)
        if storage_key(tensor) is not None:
            self.script.strides[value] = tensor.stride()
            self._memory.write(tensor, value)
        return value


def _is_positive(output: Tensor) -> Tensor:
    return output > 0


def _part(where: Tensor, tensor: Tensor) -> Tensor:
    return torch.where(where, tensor, 0)


def _among(tensor: Tensor, others: Any) -> bool:
    return any(tensor is other for other in leaves(others, Tensor))


def _is_plain(tensor: Tensor) -> bool:
    is_odd = tensor.is_complex() or tensor.is_neg() or tensor.is_quantized
    return storage_key(tensor) is not None and not is_odd

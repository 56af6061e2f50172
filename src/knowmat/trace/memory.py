"""Which value a tensor holds right now.

Following storages, not tensors, makes every view operation and every write through a view one
mechanism: a read is resolved from its strides and the writes that its storage has seen.
"""

import math
import weakref
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor, nn

from knowmat.core.errors import UnsupportedOperation
from knowmat.core.pytorch import (
    StorageWeakRef,
    storage_bytes,
    storage_key,
    tensor_key,
    with_autograd,
)
from knowmat.quiver import Arrow, Gather, Scale, View
from knowmat.quiver.moves import Geometry, is_packed, memory_order
from knowmat.trace.pairs import lazy_signs, stored_pairs
from knowmat.trace.tape import Call, Frozen, Place, Term, Value, leaves
from knowmat.trace.unseen import Unseen


@dataclass(eq=False, slots=True)
class _Apart:
    """A tensor that is read through a value of its own, as are its views.

    Attributes:
        since: how many of the storage's `patches` came before it.
    """

    geometry: Geometry
    value: Value
    since: int
    reads: dict[tuple[Geometry, torch.dtype], Value] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class _Storage:
    """The history of one storage.

    Attributes:
        pin: keeps the storage's key from being reused, without keeping its memory.
        writes: the varying contents. With no `writer`, the one write fills the whole storage.
        writer, slot: for each element, the write that it comes from (-1 for a constant) and its
            flat position there.
        holders: values whose `held` tensor lives here, to be copied before it is overwritten.
        number: how many storages the pass had met before it.
        apart: the tensors that are set apart, until the whole storage is overwritten.
        patches: the writes to parts of it since the first of those.
    """

    pin: StorageWeakRef
    external: bool = False
    decided: bool = False
    writes: list[tuple[Geometry, Value]] = field(default_factory=list)
    writer: Tensor | None = None
    slot: Tensor | None = None
    reads: dict[tuple[Geometry, torch.dtype], Value] = field(default_factory=dict)
    holders: list[Value] = field(default_factory=list)
    number: int = 0
    apart: dict[int, tuple[weakref.ref[Tensor], _Apart]] = field(default_factory=dict)
    patches: list[tuple[Geometry, Value]] = field(default_factory=list)

    def seen_through(self, tensor: Tensor) -> _Apart | None:
        found = self.apart.get(tensor_key(tensor)) if self.apart else None
        return None if found is None or found[0]() is None else found[1]

    def patch(self, like: Tensor, geometry: Geometry, value: Value) -> None:
        """Note a write to a part of it. `like` is any tensor that lives here."""
        if self.writer is None:
            size = like.untyped_storage().nbytes() // like.element_size()
            self.writer = torch.full((size,), -1, dtype=torch.int32, device=like.device)
            self.slot = torch.zeros(size, dtype=torch.long, device=like.device)
            if self.writes:
                _mark(self, self.writes[0][0], 0)
        _mark(self, geometry, len(self.writes) if value.varying else -1)
        if value.varying:
            self.writes.append((geometry, value))


class Listener(Protocol):
    """Is told of each tensor whose numbers the tape keeps."""

    def hold(self, value: Value, tensor: Tensor) -> None: ...
    def hold_bias(self, call: Call, tensor: Tensor, where: Tensor) -> None: ...


class Memory:
    """The storages of one forward pass. Reads through views are appended to `calls`."""

    def __init__(
        self, calls: list[Call], differentiable: bool, listener: Listener | None = None
    ) -> None:
        self._calls, self._listener = calls, listener
        self._differentiable = differentiable
        self._storages: dict[int | None, _Storage] = {}
        self._undo: list[tuple[Tensor, Tensor]] = []
        self._unrecorded: list[tuple[weakref.ref[Tensor], Tensor]] = []
        self._rebound: list[tuple[Tensor, Tensor]] = []
        self.weights: list[Tensor] = []
        self.unseen = Unseen()

    def varies(self, tensor: Tensor) -> bool:
        """Whether the tensor's storage holds anything varying."""
        storage = self._storages.get(storage_key(tensor))
        return storage is not None and bool(storage.writes)

    def values_in(self, tensor: Tensor) -> list[Value]:
        """The varying values that the tensor's storage holds."""
        storage = self._storages.get(storage_key(tensor))
        return [] if storage is None else [value for _, value in storage.writes]

    def has_met(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._storages

    def is_decided(self, tensor: Tensor) -> bool:
        storage = self._storages.get(storage_key(tensor))
        return storage is not None and storage.decided

    def meet(self, tensor: Tensor, name: str = "") -> None:
        """Note an argument of the operation `name`. One that none made is a weight or a literal."""
        key = storage_key(tensor)
        if key is None or key in self._storages:
            return
        literal = name.startswith("lift_fresh")
        self.unseen.met(tensor, name)
        self._storages[key] = _Storage(StorageWeakRef(tensor.untyped_storage()), not literal)
        self.weights.append(storage_bytes(tensor))
        if not literal and tensor.is_floating_point() and not isinstance(tensor, nn.Parameter):
            self._unrecorded.append((weakref.ref(tensor), tensor.detach()))

    def unrecorded_tensors(self) -> list[Tensor]:
        """Tensors that no recorded operation made and that did not outlive the pass."""
        return [tensor for original, tensor in self._unrecorded if original() is None]

    def read(self, tensor: Tensor, hold: bool) -> Value:
        """The value in `tensor`. With `hold`, and for constants, its numbers are kept."""
        key = storage_key(tensor)
        if key is None:
            return Value(tuple(tensor.shape), tensor.dtype, False, held=tensor.clone())
        storage = self._storages[key]
        apart, signs = storage.seen_through(tensor), lazy_signs(tensor)
        if tensor.is_complex() or signs is not None:
            with with_autograd(self._differentiable):
                tensor = stored_pairs(tensor)
        where = _geometry(tensor), tensor.dtype
        reads = (apart or storage).reads
        if (value := reads.get(where)) is None:
            value = reads[where] = (
                self._resolve_apart(storage, apart, tensor)
                if apart
                else self._resolve(storage, tensor)
            )
        if value.held is None and (hold or not value.varying):
            # A detached alias keeps the old numbers when a parameter's `.data` is rebound.
            keep_graph = self._differentiable and not value.varying
            value.held = tensor if keep_graph else tensor.detach()
            storage.holders.append(value)
            if self._listener is not None:
                self._listener.hold(value, tensor)
        return value if signs is None else self._signed(tensor, value, signs)

    def _signed(self, tensor: Tensor, value: Value, signs: Tensor) -> Value:
        signed = Value(value.shape, value.dtype, False, value.decided)
        if value.varying:
            frozen = Frozen([(value, [Scale(value.shape, value.shape, signs)])])
            signed = self._derived(tensor, Call("neg", {"self": value}, None, frozen=frozen))
        if value.held is not None:
            with with_autograd(self._differentiable):
                signed.held = value.held * signs
        return signed

    @property
    def storages_met(self) -> int:
        return len(self._storages)

    def is_unread(self, tensor: Tensor, since: int) -> bool:
        """Whether the last operation made it, in a storage that is not among the first `since`."""
        storage = self._storages[storage_key(tensor)]
        last = next((call for call in reversed(self._calls) if call.place is not None), None)
        return storage.number >= since and [v.call for _, v in storage.writes] == [last]

    def set_apart(self, tensor: Tensor, source: Value) -> Value:
        """A copy of its value `source`, for all later reads of `tensor` and of its views."""
        storage, geometry = self._storages[storage_key(tensor)], _geometry(tensor)
        copy = Call("clone", {"self": source}, None, frozen=Frozen([(source, [])]))
        apart = _Apart(geometry, self._derived(tensor, copy), len(storage.patches))
        apart.reads[geometry, tensor.dtype] = apart.value
        storage.apart[tensor_key(tensor)] = weakref.ref(tensor), apart
        return apart.value

    def note_views(self, base: Tensor, views: Tensor | list[Tensor]) -> None:
        """Views of a tensor that was set apart are set apart with it."""
        storage = self._storages.get(storage_key(base))
        if storage is not None and (apart := storage.seen_through(base)):
            for view in leaves(views, Tensor):
                storage.apart[tensor_key(view)] = weakref.ref(view), apart

    def before_write(self, tensor: Tensor) -> None:
        """Save whatever is about to be overwritten and is still needed."""
        if (storage := self._storages.get(storage_key(tensor))) is None:
            return
        self._release(storage)
        if storage.external:
            self._undo.append((tensor.detach(), tensor.clone()))

    def before_rebinding(self, tensor: Tensor) -> None:
        """Save what a tensor from before the pass points to, which `tensor.data = ...` changes."""
        storage = self._storages.get(storage_key(tensor))
        if storage is None or storage.external:
            self.meet(tensor)
            self._rebound.append((tensor, tensor.data))

    def write(self, tensor: Tensor, value: Value) -> None:
        """Note that `tensor` now holds `value`."""
        if (key := storage_key(tensor)) is None:
            return
        if key not in self._storages:
            pin = StorageWeakRef(tensor.untyped_storage())
            self._storages[key] = _Storage(pin, number=len(self._storages))
        storage, geometry = self._storages[key], _geometry(tensor)
        storage.decided |= value.decided
        storage.reads = {(geometry, tensor.dtype): value}
        if _fills(tensor):
            storage.writes = [(geometry, value)] if value.varying else []
            storage.writer = storage.slot = None
            storage.apart.clear()
            storage.patches.clear()
        elif value.varying or storage.writes:
            if storage.writes and storage.writes[0][1].dtype != tensor.dtype:
                raise _reinterpreted(storage.writes[0][1].dtype, tensor.dtype)
            storage.patch(tensor, geometry, value)
            storage.apart = {
                k: found for k, found in storage.apart.items() if found[0]() is not None
            }
            storage.patches += [(geometry, value)] if storage.apart else []
            for _, apart in storage.apart.values():
                apart.reads.clear()

    def restore(self) -> None:
        """Undo the pass's writes to tensors that existed before it, such as batch counters."""
        for tensor, old in reversed(self._undo):
            self._release(self._storages[storage_key(tensor)])
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(old)
        self._undo.clear()
        for tensor, old in reversed(self._rebound):
            tensor.data = old
        self._rebound.clear()

    def _release(self, storage: _Storage) -> None:
        for value in storage.holders:
            with with_autograd(self._differentiable and not value.varying):
                value.held = value.tensor.clone()
        storage.holders.clear()

    def _resolve_apart(self, storage: _Storage, apart: _Apart, tensor: Tensor) -> Value:
        """What has not been overwritten since comes from the value that was set apart."""
        source, later = apart.value, storage.patches[apart.since :]
        if source.dtype != tensor.dtype:
            raise _reinterpreted(source.dtype, tensor.dtype)
        is_plain = not later and tensor.numel()
        if is_plain and (view := View.within(apart.geometry, _geometry(tensor))):
            form = Frozen([(source, [view])])
            return self._derived(tensor, Call("view", {"tensors": [source]}, None, frozen=form))
        own = replace(storage, writes=list(storage.writes))
        if storage.writer is not None and storage.slot is not None:
            own.writer, own.slot = storage.writer.clone(), storage.slot.clone()
        for geometry, value in [(apart.geometry, source), *later]:
            own.patch(tensor, geometry, value)
        return self._resolve(own, tensor)

    def _resolve(self, storage: _Storage, tensor: Tensor) -> Value:
        shape, strides, offset = geometry = _geometry(tensor)
        constant = Value(shape, tensor.dtype, False, storage.decided)
        if not storage.writes or not tensor.numel():
            return constant
        first = storage.writes[0][1]
        if first.dtype != tensor.dtype:
            raise _reinterpreted(first.dtype, tensor.dtype)
        bias = is_constant = None
        terms: list[Term] = []
        if storage.writer is None or storage.slot is None:
            order = memory_order(storage.writes[0][0][1])
            terms.append((first, [View(first.shape, shape, order, strides, offset)]))
        else:
            writer = storage.writer.as_strided(*geometry)
            slot = storage.slot.as_strided(*geometry)
            writers = writer.unique().tolist()
            if writers == [-1]:
                return constant
            for number in writers:
                mask = writer == number
                if number < 0:
                    with with_autograd(self._differentiable):
                        bias, is_constant = torch.where(mask, tensor, 0), mask
                    continue
                written, value = storage.writes[number]
                if len(writers) == 1 and written == geometry:
                    return value
                path: list[Arrow] = [Gather(value.shape, shape, slot * mask)]
                if len(writers) > 1:
                    path.append(Scale(shape, shape, mask))
                terms.append((value, path))
        sources = {"tensors": [value for value, _ in terms]}
        call = Call("view", sources, None, frozen=Frozen(terms, bias))
        if self._listener is not None and is_constant is not None:
            self._listener.hold_bias(call, tensor, is_constant)
        return self._derived(tensor, call)

    def _derived(self, tensor: Tensor, call: Call) -> Value:
        decided = all(value.decided for value in call.values)
        call.outputs.append(Value(tuple(tensor.shape), tensor.dtype, True, decided, call))
        self._calls.append(call)
        return call.outputs[0]


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


def _fills(tensor: Tensor) -> bool:
    """Whether the tensor is its whole storage, each element once."""
    is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    return is_whole and (tensor.is_contiguous() or is_packed(tensor))


def _mark(storage: _Storage, geometry: Geometry, number: int) -> None:
    assert storage.writer is not None and storage.slot is not None
    shape, strides, _ = geometry
    once = tuple(slice(None if stride else 1) for stride in strides)  # Of a broadcast, the first.
    storage.writer.as_strided(*geometry).fill_(number)
    positions = torch.arange(math.prod(shape), device=storage.slot.device).view(shape)
    storage.slot.as_strided(*geometry)[once].copy_(positions[once])


def _reinterpreted(old: torch.dtype, new: torch.dtype) -> UnsupportedOperation:
    return UnsupportedOperation(
        f"{Place.here('view(dtype)')} treats the bits of an input-dependent {old} tensor as "
        f"{new}, which has no linear form. Convert with .to(dtype), or copy with .clone()."
    )

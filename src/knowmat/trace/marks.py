"""Notes on the tape of what goes into each module and what comes out."""

from collections.abc import Container, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import handle_torch_function, has_torch_function

from knowmat.core.pytorch import storage_key, use_cudnn, without_modes
from knowmat.quiver import View
from knowmat.trace.memory import Memory
from knowmat.trace.modules import ModuleCall
from knowmat.trace.tape import Mark, Value, leaves


class Marker:
    """A `Watcher` of module calls.

    Args:
        keep: the number of a mark whose activations are wanted. `kept` is then its value.
        aliased: the marks where the module's caller gets another tensor on the same memory. Then
            its reads can be told from those of others, but the model may notice.

    Attributes:
        saved: each module's tables of attributes, and a copy from before the pass changed them.
    """

    def __init__(self, memory: Memory, keep: int | None, aliased: Container[int]) -> None:
        self.marks: list[Mark] = []
        self.kept: Value | None = None
        self._memory, self._keep, self._aliased = memory, keep, aliased
        self.saved: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._owners: dict[int, nn.Module] = {}
        self._entered: dict[ModuleCall, tuple[int, tuple[Any, ...]]] = {}

    def save(self, module: nn.Module) -> None:
        own = vars(module)
        if id(own) not in self.saved:
            for table in (own, own.get("_buffers"), own.get("_parameters")):
                if isinstance(table, dict):
                    self.saved[id(table)], self._owners[id(table)] = (table, dict(table)), module

    def assigned(self) -> Iterator[tuple[nn.Module, str]]:
        """The attributes that have been set since they were saved."""
        for key, (table, before) in self.saved.items():
            names = (n for n, item in table.items() if n not in before or before[n] is not item)
            yield from ((self._owners[key], name) for name in names)

    def entering(self, call: ModuleCall, arguments: tuple[Any, ...]) -> None:
        if isinstance(call.module, ScriptModule):
            # It may hold a recurrent layer, which the guard cannot see. The pass puts this back.
            use_cudnn(False)
        if not isinstance(call.module, LazyModuleMixin):  # Its first call makes it what it is.
            self.save(call.module)
        self._entered[call] = self._memory.storages_met, arguments
        with without_modes():
            if (tensor := first_tensor(arguments)) is not None:
                self._mark(call, tensor, is_input=True)

    def leaving(self, call: ModuleCall, output: Any) -> Any:
        """Returns what the module's caller is to get."""
        since, arguments = self._entered.pop(call)
        with without_modes():
            if (tensor := first_tensor(output)) is None:
                return output
            is_shared = self._is_shared(tensor, since, call.module, [output, arguments])
        own = alias_of(tensor) if is_shared and len(self.marks) in self._aliased else tensor
        with without_modes():
            if own is not tensor and (source := self._memory.read(tensor, hold=False)).varying:
                self._memory.set_apart(own, source)
                output = with_first(output, own)
                tensor = first_tensor(output)
                assert tensor is not None
            self._mark(call, tensor, False, is_shared)
        return output

    def _is_shared(self, tensor: Tensor, since: int, module: nn.Module, passed: Any) -> bool:
        """Whether others than the caller may read these numbers, as with an `Identity`'s input."""
        if not self._memory.varies(tensor) or tensor.is_neg():
            return False
        if not self._memory.is_unread(tensor, since):
            return True
        kept = [item for item in vars(module).values() if not isinstance(item, dict)]
        return list(map(storage_key, leaves([passed, kept]))).count(storage_key(tensor)) > 1

    def _mark(
        self, call: ModuleCall, tensor: Tensor, is_input: bool, is_shared: bool = False
    ) -> None:
        value = view = None
        if self._memory.varies(tensor):
            keep = len(self.marks) == self._keep
            value = self._memory.read(tensor, hold=keep)
            self.kept = value if keep else self.kept
            if not value.varying:
                value = None
            elif value.call is not None and value.call.name == "view":
                value, view = self._behind(tensor, value)
        self.marks.append(Mark(call, is_input, tuple(tensor.shape), value, view, is_shared))

    def _behind(self, tensor: Tensor, value: Value) -> tuple[Value, View | None]:
        """Later reads go straight to the storage, past a view. So note what they will read."""
        assert value.call is not None and value.call.frozen is not None
        (source, path), *others = value.call.frozen.terms
        view = path[0]
        if others or not isinstance(view, View) or view.repeated or view.overlaps:
            return self._memory.set_apart(tensor, value), None
        return source, view


def alias_of(tensor: Tensor) -> Tensor:
    """Another tensor on the same memory. Function modes that follow tensors see this call."""
    if has_torch_function((tensor,)):
        return handle_torch_function(alias_of, (tensor,), tensor)
    with without_modes():
        alias = torch.ops.aten.alias(tensor) if tensor.requires_grad else tensor.detach()
        alias = alias if type(tensor) is Tensor else alias.as_subclass(type(tensor))
    alias.__dict__ = tensor.__dict__
    return alias


def with_first(item: Any, tensor: Tensor) -> Any:
    """With `tensor` in place of `first_tensor(item)`. Lists and dicts stay the same objects."""
    if isinstance(item, Tensor):
        return tensor
    parts = item.items() if isinstance(item, Mapping) else enumerate(item)
    key, part = next((k, part) for k, part in parts if first_tensor(part) is not None)
    changed = with_first(part, tensor)
    if isinstance(item, MutableMapping | list):
        item[key] = changed
    elif type(item) is tuple or hasattr(item, "_make") or hasattr(item, "n_fields"):
        return getattr(item, "_make", type(item))([*item[:key], changed, *item[key + 1 :]])
    return item


def first_tensor(item: Any) -> Tensor | None:
    """The first floating-point tensor in nested tuples, lists and mappings."""
    return next((t for t in leaves(item) if t.is_floating_point() and not t.is_nested), None)

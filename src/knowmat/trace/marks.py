"""Notes on the tape of what goes into each module and what comes out."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules.lazy import LazyModuleMixin

from knowmat.core.pytorch import storage_key, without_modes
from knowmat.quiver import View
from knowmat.trace.memory import Memory
from knowmat.trace.modules import ModuleCall
from knowmat.trace.tape import Mark, Value


class Marker:
    """A `Watcher` of module calls.

    Args:
        keep: the number of a mark whose activations are wanted. `kept` is then its value.

    Attributes:
        saved: each module's tables of attributes, and a copy from before the pass changed them.
    """

    def __init__(self, memory: Memory, keep: int | None = None) -> None:
        self.marks: list[Mark] = []
        self.kept: Value | None = None
        self._memory, self._keep = memory, keep
        self.saved: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._inputs: dict[ModuleCall, Tensor] = {}

    def save(self, module: nn.Module) -> None:
        own = vars(module)
        if id(own) not in self.saved:
            for table in (own, own.get("_buffers"), own.get("_parameters")):
                if isinstance(table, dict):
                    self.saved[id(table)] = table, dict(table)

    def entering(self, call: ModuleCall, arguments: tuple[Any, ...]) -> None:
        if isinstance(call.module, ScriptModule):
            # It may hold a recurrent layer, which the guard cannot see. The pass puts this back.
            torch.backends.cudnn.enabled = False
        if not isinstance(call.module, LazyModuleMixin):  # Its first call makes it what it is.
            self.save(call.module)
        with without_modes():
            if (tensor := _first_tensor(arguments)) is not None:
                self._inputs[call] = tensor
                self._mark(call, tensor, is_input=True, shared=False)

    def leaving(self, call: ModuleCall, output: Any) -> Any:
        """Returns what the module's caller is to get."""
        given = self._inputs.pop(call, None)
        with without_modes():
            if (tensor := _first_tensor(output)) is not None:
                is_view = given is not None and storage_key(given) == storage_key(tensor)
                self._mark(call, tensor, is_input=False, shared=is_view and tensor is not given)
        return output

    def _mark(self, call: ModuleCall, tensor: Tensor, is_input: bool, shared: bool) -> None:
        """`shared`: the tensor is a view of one that code outside the module may go on reading."""
        value = view = None
        if self._memory.varies(tensor):
            keep = len(self.marks) == self._keep
            value = self._memory.read(tensor, hold=keep)
            self.kept = value if keep else self.kept
            if not value.varying:
                value = None
            elif value.call is not None and value.call.name == "view":
                value, view = self._behind(tensor, value, shared)
        self.marks.append(Mark(call, is_input, tuple(tensor.shape), value, view))

    def _behind(self, tensor: Tensor, value: Value, shared: bool) -> tuple[Value, View | None]:
        """Later reads go straight to the storage, past a view. So note what they will read."""
        assert value.call is not None and value.call.frozen is not None
        (source, path), *others = value.call.frozen.terms
        view = path[0]
        if shared or others or not isinstance(view, View) or view.repeated or view.overlaps:
            return self._memory.set_apart(tensor), None
        return source, view


def _first_tensor(item: Any) -> Tensor | None:
    """The first floating-point tensor in nested tuples, lists and mappings."""
    if isinstance(item, Tensor):
        return item if item.is_floating_point() and not item.is_nested else None
    if isinstance(item, Mapping):
        item = tuple(item.values())
    for part in item if isinstance(item, tuple | list) else ():
        if (found := _first_tensor(part)) is not None:
            return found
    return None

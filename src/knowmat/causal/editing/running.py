"""One run of a model, in which chosen layers and heads pass through a function."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from knowmat.causal.parts import PartName
from knowmat.core.pytorch import map_only
from knowmat.trace.layers import INPUT
from knowmat.trace.marks import first_tensor, with_first
from knowmat.trace.modules import with_editor

Change = Callable[[str, Tensor], Tensor]
"""Gets a part's name and its numbers, and returns those that the model is to go on with."""

HEAD_COUNT, _PROJECTION = 4, slice(11, 13)  # Among `F.multi_head_attention_forward`'s arguments.


class Spot(NamedTuple):
    """A call of one of PyTorch's functions. Both numbers count from 1.

    Attributes:
        module: the innermost that is running, and `call` which of its calls this is.
        number: which of that call's own calls of `function` this is.
    """

    module: nn.Module | None
    call: int
    function: str
    number: int


@dataclass(frozen=True, eq=False)
class Pick:
    """A part of a tensor: these indices, along each of these axes in turn."""

    name: str
    indices: Sequence[tuple[int, Tensor]]


@dataclass(frozen=True, eq=False)
class Located:
    """Where the heads and the units are.

    Attributes:
        heads: in the results of functions.
        units: for a layer's name, an axis and a mask along it.
        named: those of the parts that name any.
    """

    heads: dict[Spot, list[Pick]] = field(default_factory=dict)
    units: dict[str, tuple[int, Tensor]] = field(default_factory=dict)
    named: set[PartName] = field(default_factory=set)


@dataclass
class _Call:
    module: nn.Module | None
    path: str
    number: int
    functions: Counter[str] = field(default_factory=Counter)


class Run(TorchFunctionMode):
    """Counts the calls of modules and functions, which tells the spots and the layers' names.

    Being a mode also keeps PyTorch's transformers off the fast path, which calls no layers.
    """

    def __init__(self, paths: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self._paths = paths
        self._calls = [_Call(None, "", 1)]
        self._counts: Counter[nn.Module] = Counter()
        self._names: Counter[str] = Counter()

    def of(self, work: Callable[[], Any]) -> Any:
        with self:
            return with_editor(self._module_call, work)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call, name = self._calls[-1], getattr(func, "__name__", "")
        call.functions[name] += 1
        spot = Spot(call.module, call.number, name, call.functions[name])
        return self.function_call(spot, func, args, kwargs or {})

    def function_call(self, spot: Spot, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def at_outermost(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Called before each module that no other module calls."""

    def at_layer(self, name: str, item: Any) -> Any:
        """What a layer is to return, or to be given if the name ends in ":input"."""
        return item

    def start_again(self) -> None:
        self._counts.clear()
        self._names.clear()

    def _module_call(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if len(self._calls) == 1:
            self.at_outermost(module, args, kwargs)
        unlisted = f"{self._calls[-1].path}.{type(module).__name__}".lstrip(".")
        path = self._paths.get(module, unlisted)
        self._counts[module] += 1
        self._names[path] += 1
        name = path if self._names[path] == 1 or not path else f"{path}#{self._names[path]}"
        args, kwargs = self.at_layer(name + INPUT, (args, kwargs))
        self._calls.append(_Call(module, path, self._counts[module]))
        try:
            output = forward(*args, **kwargs)
        finally:
            self._calls.pop()
        return self.at_layer(name, output)


class ChangingRun(Run):
    """Passes each of `parts` through `change`.

    Attributes:
        met: the parts that the run has come to.
        layers: the names of all the layers that it has.
    """

    def __init__(
        self, paths: Mapping[nn.Module, str], parts: Sequence[PartName], change: Change
    ) -> None:
        super().__init__(paths)
        self.located = Located()
        self.met: set[PartName] = set()
        self.layers: dict[str, None] = {}
        self._whole = [part for part in parts if not part.is_indexed]
        self._change = change
        self._is_changing = False

    def at_layer(self, name: str, item: Any) -> Any:
        if not name.endswith(INPUT) and name:
            self.layers[name] = None
        whole = [part for part in self._whole if part.matches(name)]
        if not (whole or name in self.located.units):
            return item
        self._is_changing = True  # The functions below are not the model's.
        try:
            if (tensor := first_tensor(item)) is None:
                return item
            self.met.update(whole)
            changed = self._change(name, tensor)
            if not whole:
                axis, chosen = self.located.units[name]
                chosen = chosen.view(-1, *(1,) * (tensor.ndim - axis - 1))
                changed = changed.where(chosen.to(tensor.device), tensor)
            own = map_only(Tensor, lambda leaf: leaf, item)  # Others may hold a list in it.
            return with_first(own, _laid_out_as(tensor, changed))
        finally:
            self._is_changing = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._is_changing:
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def function_call(self, spot: Spot, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not (picks := self.located.heads.get(spot)):
            return func(*args, **kwargs)
        if func is not F.multi_head_attention_forward:
            return self._with_heads_changed(func(*args, **kwargs), picks)
        # It shows no heads, unless its output projection leaves them as they are.
        given, (weight, bias) = list(args), args[_PROJECTION]
        given[_PROJECTION] = torch.eye(len(weight), dtype=weight.dtype, device=weight.device), None
        joined, attention = func(*given, **kwargs)
        heads = joined.reshape(len(joined), -1, args[HEAD_COUNT], len(weight) // args[HEAD_COUNT])
        heads = self._with_heads_changed(heads.permute(1, 2, 0, 3), picks).permute(2, 0, 1, 3)
        return F.linear(heads.reshape(joined.shape), weight, bias), attention

    def _with_heads_changed(self, tensor: Tensor, picks: list[Pick]) -> Tensor:
        changed = tensor
        for pick in picks:
            changed = self._with_part_changed(changed, pick.name, pick.indices, [])
        return _laid_out_as(tensor, changed)

    def _with_part_changed(
        self, tensor: Tensor, name: str, indices: Sequence[tuple[int, Tensor]], single: list[int]
    ) -> Tensor:
        """A head is (batch, positions, width), so it loses the `single` axes that picked it."""
        if not indices:
            dropped = single[::-1][: max(0, tensor.ndim - 3)]
            shape = [length for axis, length in enumerate(tensor.shape) if axis not in dropped]
            return self._change(name, tensor.reshape(shape)).reshape(tensor.shape)
        (axis, index), *others = indices
        index = index.to(tensor.device)
        single = [*single, axis] if len(index) == 1 else single
        part = self._with_part_changed(tensor.index_select(axis, index), name, others, single)
        return tensor.index_copy(axis, index, part)


def _laid_out_as(original: Tensor, changed: Tensor) -> Tensor:
    """The model may go on to take a view, which needs the strides that it had."""
    if changed.stride() == original.stride():
        return changed
    return torch.empty_like(original).copy_(changed)

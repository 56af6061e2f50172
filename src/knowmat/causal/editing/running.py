"""One run of a model, in which chosen layers and heads pass through a function."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from knowmat.causal.parts import PartName
from knowmat.core.errors import UnsupportedOperation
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
    """A head in a tensor of `shape`: these indices, along each of these axes in turn."""

    attention: str
    head: int
    shape: tuple[int, ...]
    indices: Sequence[tuple[int, Tensor]]


@dataclass(frozen=True, eq=False)
class Located:
    """Where the heads and the units were in one run.

    Attributes:
        heads: in the results of functions.
        axes: that of each layer's units.
        of_heads: the parts that name heads.
        layers: all that ran.
    """

    heads: dict[Spot, list[Pick]] = field(default_factory=dict)
    axes: dict[str, int] = field(default_factory=dict)
    of_heads: set[PartName] = field(default_factory=set)
    layers: set[str] = field(default_factory=set)


class Moved(UnsupportedOperation):
    """The run does not go as the one in which its parts were located."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"The model reaches {name!r} in another way than without the intervention, or than at "
            "an earlier token, so its heads or units cannot be found. Set the input of the layer "
            "that reads them, with where=."
        )


@dataclass
class _Call:
    module: nn.Module | None
    path: str
    number: int
    functions: Counter[str] = field(default_factory=Counter)


class Run(TorchFunctionMode):
    """Counts the calls of modules and functions, which tells the spots and the layers' names.

    Being a mode also keeps PyTorch's transformers off the fast path, which calls no layers.

    Attributes:
        layers: the names of those that have run.
    """

    def __init__(self, paths: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.layers: dict[str, None] = {}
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
        self.layers[name] = None
        args, kwargs = self.at_layer(name + INPUT, (args, kwargs))
        self._calls.append(_Call(module, path, self._counts[module]))
        try:
            output = forward(*args, **kwargs)
        finally:
            self._calls.pop()
        return self.at_layer(name, output)


class ChangingRun(Run):
    """Passes the parts of each edit through its change. Of two at one place, the later is last.

    Attributes:
        met: the parts that the run has come to.
    """

    def __init__(
        self, paths: Mapping[nn.Module, str], edits: Sequence[tuple[Sequence[PartName], Change]]
    ) -> None:
        super().__init__(paths)
        self.located = Located()
        self.met: set[PartName] = set()
        self._edits = edits
        self._reached: set[Spot] = set()
        self._is_changing = False

    def check_heads(self) -> None:
        """Refuse a run in which a module with heads has not called the function that gives them."""
        for spot, picks in self.located.heads.items():
            has_run = spot.module is None or self._counts[spot.module] >= spot.call
            if picks and has_run and spot not in self._reached:
                raise Moved(picks[0].attention)
        self._reached.clear()

    def at_layer(self, name: str, item: Any) -> Any:
        for parts, change in self._edits:
            own = [part for part in parts if part.matches(name)]
            if name not in self.located.layers and not self.located.of_heads.isdisjoint(own):
                raise Moved(name)
            if own := [part for part in own if part not in self.located.of_heads]:
                self._is_changing = True  # The functions that it calls are not the model's.
                try:
                    item = self._with_layer_changed(name, item, own, change)
                finally:
                    self._is_changing = False
        return item

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._is_changing:
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def function_call(self, spot: Spot, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not (picks := self.located.heads.get(spot)):
            return func(*args, **kwargs)
        self._reached.add(spot)
        if func is not F.multi_head_attention_forward:
            result, shape = func(*args, **kwargs), picks[0].shape
            # For one query, the heads that share keys may be passed as several queries.
            is_folded = func is F.scaled_dot_product_attention and result.numel() == math.prod(
                shape
            )
            heads = (
                result.reshape(shape)
                if is_folded and 1 in (result.shape[-2], shape[-2])
                else result
            )
            return _laid_out_as(
                result, self._with_heads_changed(heads, picks).reshape(result.shape)
            )
        # It shows no heads, unless its output projection leaves them as they are.
        given, (weight, bias) = list(args), args[_PROJECTION]
        given[_PROJECTION] = torch.eye(len(weight), dtype=weight.dtype, device=weight.device), None
        joined, attention = func(*given, **kwargs)
        heads = joined.reshape(len(joined), -1, args[HEAD_COUNT], len(weight) // args[HEAD_COUNT])
        heads = self._with_heads_changed(heads.permute(1, 2, 0, 3), picks).permute(2, 0, 1, 3)
        return F.linear(heads.reshape(joined.shape), weight, bias), attention

    def _with_layer_changed(
        self, name: str, item: Any, parts: list[PartName], change: Change
    ) -> Any:
        if (tensor := first_tensor(item)) is None:
            return item
        self.met.update(parts)
        changed = change(name, tensor)
        if all(part.is_indexed for part in parts):
            if tensor.ndim > 2 and name not in self.located.axes:
                raise Moved(name)
            axis = self.located.axes.get(name, tensor.ndim - 1)
            chosen = torch.zeros(tensor.shape[axis], dtype=torch.bool, device=tensor.device)
            for part in parts:
                own = part.among(len(chosen), name, "units")
                chosen[own.start : own.stop] = True
            changed = changed.where(chosen.view(-1, *(1,) * (tensor.ndim - axis - 1)), tensor)
        copied = map_only(Tensor, lambda leaf: leaf, item)  # Others may hold a list in it.
        return with_first(copied, _laid_out_as(tensor, changed))

    def _with_heads_changed(self, tensor: Tensor, picks: list[Pick]) -> Tensor:
        for (parts, change), pick in product(self._edits, picks):
            own = [p for p in parts if p in self.located.of_heads and p.matches(pick.attention)]
            if own := [part for part in own if part.index in (None, pick.head)]:
                is_alike = tensor.ndim == len(pick.shape)
                if not is_alike or any(tensor.shape[a] != pick.shape[a] for a, _ in pick.indices):
                    raise Moved(pick.attention)
                self.met.update(own)
                name = f"{pick.attention}[{pick.head}]"
                tensor = _with_head_changed(tensor, partial(change, name), pick.indices, [])
        return tensor


def _with_head_changed(
    tensor: Tensor,
    change: Callable[[Tensor], Tensor],
    indices: Sequence[tuple[int, Tensor]],
    single: list[int],
) -> Tensor:
    """A head is (batch, positions, width), so it loses the `single` axes that picked it."""
    if not indices:
        dropped = single[::-1][: max(0, tensor.ndim - 3)]
        shape = [length for axis, length in enumerate(tensor.shape) if axis not in dropped]
        return change(tensor.reshape(shape)).reshape(tensor.shape)
    (axis, index), *others = indices
    index = index.to(tensor.device)
    single = [*single, axis] if len(index) == 1 else single
    part = _with_head_changed(tensor.index_select(axis, index), change, others, single)
    return tensor.index_copy(axis, index, part)


def _laid_out_as(original: Tensor, changed: Tensor) -> Tensor:
    """The model may go on to take a view, which needs the strides that it had."""
    if changed.stride() == original.stride():
        return changed
    return torch.empty_like(original).copy_(changed)

"""The memory of a large tape: what it can do without, and a refusal before the rest runs out."""

import gc
import math
from itertools import takewhile
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from knowmat.core.errors import TooLarge
from knowmat.core.memory import free_memory, readable, return_freed_memory
from knowmat.trace.modules import ModuleCall
from knowmat.trace.tape import Call

# In bytes. Smaller values are not counted, and a smaller tape keeps all that it has computed.
_LARGE_VALUE, LARGE_TAPE = 1 << 18, 1 << 27
_ASK_EVERY, _TRIM_EVERY = 1 << 26, 1 << 28
_CHEAP = {"mul", "pow", "silu", "gelu"}
_FACTORS = {"bmm": ("self", "mat2"), "baddbmm": ("batch1", "batch2")}
_SPELLED_OUT = (
    ' Attention that is spelled out keeps its weights, unlike attn_implementation="sdpa".'
)
_IN_A_STACK = (
    f"{_SPELLED_OUT} This counts all the equal layers in a list: delete any that the model skips."
)


class MemoryWatch:
    """Watches the free memory during work that is done step by step.

    Args:
        copies: how many tensors as large as its result a step may need at once.
    """

    def __init__(self, copies: int) -> None:
        self._copies = copies
        self._unasked = -3 * _ASK_EVERY  # Small work never asks.
        self._trimmed_at: int | None = None

    def step(self, size: int, device: torch.device) -> None:
        """For a step that makes a tensor of `size` bytes."""
        self._unasked += size
        if self._unasked < _ASK_EVERY:
            return
        self._unasked = 0
        require(self._copies * size + _ASK_EVERY, device)
        if device.type == "cpu":
            self._trim()

    def _trim(self) -> None:
        """The holes between the tensors that stay would add half as much again."""
        process = psutil.Process()
        if self._trimmed_at is None:
            self._trimmed_at = process.memory_info().rss
        elif process.memory_info().rss > self._trimmed_at + _TRIM_EVERY:
            return_freed_memory()
            self._trimmed_at = process.memory_info().rss


class Room:
    """Follows the recording of one tape, which will be frozen by `rule`."""

    def __init__(self, rule: str | None) -> None:
        self._watch = MemoryWatch(copies=2)
        self._held: set[int] = set()
        self._bytes = 0
        self._added = 0.5 if rule == "tangent" else 0  # Slopes and biases take this much or more.
        self._starts: dict[ModuleCall | None, list[tuple[ModuleCall, int]]] = {}

    def before(self, name: str, named: dict[str, Any]) -> None:
        """A product of queries and keys is far larger than they are."""
        if name in _FACTORS:
            first, second = (named[key] for key in _FACTORS[name])
            size = math.prod(first.shape[:-1]) * second.shape[-1] * first.element_size()
            if size >= _ASK_EVERY:
                require(2 * size, first.device, _SPELLED_OUT)

    def after(self, call: Call, result: Tensor) -> None:
        """Note a recorded call, and its first result."""
        if result.nbytes < _LARGE_VALUE:
            return
        if call.place is not None:
            self._look_ahead(call.place.call, result.device)
        if self._bytes >= LARGE_TAPE and _can_be_recomputed(call):
            call.outputs[0].is_recomputed = True
        for value in (*call.values, *call.outputs):
            if value.is_recomputed:
                value.held = None
            elif value.varying and value.held is not None and id(value) not in self._held:
                self._held.add(id(value))
                self._bytes += value.held.nbytes
        self._watch.step(result.nbytes, result.device)

    def _look_ahead(self, running: ModuleCall | None, device: torch.device) -> None:
        """After two equal layers of a stack, take it that the others of their kind will follow."""
        while running is not None:
            starts = self._starts.setdefault(running.parent, [])
            if starts and starts[-1][0] is running:
                return
            starts.append((running, self._bytes))
            if len(starts) > 2 and self._bytes >= LARGE_TAPE:
                layers, (first, second, third) = zip(*starts[-3:], strict=True)
                if second - first == third - second > 0 and (count := _layers_left(layers)):
                    ahead = count * (third - second)
                    require(ahead + self._added * (self._bytes + ahead), device, _IN_A_STACK)
            running = running.parent


def require(needed: float, device: torch.device, advice: str = "") -> None:
    """Refuse unless so many bytes are free."""
    if free_memory(device) >= needed:
        return
    gc.collect()  # The tape of a call that failed waits for that.
    return_freed_memory()
    if (free := free_memory(device)) < needed:
        raise TooLarge(
            f"The model's pass at this input needs about {readable(needed)} more, and "
            f"{readable(free)} of memory is free. Use a shorter or smaller input, or fewer samples "
            f'at a time. The rule "chord" needs the least.{advice}'
        )


def _layers_left(calls: tuple[ModuleCall, ...]) -> int:
    """If these three follow one another in a list: how many like them, from the last one on."""
    modules, parent = [call.module for call in calls], calls[0].parent
    kind = _kind(modules[0])
    for stack in () if parent is None else (parent.module, *parent.module.children()):
        layers = list(stack) if isinstance(stack, nn.ModuleList | nn.Sequential) else []
        for first in range(len(layers)):
            if layers[first : first + 3] == modules:
                alike = takewhile(lambda layer: _kind(layer) == kind, layers[first:])
                return max(0, len(list(alike)) - 2)
    return 0


def _kind(layer: nn.Module) -> object:
    return type(layer), isinstance(layer, nn.Module) and [p.shape for p in layer.parameters()]


def _can_be_recomputed(call: Call) -> bool:
    """By two cheap operations at most, as an activation and its product with a gate."""
    out = call.outputs[0]
    if call.name not in _CHEAP or out.held is None or out.call is not call:
        return False
    if not out.dtype.is_floating_point:  # The secant rule tells integers by their numbers.
        return False
    earlier = [value.call.name for value in call.varying if value.is_recomputed and value.call]
    is_near = not earlier or (call.name == "mul" and "mul" not in earlier)
    return is_near and all(value.has_numbers for value in call.values)

"""The user's model as it was when it was prepared, and whether it still is."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput
from knowmat.core.fingerprint import fingerprint
from knowmat.core.given import form_of
from knowmat.core.memory import without_collections
from knowmat.core.outputs import Model
from knowmat.core.pytorch import storage_bytes, storage_key
from knowmat.trace.joined import Joined
from knowmat.trace.record import record
from knowmat.trace.script.scribe import Assigned
from knowmat.trace.tape import Tape

_ROUNDINGS = 256
Digests = dict[int | None, str]
State = dict[tuple[nn.Module, str], Hashable]
"""What each layer holds under each name."""


class Original:
    """Knows the tensors that the passes have read, and the output of the first.

    Args:
        parts: if given, its modules and those that the first pass calls are known whole, since
            another branch may read what no pass has.
    """

    def __init__(self, parts: Iterable[Tensor | nn.Module] | None = None) -> None:
        self._parts = None if parts is None else [p for p in parts if isinstance(p, nn.Module)]
        self._assigned: Assigned = set()
        self._storages: dict[int | None, Tensor] = {}
        self._digests: Digests = {}
        self._modules: dict[nn.Module, State] = {}
        self._repeats: Callable[[], bool] | None = None

    def note(self, tape: Tape, assigned: Assigned, function: Model, x: Tensor) -> list[Tensor]:
        """Learn from the pass `function(x)`. Returns the bytes of the weights that it read."""
        self._assigned |= assigned
        storages = tape.weights
        storages = function.weights_among(storages) if isinstance(function, Joined) else storages
        for data in storages:
            self._storages.setdefault(storage_key(data), data)  # Its key is then not reused.
            _digest(data, self._digests)
        if self._repeats is None:
            called = (mark.call.root for mark in tape.marks)
            modules = [] if self._parts is None else [*self._parts, *called]
            digests = dict(self._digests)
            self._modules = {module: _state(module, digests) for module in dict.fromkeys(modules)}
            self._repeats = partial(_gives, function, x, autocast_of(x), tape.output.tensor)
        return storages

    def looks_the_same(self) -> bool:
        now: Digests = {}
        if any(_digest(data, now) != self._digests[key] for key, data in self._storages.items()):
            return False
        for module, before in self._modules.items():
            changes = _state(module, now).items() ^ before.items()
            if any(key not in self._assigned for key, _ in changes):
                return False
        return True

    def has_changed(self) -> bool:
        """Any other change shows only in a pass, so the first one is run again."""
        return self._repeats is not None and not (self.looks_the_same() and self._repeats())


def changed_error() -> InvalidInput:
    return InvalidInput(
        "The model has changed since it was prepared, and this call needs the model itself. Call "
        "knowmat.prepare again. To keep one across training steps, prepare copy.deepcopy(model)."
    )


def output_of(function: Model, x: Tensor) -> Tensor | None:
    """From the model's own pass, which leaves it as it was. None if that fails."""
    try:
        with warnings.catch_warnings(action="ignore"), without_collections():
            tape = record(function, x, rule="chord")
    except Exception:
        return None
    tape.release()
    return tape.output.tensor


def are_close(first: Tensor, second: Tensor, eps: float, size: float) -> bool:
    """Whether rounding explains their difference, for outputs of about this size.

    Kernels for half precision work in float32, so only their last rounding can differ.
    """
    allowed = max(eps, _ROUNDINGS * min(eps, torch.finfo(torch.float32).eps)) * size
    return first.shape == second.shape and bool((first - second).abs().max() <= allowed)


def autocast_of(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _gives(function: Model, x: Tensor, autocast: torch.dtype | None, expected: Tensor) -> bool:
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        output = output_of(function, x)
    eps, size = torch.finfo(expected.dtype).eps, float(expected.abs().max())
    return output is not None and are_close(output, expected, eps, size)


def _digest(data: Tensor, known: Digests) -> str:
    if (key := storage_key(data)) not in known:
        known[key] = fingerprint([data])
    return known[key]


def _state(module: nn.Module, digests: Digests) -> State:
    """Its layers' tensors, plain settings, hooks and layers."""
    state: State = {}
    for layer in module.modules():
        own = vars(layer)
        tables = own, own.get("_parameters", {}), own.get("_buffers", {}), own.get("_modules", {})
        for name, item in (pair for table in tables for pair in table.items()):
            if name in ("_forward_hooks", "_forward_pre_hooks"):
                state[layer, name] = tuple(item)
            elif isinstance(item, Tensor) and storage_key(item) is not None and not item.is_meta:
                state[layer, name] = form_of(item), _digest(storage_bytes(item), digests)
            elif isinstance(item, nn.Module):
                state[layer, name] = item
            elif (setting := form_of(item)) is not None:
                state[layer, name] = setting
    return state

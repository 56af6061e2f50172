"""The user's model as it was when it was prepared, and whether it still is."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput
from knowmat.core.fingerprint import fingerprint
from knowmat.core.memory import without_collections
from knowmat.core.outputs import Model
from knowmat.core.pytorch import storage_bytes, storage_key
from knowmat.core.referred import referred
from knowmat.trace.joined import Joined
from knowmat.trace.record import record
from knowmat.trace.tape import Tape

_ROUNDINGS = 256
Digests = dict[int | None, str]


class Original:
    """A module counts whole, also where no pass has read it: another branch may."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._storages: dict[int | None, Tensor] = {}
        self._digests: Digests = {}
        self._modules: dict[nn.Module, list[object]] = {}
        self._repeats: Callable[[], bool] | None = None

    def note(self, tape: Tape, function: Model, x: Tensor) -> list[Tensor]:
        """Learn from the pass `function(x)`. Returns the bytes of the weights that it read."""
        storages = tape.weights
        storages = function.weights_among(storages) if isinstance(function, Joined) else storages
        for data in storages:
            self._storages.setdefault(storage_key(data), data)  # Its key is then not reused.
            _digest(data, self._digests)
        if self._repeats is None:
            modules = [item for item in referred(self._model) if isinstance(item, nn.Module)]
            modules += [mark.call.root for mark in tape.marks]
            digests = dict(self._digests)
            self._modules = {module: _state(module, digests) for module in dict.fromkeys(modules)}
            self._repeats = partial(_gives, function, x, autocast_of(x), tape.output.tensor)
        return storages

    def has_same_weights(self) -> bool:
        now: Digests = {}
        if any(_digest(data, now) != self._digests[key] for key, data in self._storages.items()):
            return False
        return all(_state(module, now) == state for module, state in self._modules.items())

    def has_changed(self) -> bool:
        """Its other settings show only in a pass, so the first one is run again."""
        return self._repeats is not None and not (self.has_same_weights() and self._repeats())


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
    """Whether rounding explains their difference, for outputs of about this size."""
    allowed = min(_ROUNDINGS * eps, eps**0.5) * size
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


def _state(module: nn.Module, digests: Digests) -> list[object]:
    tensors = [*module.parameters(), *module.buffers()]
    dense = [t for t in tensors if storage_key(t) is not None and not t.is_meta]
    numbers = [(t.device, _digest(storage_bytes(t), digests)) for t in dense]
    return [*numbers, *((type(layer), layer.training) for layer in module.modules())]

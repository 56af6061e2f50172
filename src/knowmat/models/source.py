"""The model of a run, in a form that each of its processes can load."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput, warn
from knowmat.core.hashing import hash_tensor
from knowmat.core.outputs import own_model
from knowmat.core.referred import referred
from knowmat.models.model import LoadedModel
from knowmat.models.spec import ModelSpec, as_model, with_images
from knowmat.models.weights import fingerprint, redraw


@dataclass(eq=False)
class Source:
    """Where each process gets a model. `load` serves as the `Setup` of tasks.

    Attributes:
        given: a spec, which travels to workers in place of the weights, or the caller's model.
        preprocessing: fields of the model's own preprocessing to replace.
    """

    name: str
    given: ModelSpec | LoadedModel
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    _loaded: LoadedModel | None = field(default=None, init=False, repr=False)

    @staticmethod
    def of(model: Any, *, weights: Any, **images: Any) -> "Source":
        """From a name or a callable. `images` are the size, mean and std of `ModelSpec.parse`."""
        if isinstance(model, str | os.PathLike):
            spec = ModelSpec.parse(model, weights=weights, **images)
            return Source(spec.name, spec)
        if weights is not None:
            raise InvalidInput(
                "weights go with a model's name, such as 'net.py:build'. For a module of your own, "
                "load each checkpoint into a copy with load_state_dict, and pass that."
            )
        model = own_model(model)
        own = with_images(as_model(model), model, **images)
        own = replace(own, fingerprint=own.fingerprint or _function_fingerprint(model))
        if not isinstance(own.module, nn.Module) and len(devices := _devices_of(own.module)) == 1:
            own = replace(own, device=devices.pop())
        return Source(own.name, own)

    def load(self, device: torch.device | None = None) -> LoadedModel:
        """The model, built once in each process. It is copied if `device` is not where it is."""
        if self._loaded is None:
            model = as_model(self.given, device or "cpu")
            preprocessing = replace(model.preprocessing, **self.preprocessing)
            defaults = replace(model.defaults, warns=False)
            self._loaded = replace(
                model, name=self.name, preprocessing=preprocessing, defaults=defaults
            )
        if device is None:
            return self._loaded
        module = self._loaded.module
        here = torch.empty(0, device=device).device
        if not isinstance(module, nn.Module):
            if _devices_of(module) <= {here}:
                return replace(self._loaded, device=here)
            if device.type != "cpu":
                warn("device= cannot move a function's weights. Wrap the function in an nn.Module.")
            return self._loaded
        tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
        if all(tensor.device == here for tensor in tensors):
            return self._loaded
        return replace(self._loaded, module=copy.deepcopy(module).to(device))

    def untrained(self, seed: int) -> "Source | None":
        """The same architecture with weights drawn at random; None for a bare function."""
        name = f"{self.name} (untrained)"
        if isinstance(self.given, ModelSpec):
            return replace(self, name=name, given=replace(self.given, untrained=seed))
        if not isinstance(self.given.module, nn.Module):
            return None
        module = copy.deepcopy(self.given.module).requires_grad_(False)
        device = next((parameter.device for parameter in module.parameters()), None)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            redraw(module.cpu(), self.load().preprocessing)
        return replace(self, name=name, given=replace(self.given, module=module.to(device)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None}


def _devices_of(function: Any) -> set[torch.device]:
    """Those of the weights that a function refers to."""
    return {
        tensor.device
        for value in referred(function)
        for tensor in ([value] if isinstance(value, Tensor) else value.parameters())
    }


def _function_fingerprint(function: Any) -> str:
    """A hash of the modules and tensors that a lambda, method or partial refers to."""
    hasher = xxhash.xxh3_64()
    for value in referred(function):
        if isinstance(value, Tensor):
            hash_tensor(hasher, value)
        else:
            hasher.update(fingerprint(value).encode())
    return hasher.hexdigest()

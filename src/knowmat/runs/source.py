"""The model of a run, in a form that each of its processes can load."""

import copy
import functools
import inspect
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput
from knowmat.core.hashing import hash_tensor
from knowmat.models import HUBS, LoadedModel, ModelSpec, as_model
from knowmat.models.weights import fingerprint


@dataclass(frozen=True)
class Source:
    """Where each process gets the model: from a spec, or as a copy of the caller's own."""

    given: ModelSpec | LoadedModel

    @staticmethod
    def of(model: Any, *, weights: Any, **images: Any) -> "Source":
        if isinstance(model, str | os.PathLike):
            return Source(ModelSpec.parse(model, weights=weights, **images))
        if weights is not None:
            raise InvalidInput(
                "weights= is for a model that is given by name. Load the weights of your own "
                "module with load_state_dict."
            )
        own = as_model(model)
        return Source(
            replace(
                own,
                preprocessing=ModelSpec.parse(own.name, **images).overridden(own.preprocessing),
                fingerprint=own.fingerprint or function_fingerprint(model),
            )
        )

    def defaults(self, images: bool) -> str:
        """What a model file runs with for want of a flag. Forgetting one gives no error."""
        spec = self.given
        if not isinstance(spec, ModelSpec) or spec.name.startswith(HUBS):
            return ""
        notes, built = [], not spec.name.endswith(".pt2")
        if built and spec.weights is None:
            notes.append("No --weights: the model runs as its file builds it.")
        if built and images and spec.size is None:
            notes.append("No --size: images keep their own.")
        if images and spec.mean is None and spec.std is None:
            notes.append("No --mean or --std: images are not normalised.")
        return " ".join(notes)

    def load(self, device: torch.device | None) -> LoadedModel:
        if isinstance(self.given, ModelSpec):
            return self.given.load(device or "cpu")
        module = self.given.module
        if device is None:
            return self.given
        if not isinstance(module, nn.Module):
            raise InvalidInput(
                "device= cannot move a function's weights. Wrap the function in an nn.Module."
            )
        here = torch.empty(0, device=device).device
        tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
        if all(tensor.device == here for tensor in tensors):
            return self.given
        return replace(self.given, module=copy.deepcopy(module).to(device))


def function_fingerprint(function: Any) -> str:
    """A hash of the modules and tensors that a lambda, method or partial refers to."""
    hasher = xxhash.xxh3_64()
    for value in _referred(function, 3):
        if isinstance(value, Tensor):
            hash_tensor(hasher, value)
        else:
            hasher.update(fingerprint(value).encode())
    return hasher.hexdigest()


def _referred(value: Any, depth: int) -> Iterator[Tensor | nn.Module]:
    if isinstance(value, Tensor | nn.Module):
        yield value
        return
    if isinstance(value, functools.partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        inside = [value.__self__]
    elif inspect.isfunction(value):
        scope = inspect.getclosurevars(value)
        named = {**scope.globals, **scope.nonlocals}
        inside = [*(named[name] for name in sorted(named)), *(value.__defaults__ or ())]
    elif callable(value) and not inspect.isclass(value):
        inside = list(getattr(value, "__dict__", {}).values())
    else:
        return
    for item in inside if depth else ():
        yield from _referred(item, depth - 1)

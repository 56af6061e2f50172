"""Samples for a model that takes several tensors, by position or by keyword."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput
from knowmat.core.given import samples_of
from knowmat.core.pytorch import flatten_with_paths
from knowmat.core.sample import Content, Sample, as_label

_LABELS = ("label", "labels")


def required_arguments(model: Any) -> int:
    """How many positional arguments the model needs; 1 where that cannot be seen."""
    try:
        parameters = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):
        return 1
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    needed = [p for p in parameters.parameters.values() if p.default is p.empty]
    return max(1, sum(p.kind in positional for p in needed))


def is_batch(sources: Any, arguments: int) -> bool:
    """Whether this is one batch of several inputs. A tuple of like tensors is a list of samples."""
    if isinstance(sources, Mapping):
        return any(isinstance(value, Tensor) for value in sources.values())
    if not isinstance(sources, tuple) or not all(isinstance(item, Tensor) for item in sources):
        return False
    dtypes = {item.dtype for item in sources}
    has_indices = bool(dtypes & {torch.int32, torch.int64, torch.bool})
    return bool(sources) and (arguments > 1 or (has_indices and len(dtypes) > 1))


def from_batch(batch: Any) -> list[Sample]:
    """A sample for each entry along the first axis."""
    return [Sample(str(i), partial(_content, _copied(s))) for i, s in enumerate(samples_of(batch))]


def from_item(item: Any, place: str) -> Content:
    """A data set's item, whose tensors have no batch axis."""
    if isinstance(item, Mapping):
        batched: Any = {key: _batched(value) for key, value in item.items()}
    else:
        batched = tuple(map(_batched, item))
    if not any(isinstance(leaf, Tensor) for _, leaf in flatten_with_paths(batched)[0]):
        raise InvalidInput(f"{place} holds no tensor. Return the model's inputs as tensors.")
    return _content(batched)


def _batched(value: Any) -> Any:
    is_numbers = isinstance(value, list) and all(isinstance(n, int | float) for n in value)
    if isinstance(value, Tensor | np.ndarray) or is_numbers:
        return torch.as_tensor(value).detach().cpu()[None]
    return value


def _copied(arguments: Any) -> Any:
    """A view of a tensor is pickled with the whole storage."""
    found, layout = flatten_with_paths(arguments)
    return layout.unflatten(
        [leaf.detach().cpu().clone() if isinstance(leaf, Tensor) else leaf for _, leaf in found]
    )


def _content(arguments: Any) -> Content:
    label = None
    if isinstance(arguments, dict):
        label = next((arguments[key] for key in _LABELS if key in arguments), None)
        arguments = {key: value for key, value in arguments.items() if key not in _LABELS}
    first = next(leaf for _, leaf in flatten_with_paths(arguments)[0] if isinstance(leaf, Tensor))
    return Content(first, label=as_label(label), arguments=arguments)

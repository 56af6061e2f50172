"""A task's result, split into JSON and tensors so that storing it needs no pickle."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Packed = tuple[Any, dict[str, Tensor]]


def pack(value: Any) -> Packed:
    """Split nested dicts, lists and tuples of numbers, text, None, tensors and arrays."""
    tensors: dict[str, Tensor] = {}

    def walk(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, Tensor | np.ndarray):
            name, is_tensor = str(len(tensors)), isinstance(item, Tensor)
            tensor = item if isinstance(item, Tensor) else torch.from_numpy(item.copy())
            tensors[name] = tensor.detach().to("cpu", copy=True)
            return {"tensor" if is_tensor else "array": name}
        if isinstance(item, Mapping):
            return {"dict": [[walk(key), walk(entry)] for key, entry in item.items()]}
        if isinstance(item, list | tuple):
            entries = [walk(entry) for entry in item]
            return entries if isinstance(item, list) else {"tuple": entries}
        if isinstance(item, str | int | float | None):
            return item
        raise TypeError(f"a result cannot hold a {type(item).__name__}")

    return walk(value), tensors


def unpack(tree: Any, tensor: Callable[[str], Tensor]) -> Any:
    """The value that `pack` split, with its tensors on the CPU."""
    match tree:
        case {"tensor": name}:
            return tensor(name)
        case {"array": name}:
            return tensor(name).numpy()
        case {"dict": pairs}:
            return {unpack(key, tensor): unpack(entry, tensor) for key, entry in pairs}
        case {"tuple": entries}:
            return tuple(unpack(entries, tensor))
        case list():
            return [unpack(entry, tensor) for entry in tree]
    return tree

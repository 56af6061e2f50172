"""The modules and tensors that a function refers to."""

import functools
import inspect
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn


def referred(
    value: Any, depth: int = 3, in_containers: bool = False
) -> Iterator[Tensor | nn.Module]:
    """Those behind a lambda, a method or a partial. A module is its own.

    Args:
        in_containers: also those in lists, tuples and dicts. Stored fingerprints leave them out.
    """
    if isinstance(value, Tensor | nn.Module):
        yield value
        return
    if not depth:
        return
    if isinstance(value, functools.partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        inside = [value.__self__]
    elif inspect.isfunction(value):
        scope = inspect.getclosurevars(_with_cells_filled(value))
        named = {**scope.globals, **scope.nonlocals}
        inside = [*(named[name] for name in sorted(named)), *(value.__defaults__ or ())]
    elif in_containers and isinstance(value, list | tuple | dict):
        inside = list(value.values() if isinstance(value, dict) else value)
    elif callable(value) and not inspect.isclass(value):
        inside = list(getattr(value, "__dict__", {}).values())
    else:
        return
    for item in inside:
        yield from referred(item, depth - 1, in_containers)


def _with_cells_filled(function: FunctionType) -> FunctionType:
    """A variable of an enclosing function may have no value yet."""
    cells = [CellType(None) if cell == CellType() else cell for cell in function.__closure__ or ()]
    return FunctionType(function.__code__, function.__globals__, closure=tuple(cells))

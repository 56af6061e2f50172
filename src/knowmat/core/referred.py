"""The modules and tensors that a function refers to."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def referred(value: Any, depth: int = 3) -> Iterator[Tensor | nn.Module]:
    """Those behind a lambda, a method or a partial. A module is its own."""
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
        scope = inspect.getclosurevars(value)
        named = {**scope.globals, **scope.nonlocals}
        inside = [*(named[name] for name in sorted(named)), *(value.__defaults__ or ())]
    elif callable(value) and not inspect.isclass(value):
        inside = list(getattr(value, "__dict__", {}).values())
    else:
        return
    for item in inside:
        yield from referred(item, depth - 1)

"""The values that an attack's code reads: globals, closure values, attributes and its own numbers.

A trial run does not show a threshold that Python compares with, the size of unseeded noise, or
anything past the point where the trial ends. These values do. They are found in the bytecode, which
every function has, and followed into the user's other functions but not into libraries.
"""

import argparse
import dis
import inspect
import re
import site
import sysconfig
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet, Set
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import takewhile
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from knowmat.attacks import TorchAttack
from knowmat.core.hashing import digest, digest_tensors
from knowmat.models.weights import fingerprint
from knowmat.runs.operations import leaves

Place = tuple[str, ...]
"""A name and the steps from it, such as ("config", ".attack", "['eps']")."""

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
    "<frozen",
)
_PLAIN = Number | str | bytes | None | range | slice | Enum | PurePath | torch.dtype
_RECORDS = SimpleNamespace | argparse.Namespace | TorchAttack
_LOGS = MutableMapping | MutableSequence | MutableSet
_INDEX = re.compile(r"\[-?\d")
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_UPDATES = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}


class Values:
    """What `attack` reads now.

    Attributes:
        found: each value, as text that is the same in every process.
        updated: the places that the attack's code writes to, such as a counter or a log.
    """

    def __init__(self, attack: Any) -> None:
        self.found: dict[Place, str] = {}
        self.updated: set[Place] = set()
        self._seen: dict[tuple[int, int], Any] = {}
        # The attack's own package is the user's, even where it is installed among the libraries.
        self._own = {_package_of(inspect.unwrap(getattr(attack, "func", attack))), "__main__"}
        self._own -= {"knowmat", "torch"}
        self._keep(("self",), attack)

    def changed_by(self, later: "Values") -> list[Place]:
        """What a trial between the two has updated. One entry by number stands for them all."""
        places = differences(self.found, later.found)
        return [tuple(takewhile(lambda step: not _INDEX.match(step), p)) for p in places]

    def _keep(self, place: Place, value: Any) -> None:
        if isinstance(value, str) and _DEVICE.fullmatch(value):  # A run may resume on any device.
            return
        if (text := _text(value)) is not None:
            before = self.found.setdefault(place, text)
            if before != text:  # Two functions have this name for different things.
                self.found[place] = f"{before} and {text}"
        elif inspect.ismethod(value) and self._is_users(inspect.unwrap(value.__func__)):
            self._follow(value.__func__, place[:-1] or place, value.__self__)
        elif inspect.isfunction(value):
            self._follow(value, place)
        elif self._is_new(value):
            for step, part in self._parts(value):
                self._keep((*place, step), part)
            if callable(value) and self._is_users(type(value)):
                name = "forward" if isinstance(value, nn.Module) else "__call__"
                self._keep((*place, name), getattr(value, name))

    def _parts(self, value: Any) -> list[tuple[str, Any]]:
        if isinstance(value, partial):
            return [(f".{name}", getattr(value, name)) for name in ("func", "args", "keywords")]
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            return [(f"[{key!r}]", part) for key, part in items if isinstance(key, _PLAIN)]
        if isinstance(value, nn.Module):
            return [("'s weights", fingerprint(value))]
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # As by `cache`.
            return [("", wrapped)]
        is_scope = inspect.isclass(value) or inspect.ismodule(value)
        is_record = isinstance(value, _RECORDS) or (is_dataclass(value) and not is_scope)
        if not (is_record or self._is_users(value if is_scope else type(value))):
            return []
        # The attack may call any method of a class that it makes an instance of.
        return [
            (f".{name}", part)
            for name, part in inspect.getmembers_static(value)
            if (is_scope if inspect.isfunction(part) else not name.startswith("__"))
        ]

    def _follow(self, function: Any, place: Place, owner: Any = None) -> None:
        """`owner` is the object at `place` whose method `function` is, if it is one."""
        if hasattr(function, "__wrapped__"):
            function, outer = inspect.unwrap(function), function
            self._read(outer, place, None)
        if inspect.isfunction(function):
            self._read(function, place, owner)

    def _read(self, function: FunctionType, place: Place, owner: Any) -> None:
        if not self._is_users(function) or not self._is_new(function, owner):
            return
        code, name = function.__code__, function.__name__
        inner: dict[str, tuple[Place, Any]] = {}
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                inner[key] = (key,), cell.cell_contents
        if owner is not None and code.co_argcount:
            inner[code.co_varnames[0]] = place, owner
        numbers = set()
        for steps in _bodies(code):
            for at, step in enumerate(steps):
                key = step.argval
                if step.opname in _CONSTANTS:
                    numbers |= {n for _, n in leaves(key) if type(n) in (int, float)}
                elif step.opname == "STORE_GLOBAL" or (
                    step.opname == "STORE_DEREF" and key in inner
                ):
                    self.updated.add((key,))
                elif step.opname == "LOAD_GLOBAL" and key in function.__globals__:
                    self._use((key,), function.__globals__[key], steps[at:])
                elif step.opname.startswith(("LOAD_DEREF", "LOAD_FAST")):
                    key = key[-1] if isinstance(key, tuple) else key
                    if key in inner:
                        self._use(*inner[key], steps[at:])
        own = {"numbers": sorted(numbers), "defaults": function.__defaults__}
        for kind, value in (own | {"keyword defaults": function.__kwdefaults__}).items():
            if value:
                self._keep((f"the {kind} in {name}",), value)

    def _use(self, place: Place, value: Any, steps: list[dis.Instruction]) -> None:
        """Keep the part of `value` that the expression which starts at `steps[0]` names."""
        # Each instruction of `a.b[c].append(d)`, or of `a.b[c] += d`, starts where `a` does.
        chain = [step for step in steps[1:] if _start(step) == _start(steps[0])]
        holder = None
        for step, key in _path(steps[1:]):
            if inspect.ismodule(value) and not self._is_users(value):
                return
            if step == f".{key}" and key in _UPDATES and isinstance(value, _LOGS):
                break
            holder, place = value, (*place, step)
            try:
                value = _part(holder, step, key)
            except Exception:  # It is made later, or it is not there.
                value = None
                break
        stores = [step for step in chain if step.opname in ("STORE_ATTR", "STORE_SUBSCR")]
        if stores and stores[0].argval and place[-1] != f".{stores[0].argval}":
            self.updated.add((*place, f".{stores[0].argval}"))
        elif stores or (isinstance(value, _LOGS) and any(s.argval in _UPDATES for s in chain)):
            self.updated.add(place)
        elif holder is not None and inspect.isroutine(value) and not self._is_users(value):
            self._keep(place[:-1], holder)  # A library's method, such as `get`, may read it all.
        else:
            self._keep(place, value)

    def _is_new(self, value: Any, owner: Any = None) -> bool:
        key = id(value), id(owner)
        is_new = key not in self._seen
        self._seen[key] = value, owner
        return is_new

    def _is_users(self, value: Any) -> bool:
        if _package_of(value) in self._own:
            return True
        with suppress(TypeError, OSError):
            return not inspect.getfile(value).startswith(_LIBRARIES)
        return False


def differences(old: Mapping[Place, str], new: Mapping[Place, str]) -> list[Place]:
    return [place for place in {**old, **new} if old.get(place) != new.get(place)]


def _package_of(value: Any) -> str:
    if inspect.isfunction(value):  # Its `__module__` may be that of a function that it wraps.
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _text(value: Any) -> str | None:
    """None unless it is a plain value, an array, or a collection of plain values."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        return repr(value.item()) if value.numel() == 1 else f"an array {digest_tensors(value)[:8]}"
    if isinstance(value, list | tuple | Set) and all(isinstance(item, _PLAIN) for item in value):
        items = [str(_text(item)) for item in value]
        text = f"[{', '.join(sorted(items) if isinstance(value, Set) else items)}]"
    elif isinstance(value, _PLAIN):
        text = repr(value)
    else:
        return None
    return text if len(text) <= 100 else f"{text[:80]} ... {digest(text)[:8]}"


def _bodies(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """The instructions of a function, and those of each function and comprehension in it."""
    yield [
        step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "COPY")
    ]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bodies(constant)


def _path(steps: list[dis.Instruction]) -> Iterator[tuple[str, Any]]:
    """The attributes and constant keys that these instructions begin by looking up."""
    rest = iter(steps)
    for step in rest:
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield f".{step.argval}", step.argval
            continue
        after = next(rest, step)
        is_key = after.opname.endswith("_SUBSCR") or after.argrepr == "[]"
        if step.opname not in _CONSTANTS or not is_key:
            return
        yield f"[{step.argval!r}]", step.argval


def _part(holder: Any, step: str, key: Any) -> Any:
    if step.startswith("."):
        return getattr(holder, key)
    return holder.get(key) if isinstance(holder, Mapping) else holder[key]


def _start(step: dis.Instruction) -> Any:
    return step.positions and (step.positions.lineno, step.positions.col_offset)

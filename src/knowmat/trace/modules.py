"""Which module is running. `nn.Module._call_impl` is wrapped while any thread records or edits.

Hooks would not do. Global ones miss keyword arguments and what the user's own hooks return, and
a module's own cannot be set on a model behind a lambda. Setting `__call__` would visit every
subclass's slots, which takes milliseconds.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, ClassVar, Protocol, TypeVar

from torch import nn

from knowmat.core.interrupts import undone
from knowmat.core.outputs import Wrapper
from knowmat.core.pytorch import outside_own_modes

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """One call of a module. `root` is the outermost module that was running at the time."""

    module: nn.Module
    root: nn.Module
    parent: "ModuleCall | None"


class Watcher(Protocol):
    def entering(self, call: ModuleCall, arguments: tuple[Any, ...]) -> None: ...
    def leaving(self, call: ModuleCall, output: Any) -> Any:
        """Returns what the module's caller is to get."""


Editor = Callable[..., Any]
"""`editor(module, forward, *args, **kwargs)` runs in the place of `forward(*args, **kwargs)`."""


class _Thread(threading.local):
    watch: "Watch | None" = None
    call: ModuleCall | None = None
    editors: tuple[Editor, ...] = ()


class _Wrapping:
    lock = threading.RLock()
    watches: ClassVar[set[object]] = set()
    original: Callable[..., Any] = nn.Module._call_impl


_thread = _Thread()


def running() -> ModuleCall | None:
    """The innermost module call of the pass that this thread is recording."""
    return _thread.call


def users_frames() -> Iterator[FrameType]:
    """The stack from here up to the innermost module call, or else up to the model's own call."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code not in _MARKERS:
        yield frame
        frame = frame.f_back


def call_model(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the model. This frame marks where the user's code starts."""
    if _thread.watch is not None:
        _thread.watch.arguments.append((args, kwargs))
    return model(*args, **kwargs)


class Watch:
    """Tells `watcher` of every module call in this thread, from `start` to `stop`.

    Attributes:
        hooks: whether the modules' hooks run.
        arguments: what the model was called with.
    """

    def __init__(self, watcher: Watcher, hooks: bool) -> None:
        self.watcher, self.hooks = watcher, hooks
        self.arguments: list[Any] = []
        self._before = _thread.watch, _thread.call

    def start(self) -> None:
        _thread.watch, _thread.call = self, None
        _wrap(self)

    def stop(self) -> None:
        """It may be called again, and after a `start` or a `stop` that was cut short."""
        _thread.watch, _thread.call = self._before
        _unwrap(self)


def with_editor(editor: Editor, work: Callable[[], T]) -> T:
    """`work()`, with every module call in this thread going through `editor`."""
    before, user = _thread.editors, object()

    def start() -> T:
        _thread.editors = (editor, *before)
        _wrap(user)
        return work()

    def stop() -> None:
        _thread.editors = before
        _unwrap(user)

    return undone(start, stop)


def unwatched(work: Callable[[], T]) -> T:
    """`work()`, out of the sight of a recording or an edit that is under way."""
    before = dict(vars(_thread))

    def start() -> T:
        vars(_thread).clear()
        with outside_own_modes():
            return work()

    return undone(start, lambda: vars(_thread).update(before))


def _wrap(user: object) -> None:
    with _Wrapping.lock:
        if not _Wrapping.watches and nn.Module._call_impl is not _watched_call:
            _Wrapping.original = nn.Module._call_impl
        _Wrapping.watches.add(user)
        nn.Module._call_impl = _watched_call  # type: ignore[method-assign, assignment]


def _unwrap(user: object) -> None:
    with suppress(RuntimeError):  # A call that was cut short may have left it held.
        _Wrapping.lock.release()
    with _Wrapping.lock:
        if _Wrapping.watches == {user}:
            nn.Module._call_impl = _Wrapping.original  # type: ignore[method-assign]
        _Wrapping.watches.discard(user)


def _watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    watch, parent = _thread.watch, _thread.call
    has_hooks = watch is None or watch.hooks
    forward = partial(_Wrapping.original, module) if has_hooks else module.forward
    for editor in _thread.editors:
        forward = partial(editor, module, forward)
    if watch is None:
        return forward(*args, **kwargs)
    root = _outermost(module) if parent is None else parent.root
    call = _thread.call = ModuleCall(module, root, parent)
    try:
        watch.watcher.entering(call, (*args, *kwargs.values()))
        return watch.watcher.leaving(call, forward(*args, **kwargs))
    finally:
        _thread.call = parent


def _outermost(module: nn.Module) -> nn.Module:
    """The module itself, or the one whose method called it, as `model.forward_features` does."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not call_model.__code__:
        if "self" in frame.f_code.co_varnames[:1]:
            owner = frame.f_locals.get("self")
            module = owner if isinstance(owner, nn.Module) else module
        frame = frame.f_back
    return module.wrapped if isinstance(module, Wrapper) else module


_MARKERS = (call_model.__code__, _watched_call.__code__)

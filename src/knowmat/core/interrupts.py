"""Cleaning up after Ctrl-C, which can arrive anywhere.

That includes the `__enter__` and `__exit__` of a context manager, and a `finally` block, so those
alone cannot keep a promise. Here the signal is not held back. What it cut short is done again.
"""

import contextlib
import gc
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from knowmat.core import pytorch

P = ParamSpec("P")
T = TypeVar("T")

_MANAGERS = contextlib.__file__, pytorch.__file__


def leaves_as_found(function: Callable[P, T]) -> Callable[P, T]:
    """If the call is cut short, put back the settings that it had borrowed.

    For every public function that may run a model or compute rows.
    """

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        found = _Settings()
        try:
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                found.restore(error)
                raise
        except KeyboardInterrupt as error:  # It may have arrived in `restore`.
            found.restore(error)
            raise

    return guarded


def undone(work: Callable[[], T], undo: Callable[[], None]) -> T:
    """`work()`, and then `undo()` to its end. It must do no harm to call that twice."""
    try:
        try:
            return work()
        finally:
            undo()
    except BaseException:
        undo()
        raise


class _Settings:
    def __init__(self) -> None:
        self._pytorch = pytorch.Settings()
        self._random = torch.default_generator.get_state()
        self._collects, self._filters = gc.isenabled(), warnings.filters
        self._handling = sys.exception()

    def restore(self, error: BaseException) -> None:
        """If cleaning up after Ctrl-C is what failed, this raises the Ctrl-C in its place."""
        errors = [error]
        while (earlier := errors[-1].__context__) is not None and earlier is not self._handling:
            errors.append(earlier)
        for each in errors:
            _drop_managers(each)
        self._pytorch.restore()
        if self._collects:
            gc.enable()
        # An ordinary error must not rewind the random numbers of other threads.
        if stops := [each for each in errors if isinstance(each, KeyboardInterrupt)]:
            torch.default_generator.set_state(self._random)
            warnings.filters = self._filters
            if isinstance(error, Exception):
                raise stops[0] from None


def _drop_managers(error: BaseException) -> None:
    """A half-run context manager undoes its work when it dies, so it must not die later."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        if code.co_name in ("__enter__", "__exit__") or code.co_filename in _MANAGERS:
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
                len(frame.f_locals)  # Empties the copy that a debugger makes before Python 3.13.

"""Compiles a kernel, and runs it on as many threads as PyTorch is set to use."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from numba import njit
from numba.core.caching import FunctionCache

_PIECES_A_THREAD = 24
# Waking a thread takes as long as this many multiply-adds.
_WORTH_SHARING = 3e6
_DISK_FAULTS = OSError, EOFError, UnpicklingError


class _Cache(FunctionCache):
    """Numba's cache, but a full or failing disk, or a file cut short, only costs compiling."""

    def load_overload(self, *args: Any) -> Any:
        with suppress(*_DISK_FAULTS):
            return super().load_overload(*args)

    def save_overload(self, *args: Any) -> None:
        try:
            super().save_overload(*args)
        except _DISK_FAULTS:
            # The index is written first, and could name the code of an older version.
            with suppress(OSError):
                os.unlink(self._cache_file._index_path)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, without the interpreter lock, and cache on disk where possible."""
    compiled: Any = njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})(
        function
    )
    with suppress(RuntimeError, OSError):  # No folder can be written to.
        compiled._cache = _Cache(function)
    return compiled


def aligned(count: int) -> np.ndarray:
    """Floats that start on a cache line, from NumPy, which asks for huge pages."""
    raw = np.empty(count + 16, np.float32)
    skip = (-raw.ctypes.data % 64) // 4
    return raw[skip : skip + count]


def touch(rows: torch.Tensor) -> None:
    """Have the system supply the pages of rows that are yet to be written, each thread its own.

    Threads that share out columns all reach a new page together, and each would clear it.
    """
    rows[..., :: mmap.PAGESIZE // rows.element_size()].zero_()


class Threads(ThreadPoolExecutor):
    """A pool for one contraction, so that no thread outlives a call or meets a fork."""

    def __init__(self) -> None:
        self._count = torch.get_num_threads()
        super().__init__(max(1, self._count - 1), "knowmat")

    def run(self, kernel: Callable[..., None], work: float, *args: Any) -> None:
        """Call `kernel(counter, pieces, *args)`, which takes pieces until none is left."""
        count = max(1, min(self._count, int(work / _WORTH_SHARING)))
        counter = np.zeros(1, np.int64)
        args = (counter.ctypes.data, 1 if count == 1 else count * _PIECES_A_THREAD, *args)
        others: list[Future[None]] = [Future() for _ in range(count - 1)]
        try:
            for other in others:
                self.submit(_help, other, kernel, args)
            kernel(*args)
        finally:
            # The kernel has bare addresses, so none may start or go on once this call has ended.
            started = wait([other for other in others if not other.cancel()]).done
        for other in started:
            other.result()


def _help(future: Future[None], kernel: Callable[..., None], args: tuple[Any, ...]) -> None:
    """Ctrl-C in `submit` would lose the pool's own future, so the caller brings one."""
    if future.set_running_or_notify_cancel():
        try:
            kernel(*args)
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

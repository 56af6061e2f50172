"""How much memory is free, and large allocations that refuse at once when it is not enough."""

import ctypes
import gc
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psutil
import torch
from torch import Tensor

from knowmat.core.errors import TooLarge
from knowmat.core.limits import own_share

_SMALL = 1 << 22


def readable(size: float) -> str:
    """A number of bytes as people write it."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def free_memory(device: torch.device) -> int:
    """Bytes that this process can allocate on `device`, within a container's or a job's limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return own_share(psutil.virtual_memory().available)


def return_freed_memory() -> None:
    """glibc keeps the holes that freed tensors leave, and they would count against a bound."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@torch.inference_mode(False)
def allocate(shape: tuple[int, ...], like: Tensor, ways_out: str) -> Tensor:
    """An uninitialised result with the dtype and device of `like`, or `TooLarge`."""
    size = math.prod(shape) * like.element_size()
    if size >= _SMALL and size > (free := free_memory(like.device)):
        raise TooLarge(
            f"A result of {' × '.join(f'{n:,}' for n in shape)} needs {readable(size)}, and "
            f"{readable(free)} of memory is free. {ways_out}"
        )
    if size < _SMALL or like.device.type != "cpu":
        return like.new_empty(shape)
    # NumPy asks Linux for huge pages and PyTorch does not; first writes are several times faster.
    return torch.from_numpy(np.empty(shape, like.new_empty(0).numpy().dtype))


@contextmanager
def without_collections() -> Iterator[None]:
    """A tape is many small objects, and each collection that they set off visits the whole heap."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()

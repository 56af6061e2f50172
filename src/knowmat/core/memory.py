"""How much memory is free, and large allocations that refuse at once when it is not enough."""

import ctypes
import math
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from knowmat.core.errors import TooLarge

_SMALL = 1 << 22


def readable(size: float) -> str:
    """A number of bytes as people write it."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def free_memory(device: torch.device) -> int:
    """Bytes that can be allocated on `device`, within a container's or a SLURM job's limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    limit = _job_limit()
    return free if limit is None else max(0, min(free, limit - psutil.Process().memory_info().rss))


def _job_limit() -> int | None:
    limits = []
    if (megabytes := os.environ.get("SLURM_MEM_PER_NODE", "")).isdigit() and int(megabytes):
        limits.append(int(megabytes) << 20)
    try:
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":/")[2])
        for folder in (group, *group.parents):
            file = "/sys/fs/cgroup" / folder / "memory.max"
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    except OSError:
        pass
    return min(limits, default=None)


def return_freed_memory() -> None:
    """glibc keeps the holes that freed tensors leave, and they would count against a bound."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@torch.inference_mode(False)
def allocate(shape: tuple[int, ...], like: Tensor, ways_out: str) -> Tensor:
    """An uninitialised result with the dtype and device of `like`, or `TooLarge`."""
    size = math.prod(shape) * like.element_size()
    if size < _SMALL:
        return like.new_empty(shape)
    if size > (free := free_memory(like.device)):
        raise TooLarge(
            f"A result of {' × '.join(f'{n:,}' for n in shape)} needs {readable(size)}, and "
            f"{readable(free)} of memory is free. {ways_out}"
        )
    if like.device.type != "cpu":
        return like.new_empty(shape)
    # NumPy asks Linux for huge pages and PyTorch does not; first writes are several times faster.
    return torch.from_numpy(np.empty(shape, like.new_empty(0).numpy().dtype))

"""Seconds and peak memory of one call."""

import gc
import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from knowmat.core.memory import return_freed_memory


@dataclass(frozen=True)
class Reading:
    """`peak` is in bytes, above what was in use before the call and above its result."""

    seconds: float
    peak: float


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(call: Callable[[], object], device: torch.device, trim: bool = False) -> Reading:
    """With `trim`, freed memory first goes back to the system, so the peak hides nothing."""
    gc.collect()
    cuda, linux = device.type == "cuda", sys.platform == "linux"
    if cuda:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    elif linux:
        if trim:
            return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")
        before = _status("VmRSS")
    start = time.perf_counter()
    result = call()
    if cuda:
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - start
    if not (cuda or linux):
        return Reading(seconds, math.nan)
    peak = torch.cuda.max_memory_allocated(device) if cuda else _status("VmHWM")
    return Reading(seconds, max(0, peak - before - getattr(result, "nbytes", 0)))


def product_peak(device: torch.device) -> float:
    """Multiply-adds a second in a large float32 matrix product, by the best library here."""
    size = 8192 if device.type == "cuda" else 2048
    a = torch.randn(size, size, device=device)
    products = [lambda: a @ a]
    if device.type == "cpu":
        image, kernel = a.view(1, size, 1, size).permute(0, 3, 1, 2), a.view(size, size, 1, 1)
        products += [lambda: torch.conv2d(image, kernel), lambda: np.matmul(a.numpy(), a.numpy())]
    return size**3 / min(measure(call, device).seconds for call in products for _ in range(4))


def run_parts(*functions: Callable[[], None]) -> None:
    """Run the functions that the command line names, or all of them."""
    parts = {function.__name__: function for function in functions}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"No part {unknown.pop()}; choose from {' '.join(parts)}.")
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()

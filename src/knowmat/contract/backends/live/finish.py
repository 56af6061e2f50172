"""Kernels for the last two passes over a result: multiplying out a cut, and the check's sums."""

import numpy as np
import torch
import torch.nn.functional as F
from numba import int64
from torch import Tensor

from knowmat.contract.backends.live.kernels import Array, Place
from knowmat.contract.backends.live.threads import Threads, kernel, touch
from knowmat.contract.backends.live.tile import STRIP, UNITS, dense_tile, floats, keep, take

# The columns that all rows are made from in turn. They must stay in the second cache.
_COPY_BYTES = 600_000


def expand_in_place(head: Tensor, out: Tensor) -> None:
    """out = head @ out[:k], for a head of shape (rows, k)."""
    rows, depth = head.shape
    strips = out.shape[1] // STRIP
    panels = F.pad(head, (0, 0, 0, -rows % UNITS)).view(-1, UNITS, depth).mT.contiguous()
    touch(out[depth:])
    with Threads() as threads:
        place = out.data_ptr(), 4 * out.stride(0)
        threads.run(_expand, head.numel() * out.shape[1], panels.numpy(), rows, strips, *place)
    rest = out[:, strips * STRIP :]
    rest.copy_(head @ rest[:depth])


@kernel
def _expand(
    counter: int, pieces: int, panels: Array, rows: int, strips: int, out: int, row_bytes: int
) -> None:
    depth = panels.shape[1]
    strip_bytes, panel_bytes = 4 * STRIP * depth, 4 * UNITS * depth
    most = max(1, _COPY_BYTES // strip_bytes)
    scratch = np.empty(most * depth * STRIP + 16, np.float32)
    copy = (int64(scratch.ctypes.data) + 63) // 64 * 64
    piece = take(counter)
    while piece < pieces:
        stop = strips * (piece + 1) // pieces
        for first in range(strips * piece // pieces, stop, most):
            count, corner = min(most, stop - first), out + 4 * STRIP * first
            for k in range(depth):
                for strip in range(count):
                    source = floats(corner + k * row_bytes + 4 * STRIP * strip)
                    target = floats(copy + strip * strip_bytes + 4 * STRIP * k)
                    for j in range(STRIP):
                        target[j] = source[j]
            for panel in range(len(panels)):
                for strip in range(count):
                    dense_tile(
                        min(UNITS, rows - UNITS * panel),
                        depth,
                        copy + strip * strip_bytes,
                        int64(panels.ctypes.data) + panel * panel_bytes,
                        corner + UNITS * panel * row_bytes + 4 * STRIP * strip,
                        row_bytes,
                    )
        piece = take(counter)
    keep(scratch)


def measure_and_scale(rows: Tensor, x: Tensor, probe: Tensor, scale: Tensor | None) -> Tensor:
    """Σ J·x, Σ|J·x|, Σ J·probe and Σ|J·probe|, as (4, samples, rows); then J is scaled in place."""
    sums = torch.empty(4, *rows.shape[:2], dtype=torch.float32)
    vectors = (v.contiguous().numpy() for v in (x, probe, x[:0] if scale is None else scale))
    with Threads() as threads:
        place = rows.data_ptr(), 4 * rows.stride(0), 4 * rows.stride(1)
        threads.run(_measure, 20 * rows.numel(), sums.numpy(), *vectors, place)
    return sums


@kernel
def _measure(
    counter: int, pieces: int, sums: Array, x: Array, probe: Array, scale: Array, place: Place
) -> None:
    rows, sample_bytes, row_bytes = place
    count, size = sums.shape[2], x.shape[1]
    total = sums.shape[1] * count
    piece = take(counter)
    while piece < pieces:
        for number in range(total * piece // pieces, total * (piece + 1) // pieces):
            sample, row = number // count, number % count
            dot = dot_abs = probed = probed_abs = np.float64(0)
            # Short runs are summed in float32 lanes, and the runs in float64.
            for first in range(0, size, 1024):
                length, offset = min(1024, size - first), 4 * (sample * size + first)
                entries = floats(rows + sample * sample_bytes + row * row_bytes + 4 * first)
                xs = floats(int64(x.ctypes.data) + offset)
                probes = floats(int64(probe.ctypes.data) + offset)
                run = run_abs = probe_run = probe_run_abs = np.float32(0)
                for j in range(length):
                    term, probe_term = entries[j] * xs[j], entries[j] * probes[j]
                    run, probe_run = run + term, probe_run + probe_term
                    run_abs, probe_run_abs = run_abs + abs(term), probe_run_abs + abs(probe_term)
                dot, dot_abs = dot + run, dot_abs + run_abs
                probed, probed_abs = probed + probe_run, probed_abs + probe_run_abs
                if len(scale):
                    scales = floats(int64(scale.ctypes.data) + offset)
                    for j in range(length):
                        entries[j] *= scales[j]
            sums[0, sample, row], sums[1, sample, row] = dot, dot_abs
            sums[2, sample, row], sums[3, sample, row] = probed, probed_abs
        piece = take(counter)

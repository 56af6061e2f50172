"""The compiled loops that run for each block of rows.

Each takes the address of a shared counter and a number of pieces, and works through pieces of its
range until none is left. `arena` is the address of lines of `width` floats; line 0 is zeros.
Vector lanes run across rows: lanes across channels gain too little on few rows for a second kernel.
"""

import numpy as np
from numba import uint64

from knowmat.contract.backends.live.threads import kernel
from knowmat.contract.backends.live.tile import floats, take
from knowmat.contract.live_plan.steps import Array

Destination = tuple[int, int, int, Array]  # The arena, its width, a step's first line and scales.
Place = tuple[int, int, int]  # A result's address, and the bytes between its samples and its rows.


@kernel
def sums(
    counter: int, pieces: int, where: Destination, starts: Array, lines: Array, factors: Array
) -> None:
    """Each unit is a weighted sum of one or more lines."""
    arena, width, first_line, scales = where
    count = len(starts) - 1
    piece = take(counter)
    while piece < pieces:
        for unit in range(count * piece // pieces, count * (piece + 1) // pieces):
            target = floats(arena + 4 * width * (first_line + unit))
            scale = scales[unit] if len(scales) else np.float32(1)
            for k in range(starts[unit], starts[unit + 1]):
                source = floats(arena + 4 * width * lines[k])
                factor = scale * factors[k] if len(factors) else scale
                if k == starts[unit]:
                    for r in range(width):
                        target[r] = factor * source[r]
                else:
                    for r in range(width):
                        target[r] += factor * source[r]
        piece = take(counter)


@kernel
def emit(
    counter: int, pieces: int, arena: int, width: int, lines: Array, rows: int, place: Place
) -> None:
    """out[sample, row, j] = arena[lines[sample, j], row]: a transposition, block by block."""
    out, sample_bytes, row_bytes = place
    samples, size = lines.shape
    blocks = (size + 63) // 64
    values = floats(arena)
    offsets = np.empty(64, np.int64)
    piece = take(counter)
    while piece < pieces:
        total = samples * blocks
        for block in range(total * piece // pieces, total * (piece + 1) // pieces):
            sample, first = block // blocks, block % blocks * 64
            count = min(64, size - first)
            for j in range(count):
                offsets[j] = lines[sample, first + j] * width
            for row in range(rows):
                target = floats(out + sample * sample_bytes + row * row_bytes + 4 * first)
                for j in range(count):
                    target[j] = values[offsets[uint64(j)] + row]
        piece = take(counter)

"""The compiled loops that run for each block of rows.

Each takes the address of a shared counter and a number of pieces, and works through pieces of its
range until none is left. `arena` is the address of lines of `width` floats; line 0 is zeros.
Vector lanes run across rows: lanes across channels gain too little on few rows for a second kernel.
"""

import numpy as np
from numba import int64, uint64

from knowmat.contract.backends.live.threads import kernel
from knowmat.contract.backends.live.tile import LANES, STRIPS, UNITS, floats, take, tile
from knowmat.contract.live_plan.steps import Array, Units

Destination = tuple[int, int, int, Array]  # The arena, its width, a step's first line and scales.
Place = tuple[int, int, int]  # A result's address, and the bytes between its samples and its rows.

# Sources for one pass of the tile. Narrow tiles sweep them often, so they must fit the first cache.
_DEPTH = 128 if LANES == 16 else 64


@kernel
def stencil(
    counter: int,
    pieces: int,
    where: Destination,
    targets: Units,
    sources: Units,
    taps: Array,
    source_positions: int,
    batch: int,
    weights: Array,
) -> None:
    """Each unit gathers from the live units in its cell's taps; see `StencilStep`."""
    arena, width, first_line, scales = where
    starts, channels, addends = targets
    source_starts, source_channels, source_lines = sources
    positions, tap_count = taps.shape
    line_bytes, row_bytes = 4 * width, 4 * weights.shape[2]
    pairs = np.empty(2 * tap_count * weights.shape[1], np.int64)
    lines = np.empty(UNITS, np.int64)
    ones = np.ones(UNITS, np.float32)
    piece = take(counter)
    while piece < pieces:
        unit, stop = len(channels) * piece // pieces, len(channels) * (piece + 1) // pieces
        cell, above = 0, len(starts) - 1
        while above - cell > 1:
            middle = (cell + above) // 2
            cell, above = (middle, above) if starts[middle] <= unit else (cell, middle)
        while unit < stop:
            while starts[cell + 1] <= unit:
                cell += 1
            count = min(starts[cell + 1], stop) - unit
            outer = cell // positions
            depth = 0  # The next cell's sources are not prefetched: that slows small networks.
            for tap in range(tap_count):
                position = taps[cell - outer * positions, tap]
                if position < 0:
                    continue
                source = outer * source_positions + position
                slab = (outer // batch * tap_count + tap) * weights.shape[1]
                for k in range(source_starts[source], source_starts[source + 1]):
                    pairs[uint64(2 * depth)] = source_lines[uint64(k)] * line_bytes
                    pairs[uint64(2 * depth + 1)] = (slab + source_channels[uint64(k)]) * row_bytes
                    depth += 1
            # Tiles and passes of even size: a last, small one would waste registers.
            tiles, passes = (count + UNITS - 1) // UNITS, max(1, (depth + _DEPTH - 1) // _DEPTH)
            fewest, larger_tiles = count // tiles, count % tiles
            step = (depth + passes - 1) // passes
            for number in range(passes):
                k, first = number * step, unit
                for t in range(tiles):
                    units = fewest + 1 if t < larger_tiles else fewest
                    target = arena + (first_line + first) * line_bytes
                    scale = int64(ones.ctypes.data)
                    if len(scales) and number == passes - 1:
                        scale = int64(scales.ctypes.data) + 4 * first
                    strip = STRIPS[units]
                    for column in range(0, width, strip):
                        for u in range(units):
                            line = first_line + first + u
                            if number == 0:
                                line = addends[uint64(first + u)] if len(addends) else 0
                            lines[uint64(u)] = arena + line * line_bytes + 4 * column
                        tile(
                            units,
                            min(strip, width - column) // LANES,
                            min(step, depth - k),
                            int64(pairs.ctypes.data) + 16 * k,
                            arena + 4 * column,
                            int64(weights.ctypes.data),
                            int64(channels.ctypes.data) + 4 * first,
                            int64(lines.ctypes.data),
                            scale,
                            target + 4 * column,
                            line_bytes,
                        )
                    first += units
            unit += count
        piece = take(counter)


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

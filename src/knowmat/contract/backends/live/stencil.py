"""The compiled loop of a `StencilStep`. It is called as those of `kernels.py` are.

A cell's units are cut into *tiles*, and its sources into *passes*; each tile makes each pass.
Meanwhile the tiles fetch the lines of the next cell.
"""

import numpy as np
from numba import int64, njit, uint64

from knowmat.contract.backends.live.kernels import Destination
from knowmat.contract.backends.live.threads import kernel
from knowmat.contract.backends.live.tile import GRAIN, LANES, STRIP, STRIPS, UNITS, keep, take, tile
from knowmat.contract.live_plan.steps import Array, Units

# The sources of one pass. Each tile reads them and their weights, so both must fit the first cache.
_DEPTH = 64
# A step that writes more would leave no cache with its lines, so it need not read them in first.
_BYPASS_BYTES = 1 << 25
# A cell of fewer multiply-adds is over before it has repaid looking at the next.
_WORTH_FETCHING = 1 << 15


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
    """Each unit gathers from the live units in its cell's taps."""
    arena, width, first_line, scales = where
    starts, channels, addends = targets
    source_starts, source_channels, source_lines = sources
    positions, tap_count = taps.shape
    line_bytes, row_bytes = 4 * width, 4 * weights.shape[2]
    is_large = STRIP >= GRAIN and len(channels) * line_bytes > _BYPASS_BYTES
    # With 16 registers, a tile of half the units and twice the rows needs fewer loads.
    most = UNITS // 2 if LANES == 8 and width > STRIP else UNITS
    pairs = np.empty(2 * tap_count * weights.shape[1], np.int64)
    no_lines, own_lines = np.zeros(UNITS, np.int32), np.arange(UNITS, dtype=np.int32)
    wanted = np.empty((tap_count + 2, 2), np.int64)  # Ranges of lines that the next cell needs.
    last_reader = np.full(source_positions, -1, np.int64)
    piece = take(counter)
    while piece < pieces:
        unit, stop = len(channels) * piece // pieces, len(channels) * (piece + 1) // pieces
        cell, above = 0, len(starts) - 1
        while above - cell > 1:
            middle = (cell + above) // 2
            cell, above = (middle, above) if starts[middle] <= unit else (cell, middle)
        while unit < stop:
            count = min(starts[cell + 1], stop) - unit
            outer, depth = cell // positions, 0
            for tap in range(tap_count):
                position = taps[cell - outer * positions, tap]
                if position < 0:
                    continue
                last_reader[position] = cell
                source = outer * source_positions + position
                slab = (outer // batch * tap_count + tap) * weights.shape[1]
                for k in range(source_starts[source], source_starts[source + 1]):
                    pairs[uint64(2 * depth)] = source_lines[uint64(k)] * line_bytes
                    pairs[uint64(2 * depth + 1)] = (slab + source_channels[uint64(k)]) * row_bytes
                    depth += 1
            # Tiles and passes of even size: a last, small one would waste registers.
            tiles, passes = (count + most - 1) // most, max(1, (depth + _DEPTH - 1) // _DEPTH)
            fewest, larger_tiles = count // tiles, count % tiles
            step = (depth + passes - 1) // passes
            bypass = int64(is_large and passes == 1)

            previous, wants = cell, 0
            while unit + count < stop and starts[cell + 1] <= unit + count:
                cell += 1
            if cell != previous and count * depth * width >= _WORTH_FETCHING:
                outer = cell // positions
                for tap in range(tap_count):
                    position = taps[cell - outer * positions, tap]
                    if position >= 0 and last_reader[position] != previous:
                        source = outer * source_positions + position
                        wants += _span(source_starts, source_lines, source, wanted, wants)
                if len(addends):
                    wants += _span(starts, addends, cell, wanted, wants)
                if not bypass:
                    wanted[wants, 0] = first_line + starts[cell]
                    wanted[wants, 1] = first_line + starts[cell + 1]
                    wants += 1

            fetched = ahead = ahead_end = 0
            for number in range(passes):
                k, first = number * step, unit
                length, own_pairs = min(step, depth - k), int64(pairs.ctypes.data) + 16 * k
                for t in range(tiles):
                    units = fewest + 1 if t < larger_tiles else fewest
                    target, scale = arena + (first_line + first) * line_bytes, 0
                    if len(scales) and number == passes - 1:
                        scale = int64(scales.ctypes.data) + 4 * first
                    base, added = target, int64(own_lines.ctypes.data)
                    if number == 0:
                        base, added = arena, int64(no_lines.ctypes.data)
                        if len(addends):
                            added = int64(addends.ctypes.data) + 4 * first
                    columns = int64(weights.ctypes.data), int64(channels.ctypes.data) + 4 * first
                    for shift in range(0, line_bytes, 4 * STRIPS[units]):
                        if ahead >= ahead_end and fetched < wants:
                            ahead = arena + wanted[fetched, 0] * line_bytes
                            ahead_end = arena + wanted[fetched, 1] * line_bytes
                            fetched += 1
                        tile(
                            units,
                            min(STRIPS[units], width - shift // 4) // LANES,
                            (length, own_pairs, arena + shift, columns[0], columns[1]),
                            (base + shift, added, scale, target + shift, line_bytes, bypass),
                            ahead if ahead < ahead_end else own_pairs,
                        )
                        ahead += 64 * length
                    first += units
            unit += count
        piece = take(counter)
    keep((pairs, no_lines, own_lines))


# Counting references to the arrays would take longer than the work.
@njit(_nrt=False)  # type: ignore[call-overload]
def _span(starts: Array, lines: Array, cell: int, spans: Array, place: int) -> int:
    """Put the range of a cell's non-zero lines in `spans`, and return 1; or 0 if they lie apart."""
    first, end = starts[cell], starts[cell + 1]
    while first < end and lines[first] == 0:
        first += 1
    while first < end and lines[end - 1] == 0:
        end -= 1
    if first == end or not 0 <= lines[end - 1] - lines[first] < 4 * (end - first):
        return 0
    spans[place, 0], spans[place, 1] = lines[first], lines[end - 1] + 1
    return 1

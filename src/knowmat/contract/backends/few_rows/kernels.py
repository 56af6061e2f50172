"""The compiled loops over sheets. Each takes pieces of its range until none is left."""

import numpy as np
from numba import int64, uint32, uint64

from knowmat.contract.backends.few_rows import vectors as v
from knowmat.contract.backends.few_rows.sheet import CHUNK, Memory
from knowmat.contract.backends.few_rows.vectors import BYTES, FLOATS, SUMS, TILE_ROWS
from knowmat.contract.backends.live.threads import kernel
from knowmat.contract.backends.live.tile import floats, keep, take
from knowmat.contract.live_plan.steps import Array

# The packed weights that a thread works on have to stay in its second cache.
_PANEL_BYTES = 300_000


@kernel
def blend(
    counter: int,
    pieces: int,
    out: Memory,
    source: int,
    addend: int,
    gain: Array,
    mask: Array,
    is_by_cell: bool,
    factor: Array,
    bits: Array,
    totals: Array,
) -> None:
    """out = source · gain · mask · factor + addend, for sheets of one shape.

    `gain` is by channel. `mask` and `factor` are (images, channels, positions) or empty, but a
    mask that `is_by_cell` has its channels last. `addend` may be 0. `bits` gets the non-zero units,
    and `totals` the sums of each chunk of cells.
    """
    images, chunks = totals.shape[:2]
    width, cell_bytes = len(gain), out.rows * out.row_bytes
    scales = np.zeros((CHUNK, width), np.float32)
    piece = take(counter)
    while piece < pieces:
        total = images * chunks
        for number in range(total * piece // pieces, total * (piece + 1) // pieces):
            image, first = number // chunks, number % chunks * CHUNK
            count = min(CHUNK, out.positions - first)
            for p in range(count if is_by_cell else 0):
                on, line = mask[image, uint64(first + p)], scales[p]
                for c in range(out.channels):
                    line[c] = gain[c] * np.float32(on[c])
            for c in range(0 if is_by_cell else out.channels):
                scale = gain[c]
                if len(mask):
                    for p in range(count):
                        scales[p, c] = scale * np.float32(mask[image, c, uint64(first + p)])
                elif len(factor):
                    for p in range(count):
                        scales[p, c] = scale * factor[image, c, uint64(first + p)]
                else:
                    for p in range(count):
                        scales[p, c] = scale
            sums = int64(totals.ctypes.data) + 4 * number * out.rows * width
            for p in range(count):
                cell = image * out.positions + first + p
                for block in range(width // FLOATS):
                    times = v.load(int64(scales.ctypes.data) + 4 * p * width + BYTES * block)
                    seen = v.zero()
                    for row in range(out.rows):
                        offset = cell * cell_bytes + row * out.row_bytes + BYTES * block
                        plus = v.load(addend + offset) if addend else v.zero()
                        value = v.multiply_add(v.load(source + offset), times, plus)
                        v.store(out.address + offset, value)
                        seen = v.either(seen, value)
                        place = sums + 4 * row * width + BYTES * block
                        v.store(place, v.add(v.load(place), value))
                    bits[cell, block] = v.nonzero_bits(seen)
        piece = take(counter)
    keep(scales)


@kernel
def convolve(
    counter: int,
    pieces: int,
    out: Memory,
    addend: int,
    source: Memory,
    bits: Array,
    line_taps: Array,
    column_taps: Array,
    source_columns: int,
    weights: Array,
    gain: Array,
) -> None:
    """Each cell of `out` gathers from the units of `source` that are in its taps and in `bits`.

    `weights` is (source channels, out channels, taps), and `addend` a sheet like `out`, or 0.
    """
    depth, _, tap_count = weights.shape
    sweeps = (out.rows + TILE_ROWS - 1) // TILE_ROWS
    tile_rows, blocks = (out.rows + sweeps - 1) // sweeps, (out.channels + FLOATS - 1) // FLOATS
    vectors, block_bytes = 4, tap_count * depth * BYTES
    while vectors > 1 and (
        vectors * tile_rows > SUMS or blocks % vectors or vectors * block_bytes > 2 * _PANEL_BYTES
    ):
        vectors //= 2
    strips, strip_bytes = blocks // vectors, vectors * block_bytes
    panel_strips = max(1, min(strips, _PANEL_BYTES // strip_bytes))
    panels = (strips + panel_strips - 1) // panel_strips
    cells, columns = out.images * out.positions, len(column_taps)
    # Each thread packs the panels that it meets, so many panels are better not shared.
    ranges = max(1, min(cells // 32, pieces // (panels * panels)))

    scratch = np.empty((panel_strips * strip_bytes + 5 * BYTES) // 4, np.float32)
    scratch[: 5 * FLOATS] = 0
    zeros = (int64(scratch.ctypes.data) + BYTES - 1) // BYTES * BYTES
    packed, in_scratch = zeros + 4 * BYTES, -1
    groups = np.empty(3 * tap_count * bits.shape[1], np.int64)
    piece = take(counter)
    while piece < panels * ranges:
        panel, part = piece // ranges, piece % ranges
        first_strip = panel * panel_strips
        own_strips = min(panel_strips, strips - first_strip)
        if in_scratch != panel:
            _pack(weights, gain, first_strip, own_strips, vectors * FLOATS, packed)
            in_scratch = panel
        first_cell = cells * part // ranges
        image, line = first_cell // out.positions, first_cell % out.positions // columns
        column = first_cell % columns
        for cell in range(first_cell, cells * (part + 1) // ranges):
            count = 0
            for i in range(line_taps.shape[1]):
                source_line = line_taps[uint64(line), i]
                if source_line < 0:
                    continue
                for j in range(column_taps.shape[1]):
                    source_column = column_taps[uint64(column), j]
                    if source_column < 0:
                        continue
                    met = image * source.positions + source_line * source_columns + source_column
                    for word in range(bits.shape[1]):
                        live, slot = bits[uint64(met), word], uint64(3 * count)
                        groups[slot] = live
                        groups[slot + uint64(1)] = met * out.rows * source.row_bytes + 256 * word
                        groups[slot + uint64(2)] = (
                            i * column_taps.shape[1] + j
                        ) * depth + 64 * word
                        count += live != 0
            for strip in range(own_strips):
                for row in range(0, out.rows, tile_rows):
                    offset = (cell * out.rows + row) * out.row_bytes
                    offset += (first_strip + strip) * vectors * BYTES
                    v.channel_tile(
                        min(tile_rows, out.rows - row),
                        vectors,
                        count,
                        int64(groups.ctypes.data),
                        source.address + row * source.row_bytes,
                        source.row_bytes,
                        packed + strip * strip_bytes,
                        addend + offset if addend else zeros,
                        out.row_bytes if addend else 0,
                        out.address + offset,
                        out.row_bytes,
                    )
            column += 1
            if column == columns:
                column, line = 0, line + 1
                if line == len(line_taps):
                    line, image = 0, image + 1
        piece = take(counter)
    keep((scratch, groups))


@kernel
def _pack(weights: Array, gain: Array, first: int, strips: int, width: int, packed: int) -> None:
    """Write `strips` strips of `width` channels as (strips, taps, depth, width), times the gain."""
    depth, channels, tap_count = weights.shape
    depth_bytes, channel_bytes, tap_bytes = weights.strides
    for k in range(depth):
        scale = gain[k]
        for strip in range(strips):
            channel = (first + strip) * width
            count = min(width, channels - channel)
            corner = int64(weights.ctypes.data) + k * depth_bytes + channel * channel_bytes
            for tap in range(tap_count):
                for ahead in range(0, 4 * width, BYTES):
                    v.prefetch(corner + 4 * depth_bytes + 4 * width * tap + ahead)
                source = floats(corner + tap * tap_bytes)
                target = floats(packed + 4 * width * ((strip * tap_count + tap) * depth + k))
                if channel_bytes == 4:
                    for j in range(count):
                        target[j] = scale * source[j]
                else:
                    for j in range(count):
                        target[j] = scale * source[j * (channel_bytes >> 2)]
                for j in range(count, width):
                    target[j] = 0


@kernel
def move(
    counter: int, pieces: int, out: Memory, source: Memory, gain: Array, index: Array, scatter: bool
) -> None:
    """Add units of `source`, times their gain, to units of `out`. Threads share the rows.

    `index` is (images, channels, positions). It gives each unit of `source` its flat place in `out`
    if `scatter`, and otherwise each unit of `out` its place in `source`.
    """
    own, other = (source, out) if scatter else (out, source)
    positions, channels = uint32(other.positions), uint32(other.channels)
    parts = min(out.rows, (pieces + 11) // 12)
    piece = take(counter)
    while piece < parts:
        first, end = out.rows * piece // parts, out.rows * (piece + 1) // parts
        for image in range(own.images):
            for p in range(own.positions):
                cell = (image * own.positions + p) * out.rows * own.row_bytes
                for c in range(own.channels):
                    place = uint32(index[image, c, p])
                    plane = uint32(place // positions)
                    other_image = uint32(plane // channels)
                    other_c = int64(plane) - int64(other_image) * other.channels
                    other_cell = (
                        int64(place) + (int64(other_image) - int64(plane)) * other.positions
                    )
                    here = own.address + cell + 4 * c
                    there = other.address + other_cell * out.rows * other.row_bytes + 4 * other_c
                    read, write = (here, there) if scatter else (there, here)
                    scale = gain[uint64(c if scatter else other_c)]
                    for row in range(first, end):
                        value = floats(read + row * source.row_bytes)[0]
                        floats(write + row * out.row_bytes)[0] += scale * value
        piece = take(counter)

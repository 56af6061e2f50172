"""The Triton kernels. The arena is (lines, `width` rows), and each program takes `ROWS` of those.

A pointer for scales, addends or factors is read only if its flag is set.
"""
# mypy: ignore-errors

import inspect

import triton
import triton.language as tl


def _kernel(function):
    """Compile once for each tile, and not again for each number that is 1 or a multiple of 16.

    The arena and its width are always aligned, which lets its lines be read as vectors.
    """
    names = inspect.signature(function).parameters
    free = [name for name in names if name.islower() and name not in ("arena", "width")]
    return triton.jit(function, do_not_specialize=free, do_not_specialize_on_alignment=free)


@_kernel
def stencil(
    arena, width, first, scales, has_scales,
    starts, channels, addends, has_addends,
    source_starts, source_channels, source_lines,
    taps, tap_count, positions, span, batch,
    weights, depth, weight_stride, tiles,
    UNITS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One of a cell's `tiles` of live units, as a dense product with gathered operands."""
    cell, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    begin, end = tl.load(starts + cell) + tile * UNITS, tl.load(starts + cell + 1)
    if begin < end:
        unit, row = begin + tl.arange(0, UNITS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        is_unit, is_row = unit < end, (row < width)[None, :]
        channel = tl.load(channels + unit, is_unit, 0)
        added = tl.load(addends + unit, is_unit & (has_addends != 0), 0).to(tl.int64)
        total = tl.load(arena + added[:, None] * width + row[None, :], is_row, 0.0)
        image = cell // positions
        for tap in range(tap_count):
            position = tl.load(taps + (cell - image * positions) * tap_count + tap)
            if position >= 0:
                source = image * span + position
                last = tl.load(source_starts + source + 1)
                number = (image // batch * tap_count + tap).to(tl.int64)
                matrix = weights + number * depth * weight_stride
                for start in range(tl.load(source_starts + source), last, DEPTH):
                    k = start + tl.arange(0, DEPTH)
                    is_source = k < last
                    line = tl.load(source_lines + k, is_source, 0).to(tl.int64)
                    inner = tl.load(source_channels + k, is_source, 0).to(tl.int64)
                    at = inner[None, :] * weight_stride + channel[:, None]
                    w = tl.load(matrix + at, is_unit[:, None] & is_source[None, :], 0.0)
                    g = tl.load(arena + line[:, None] * width + row[None, :], is_row, 0.0)
                    total = tl.dot(w, g, total, input_precision=PRECISION)
        total *= tl.load(scales + unit, is_unit & (has_scales != 0), 1.0)[:, None]
        place = (first + unit).to(tl.int64)[:, None] * width + row[None, :]
        tl.store(arena + place, total, is_unit[:, None] & is_row)


@_kernel
def sums(
    arena, width, first, scales, has_scales, starts, lines, factors, has_factors, count,
    UNITS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each of `count` units adds up its lines, times their factors."""
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    is_unit, is_row = unit < count, (row < width)[None, :]
    begin, end = tl.load(starts + unit, is_unit, 0), tl.load(starts + unit + 1, is_unit, 0)
    total = tl.zeros((UNITS, ROWS), tl.float32)
    for step in range(tl.max(end - begin).to(tl.int32)):
        has_more = begin + step < end
        line = tl.load(lines + begin + step, has_more, 0).to(tl.int64)
        factor = tl.load(factors + begin + step, has_more & (has_factors != 0), 1.0)
        term = tl.load(arena + line[:, None] * width + row[None, :], is_row, 0.0)
        total += factor[:, None] * term
    total *= tl.load(scales + unit, is_unit & (has_scales != 0), 1.0)[:, None]
    place = (first + unit).to(tl.int64)[:, None] * width + row[None, :]
    tl.store(arena + place, total, is_unit[:, None] & is_row)


@_kernel
def emit(
    arena, width, lines, count, columns, rows, out, sample_stride: tl.int64, row_stride,
    UNITS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The transposition of `count` lines, which are `columns` for each sample."""
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    is_unit, is_row = unit < count, (row < rows)[None, :]
    line = tl.load(lines + unit, is_unit, 0).to(tl.int64)
    values = tl.load(arena + line[:, None] * width + row[None, :], is_row, 0.0)
    corner = (unit // columns).to(tl.int64) * sample_stride + unit % columns
    place = corner[:, None] + row.to(tl.int64)[None, :] * row_stride
    tl.store(out + place, values, is_unit[:, None] & is_row)


@_kernel
def expand(
    head, body, out, rows, depth, columns, row_stride,
    UNITS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The cut multiplied out: out = head @ body, for contiguous (rows, depth), (depth, columns)."""
    column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.program_id(1) * UNITS + tl.arange(0, UNITS)
    is_row, is_column = (row < rows)[:, None], (column < columns)[None, :]
    total = tl.zeros((UNITS, ROWS), tl.float32)
    for start in range(0, depth, DEPTH):
        k = (start + tl.arange(0, DEPTH)).to(tl.int64)
        left = tl.load(
            head + row.to(tl.int64)[:, None] * depth + k[None, :],
            is_row & (k < depth)[None, :],
            0.0,
        )
        right = tl.load(
            body + k[:, None] * columns + column[None, :], (k < depth)[:, None] & is_column, 0.0
        )
        total = tl.dot(left, right, total, input_precision=PRECISION)
    place = row.to(tl.int64)[:, None] * row_stride + column[None, :]
    tl.store(out + place, total, is_row & is_column)

"""Vectors of 16 floats for compiled loops, and the register tile of rows by channels.

The compiler splits a vector where the processor's own are shorter.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from knowmat.contract.backends.live.tile import LANES, VECTORS, intrinsic

FLOATS, BYTES = 16, 64
# How many vectors of sums the registers hold, and the most rows that a tile takes.
SUMS = 24 if LANES == 16 else 6 * LANES * VECTORS // FLOATS
TILE_ROWS = min(12, SUMS)
TILE_VECTORS = (4, 2, 1)

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32 = ir.FloatType()
_VECTOR, _WORDS = ir.VectorType(_F32, FLOATS), ir.VectorType(_I32, FLOATS)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("knowmat_vector")


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_vector = _VectorType()


def _at(b: Any, address: Any, kind: Any, offset: int = 0) -> Any:
    return b.gep(b.inttoptr(address, kind.as_pointer()), [_I64(offset)])


def _multiply_add(b: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    return b.call(cgutils.get_or_insert_function(b.module, kind, "llvm.fmuladd.v16f32"), operands)


@intrinsic
def zero(_: Any) -> Any:
    return _vector(), lambda *_: _VECTOR(None)


@intrinsic
def load(_: Any, address: Any) -> Any:
    return _vector(types.int64), lambda _, b, __, args: b.load(_at(b, args[0], _VECTOR), align=4)


@intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        b.store(args[1], _at(b, args[0], _VECTOR), align=4)
        return context.get_dummy_value()

    return types.void(types.int64, _vector), emit


@intrinsic
def add(_: Any, first: Any, second: Any) -> Any:
    return _vector(_vector, _vector), lambda _, b, __, args: b.fadd(*args)


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    return _vector(_vector, _vector, _vector), lambda _, b, __, args: _multiply_add(b, *args)


@intrinsic
def either(_: Any, first: Any, second: Any) -> Any:
    """A vector that is zero only where both are."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.bitcast(b.or_(*(b.bitcast(value, _WORDS) for value in args)), _VECTOR)

    return _vector(_vector, _vector), emit


@intrinsic
def nonzero_bits(_: Any, value: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.bitcast(b.fcmp_unordered("!=", args[0], _VECTOR(None)), _I16)

    return types.uint16(_vector), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        b.call(hint, [_at(b, args[0], _I8), _I32(0), _I32(3), _I32(1)])
        return context.get_dummy_value()

    return types.void(types.int64), emit


@intrinsic
def channel_tile(
    _: Any,
    rows: Any,
    vectors: Any,
    count: Any,
    groups: Any,
    source: Any,
    source_stride: Any,
    weights: Any,
    addend: Any,
    addend_stride: Any,
    target: Any,
    target_stride: Any,
) -> Any:
    """For r < rows, over `vectors` vectors, with addresses and strides in bytes:

        target[r] = addend[r] + Σ source[r][s + k] · weights[w + k]

    The sum is over the `count` int64 triples (bits, s, w) at `groups`, and over each bit k that is
    set. `bits` is never zero, s is in bytes, and w counts rows of `vectors` vectors.
    """

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        done = b.append_basic_block("tile.done")
        switch = b.switch(b.add(b.mul(args[0], _I64(max(TILE_VECTORS))), args[1]), done)
        for v in TILE_VECTORS:
            for r in range(1, min(TILE_ROWS, SUMS // v) + 1):
                block = b.append_basic_block(f"tile.{r}x{v}")
                switch.add_case(_I64(r * max(TILE_VECTORS) + v), block)
                b.position_at_end(block)
                _emit_tile(b, r, v, *args[2:])
                b.branch(done)
        b.position_at_end(done)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 11), emit


def _emit_tile(b: Any, rows: int, vectors: int, count: Any, groups: Any, *places: Any) -> None:
    source, source_stride, weights, addend, addend_stride, target, target_stride = places

    def vector(address: Any, stride: Any, r: int, v: int) -> Any:
        return _at(b, b.add(address, b.mul(stride, _I64(r))), _VECTOR, v)

    sums = {
        (r, v): cgutils.alloca_once_value(b, b.load(vector(addend, addend_stride, r, v), align=4))
        for r in range(rows)
        for v in range(vectors)
    }
    offsets = [b.mul(source_stride, _I64(r)) for r in range(rows)]
    with cgutils.for_range(b, count) as loop:
        group = b.add(groups, b.mul(loop.index, _I64(24)))
        bits, corner, first = (b.load(_at(b, group, _I64, k)) for k in range(3))
        corner = b.add(source, corner)
        first = b.add(weights, b.mul(first, _I64(vectors * BYTES)))
        left = cgutils.alloca_once_value(b, bits)
        body, end = b.append_basic_block("tile.unit"), b.append_basic_block("tile.group")
        b.branch(body)
        b.position_at_end(body)
        bits = b.load(left)
        k = b.cttz(bits, ir.IntType(1)(1))
        unit = _at(b, b.add(corner, b.mul(k, _I64(4))), _I8)
        row = b.add(first, b.mul(k, _I64(vectors * BYTES)))
        factors = [b.load(_at(b, row, _VECTOR, v), align=4) for v in range(vectors)]
        for r in range(rows):
            number = b.load(b.bitcast(b.gep(unit, [offsets[r]]), _F32.as_pointer()))
            one = b.insert_element(_VECTOR(ir.Undefined), number, _I32(0))
            value = b.shuffle_vector(one, one, _WORDS(None))
            for v, factor in enumerate(factors):
                b.store(_multiply_add(b, value, factor, b.load(sums[r, v])), sums[r, v])
        bits = b.and_(bits, b.sub(bits, _I64(1)))
        b.store(bits, left)
        b.cbranch(b.icmp_unsigned("!=", bits, _I64(0)), body, end)
        b.position_at_end(end)
    for (r, v), total in sums.items():
        b.store(b.load(total), vector(target, target_stride, r, v), align=4)

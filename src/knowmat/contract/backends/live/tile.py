"""The register tile, written in LLVM IR so that its sums stay in vector registers."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

# Compiled code calls an intrinsic without its first argument, which type checkers cannot know.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


def _register_shape() -> tuple[int, int]:
    """Floats in a vector, and vectors across the tile: as many as the register file holds."""
    features = vars(config)["CPU_FEATURES"]
    features = (get_host_cpu_features() if features is None else features).split(",")
    if "+avx512f" in features:
        return 16, 4
    if "+avx" in features:
        return 8, 2
    return (4, 2) if "+sse2" in features else (4, 4)  # The latter is NEON, with 32 registers.


LANES, VECTORS = _register_shape()
UNITS = 6
STRIP = LANES * VECTORS
# A block's rows come in multiples of a cache line. More than the widest gains no speed.
GRAIN, WIDEST = 16, 64
# The floats across a tile of 0, 1, ... units. With few units it takes more, or each multiply-add
# would wait for the one before.
STRIPS = tuple(min(WIDEST, STRIP * factor) for factor in (1, 4, 2, 2, 1, 1, 1))

_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(_F32, LANES)


@intrinsic
def floats(_: Any, address: Any) -> Any:
    """The float32 pointer at an address."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.inttoptr(args[0], _F32.as_pointer())

    return types.CPointer(types.float32)(types.int64), emit


@intrinsic
def keep(_: Any, arrays: Any) -> Any:
    """A last use of scratch arrays. Numba would free them as soon as their addresses are taken."""
    return types.void(arrays), lambda context, *_: context.get_dummy_value()


@intrinsic
def take(_: Any, counter: Any) -> Any:
    """Atomically advance the int64 at an address, and return its old value."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.atomic_rmw("add", b.inttoptr(args[0], _I64.as_pointer()), _I64(1), "monotonic")

    return types.int64(types.int64), emit


@intrinsic
def tile(
    _: Any,
    units: Any,
    vectors: Any,
    depth: Any,
    pairs: Any,
    source: Any,
    weights: Any,
    channels: Any,
    addends: Any,
    scales: Any,
    target: Any,
    stride: Any,
) -> Any:
    """For u < units, over `vectors` vectors of floats, where `pairs` to `target` are addresses:

        target[u·stride] = scales[u] · (*addends[u] + Σₖ weights[wₖ][channels[u]] · source[sₖ])

    where (sₖ, wₖ), for k < depth, are the int64 byte offsets at `pairs`. `channels` holds int32,
    `addends` int64 addresses and `scales` float32; `stride` is in bytes.
    """

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        done = b.append_basic_block("tile.done")
        most, fewest = max(STRIPS) // LANES, min(STRIP, GRAIN) // LANES
        switch = b.switch(b.add(b.mul(args[0], _I64(most)), args[1]), done)
        for u in range(1, UNITS + 1):
            for v in range(fewest, STRIPS[u] // LANES + 1, fewest):
                block = b.append_basic_block(f"tile.{u}x{v}")
                switch.add_case(_I64(u * most + v), block)
                b.position_at_end(block)
                _emit_tile(b, u, v, *args[2:])
                b.branch(done)
        b.position_at_end(done)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 11), emit


def _emit_tile(b: Any, units: int, vectors: int, depth: Any, pairs: Any, *addresses: Any) -> None:
    source, weights, channels, addends, scales, target, stride = addresses
    fma_type = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    fma = cgutils.get_or_insert_function(b.module, fma_type, f"llvm.fmuladd.v{LANES}f32")
    hint_type = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    hint = cgutils.get_or_insert_function(b.module, hint_type, "llvm.prefetch.p0")

    def at(address: Any, offset: int, kind: Any) -> Any:
        return b.inttoptr(b.add(address, _I64(offset)), kind.as_pointer())

    def load(address: Any, offset: int, kind: Any) -> Any:
        return b.load(at(address, offset, kind), align=4)

    def splat(number: Any) -> Any:
        one = b.insert_element(_VECTOR(ir.Undefined), number, _I32(0))
        return b.shuffle_vector(one, one, ir.VectorType(_I32, LANES)(None))

    def prefetch(address: Any, offset: int, write: bool = False) -> None:
        b.call(hint, [at(address, offset, _I8), _I32(int(write)), _I32(3), _I32(1)])

    size = 4 * LANES
    targets = [b.add(target, b.mul(stride, _I64(u))) for u in range(units)]
    columns = []
    for u in range(units):
        channel = b.sext(load(channels, 4 * u, _I32), _I64)
        columns.append(b.add(weights, b.mul(channel, _I64(4))))
        # These lines are first touched after the loop, which hides their trip from memory.
        for offset in range(0, vectors * size, 64):
            prefetch(load(addends, 8 * u, _I64), offset)
            prefetch(targets[u], offset, write=True)

    sums = [[cgutils.alloca_once_value(b, _VECTOR(None)) for _ in range(vectors)] for _ in columns]
    with cgutils.for_range(b, depth) as loop:
        pair = b.add(pairs, b.mul(loop.index, _I64(16)))
        line, row = b.add(source, load(pair, 0, _I64)), load(pair, 8, _I64)
        value = cache(lambda v: load(line, v * size, _VECTOR))
        weight = cache(lambda u: splat(load(b.add(columns[u], row), 0, _F32)))
        # The inner loop runs over the fewer operands, which then stay in registers.
        order = [(u, v) for u in range(units) for v in range(vectors)]
        if vectors > VECTORS:
            order = [(u, v) for v in range(vectors) for u in range(units)]
        for u, v in order:
            b.store(b.call(fma, [value(v), weight(u), b.load(sums[u][v])]), sums[u][v])
        if units > 3:
            prefetch(b.add(columns[-1], row), 64)  # The next tile's weights.

    for u, unit_sums in enumerate(sums):
        addend, scale = load(addends, 8 * u, _I64), splat(load(scales, 4 * u, _F32))
        for v, total in enumerate(unit_sums):
            result = b.fmul(b.fadd(b.load(total), load(addend, v * size, _VECTOR)), scale)
            # A plain store: a non-temporal one is no faster.
            b.store(result, at(targets[u], v * size, _VECTOR), align=4)

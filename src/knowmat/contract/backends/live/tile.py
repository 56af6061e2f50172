"""The register tile, written in LLVM IR so that its sums stay in vector registers."""

from collections.abc import Callable, Iterable, Iterator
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
_VECTOR, _BYTES = ir.VectorType(_F32, LANES), 4 * LANES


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
def tile(_: Any, units: Any, vectors: Any, terms: Any, ends: Any, ahead: Any) -> Any:
    """For u < units, over `vectors` vectors of floats:

        sum = Σₖ weights[wₖ][channels[u]] · source[sₖ]
        target[u·stride] = scales[u] · (base[addends[u]·stride] + sum)

    Args:
        terms: (depth, pairs, source, weights, channels), which are addresses but for the first.
            (sₖ, wₖ), for k < depth, are the int64 byte offsets at `pairs`. `channels` holds int32.
        ends: (base, addends, scales, target, stride, bypass). `addends` holds int32, and `scales`
            float32, or is 0 for none. `stride` is in bytes. With `bypass` the target must be
            aligned, and is written past the caches; other threads see it after the next `take`.
        ahead: the address of `depth` cache lines to bring nearer meanwhile. It need not be valid.
    """

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        terms, ends = (cgutils.unpack_tuple(b, group) for group in args[2:4])
        most, fewest = max(STRIPS) // LANES, min(STRIP, GRAIN) // LANES
        shapes = {
            u * most + v: (u, v)
            for u in range(1, UNITS + 1)
            for v in range(fewest, STRIPS[u] // LANES + 1, fewest)
        }
        for key in _cases(b, b.add(b.mul(args[0], _I64(most)), args[1]), shapes):
            registers = _Registers(b, *shapes[key])
            registers.gather(args[4], *terms)
            registers.finish(*ends)
        return context.get_dummy_value()

    number = types.int64
    groups = types.UniTuple(number, 5), types.UniTuple(number, 6)
    return types.void(number, number, *groups, number), emit


@intrinsic
def dense_tile(
    _: Any, units: Any, depth: Any, source: Any, weights: Any, target: Any, stride: Any
) -> Any:
    """target[u·stride] = Σₖ weights[k][u] · source[k], for u < units and k < depth.

    `weights` and `source` are the addresses of (depth, UNITS) and (depth, STRIP) floats.
    """

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        for count in _cases(b, args[0], range(1, UNITS + 1)):
            registers = _Registers(b, count, VECTORS)
            registers.multiply(*args[1:])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 6), emit


def _cases(b: Any, value: Any, keys: Iterable[int]) -> Iterator[int]:
    """A switch: what is emitted in each turn runs where `value` is that key."""
    done = b.append_basic_block("done")
    switch = b.switch(value, done)
    for key in keys:
        block = b.append_basic_block(f"case.{key}")
        switch.add_case(_I64(key), block)
        b.position_at_end(block)
        yield key
        b.branch(done)
    b.position_at_end(done)


class _Registers:
    """Emits the code of one shape of tile, whose sums start at zero."""

    def __init__(self, builder: Any, units: int, vectors: int) -> None:
        self._b, self._units, self._vectors = builder, range(units), range(vectors)
        self._sums = {
            (u, v): cgutils.alloca_once_value(builder, _VECTOR(None))
            for u in self._units
            for v in self._vectors
        }

    def gather(
        self, ahead: Any, depth: Any, pairs: Any, source: Any, weights: Any, channels: Any
    ) -> None:
        b = self._b
        columns = [self._step(weights, self._int32(channels, u), 4) for u in self._units]
        with cgutils.for_range(b, depth) as loop:
            pair = self._step(pairs, loop.index, 16)
            line, row = b.add(source, self._load(pair, 0, _I64)), self._load(pair, 8, _I64)
            self._add_products(line, [b.add(column, row) for column in columns])
            if len(columns) > 2:
                self._prefetch(b.add(columns[-1], row), 64)  # The next tile's weights.
            # One line a turn: a burst would fill the queue of misses, and stall the loop.
            self._prefetch(self._step(ahead, loop.index, 64), 0, cache=2)

    def finish(
        self, base: Any, addends: Any, scales: Any, target: Any, stride: Any, bypass: Any
    ) -> None:
        b = self._b
        lines = [b.add(base, b.mul(stride, self._int32(addends, u))) for u in self._units]
        for (u, v), total in self._sums.items():
            b.store(b.fadd(b.load(total), self._load(lines[u], v * _BYTES, _VECTOR)), total)
        with b.if_then(b.icmp_signed("!=", scales, _I64(0))):
            for (u, _), total in self._sums.items():
                b.store(b.fmul(b.load(total), self._splat(self._load(scales, 4 * u, _F32))), total)
        with b.if_else(b.icmp_signed("!=", bypass, _I64(0))) as (bypassing, plain):
            with bypassing:
                for store in self._store(target, stride, _BYTES):
                    store.set_metadata("nontemporal", b.module.add_metadata([_I32(1)]))
                # Or the compiler merges the two branches into plain stores.
                b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
            with plain:
                self._store(target, stride, 4)

    def multiply(self, depth: Any, source: Any, weights: Any, target: Any, stride: Any) -> None:
        b = self._b
        parts = _I64(len(self._units))
        with cgutils.for_range(b, parts) as part:
            # One unit's target in each part of the loop, which hides its trip from memory.
            for offset in range(0, 4 * STRIP + 1, 64):
                self._prefetch(b.add(target, b.mul(stride, part.index)), offset, cache=2)
            first = b.udiv(b.mul(depth, part.index), parts)
            end = b.udiv(b.mul(depth, b.add(part.index, _I64(1))), parts)
            with cgutils.for_range(b, end, start=first) as loop:
                line = self._step(source, loop.index, 4 * STRIP)
                row = self._step(weights, loop.index, 4 * UNITS)
                self._add_products(line, [b.add(row, _I64(4 * u)) for u in self._units])
                self._prefetch(row, 1024)  # All the weights are too many to stay near.
        self._store(target, stride, 4)

    def _add_products(self, line: Any, weights: list[Any]) -> None:
        """Add the vectors at `line`, times each unit's weight, to the sums."""
        b, name = self._b, f"llvm.fmuladd.v{LANES}f32"
        fma = cgutils.get_or_insert_function(
            b.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), name
        )
        value = cache(lambda v: self._load(line, v * _BYTES, _VECTOR))
        weight = cache(lambda u: self._splat(self._load(weights[u], 0, _F32)))
        # The inner loop runs over the fewer operands, which then stay in registers.
        order = list(self._sums)
        if len(self._vectors) > VECTORS:
            order.sort(key=lambda place: place[1])
        for u, v in order:
            total = self._sums[u, v]
            b.store(b.call(fma, [value(v), weight(u), b.load(total)]), total)

    def _store(self, target: Any, stride: Any, align: int) -> list[Any]:
        b = self._b
        lines = [b.add(target, b.mul(stride, _I64(u))) for u in self._units]
        return [
            b.store(b.load(total), self._at(lines[u], v * _BYTES, _VECTOR), align=align)
            for (u, v), total in self._sums.items()
        ]

    def _step(self, address: Any, index: Any, size: int) -> Any:
        return self._b.add(address, self._b.mul(index, _I64(size)))

    def _at(self, address: Any, offset: int, kind: Any) -> Any:
        return self._b.inttoptr(self._b.add(address, _I64(offset)), kind.as_pointer())

    def _load(self, address: Any, offset: int, kind: Any) -> Any:
        return self._b.load(self._at(address, offset, kind), align=4)

    def _int32(self, address: Any, index: int) -> Any:
        return self._b.sext(self._load(address, 4 * index, _I32), _I64)

    def _splat(self, number: Any) -> Any:
        one = self._b.insert_element(_VECTOR(ir.Undefined), number, _I32(0))
        return self._b.shuffle_vector(one, one, ir.VectorType(_I32, LANES)(None))

    def _prefetch(self, address: Any, offset: int, cache: int = 1) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(self._b.module, kind, "llvm.prefetch.p0")
        self._b.call(hint, [self._at(address, offset, _I8), _I32(0), _I32(4 - cache), _I32(1)])

"""The operations on sheets, each one call of a kernel."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from knowmat.contract.backends.few_rows import kernels
from knowmat.contract.backends.few_rows.sheet import CHUNK, Sheet
from knowmat.contract.backends.live.threads import Threads
from knowmat.contract.live_plan.stencil import Axis, axes_of, taps_of
from knowmat.contract.live_plan.steps import Array
from knowmat.quiver import Conv, Shape

_NO_MASK, _NO_FACTOR = np.empty((0, 0, 0), np.bool_), np.empty((0, 0, 0), np.float32)
_small_taps = lru_cache(256)(taps_of)


def blend(
    out: Sheet, source: Sheet, gain: Array, factor: Tensor | None, plus: Sheet | None, pool: Threads
) -> None:
    """out = source · gain · factor + plus, which also finds the bits and totals of `out`."""
    images, _, positions, rows = out.memory[1:5]
    mask, is_by_cell, numbers = _NO_MASK, False, _NO_FACTOR
    if factor is not None and factor.dtype is torch.bool:
        cells = factor.expand(out.shape).flatten(2).mT
        is_by_cell = cells.is_contiguous()
        mask = cells.numpy() if is_by_cell else _by_plane(factor.expand(out.shape))
    elif factor is not None:
        numbers = _by_plane(factor.float().expand(out.shape))
    out.bits = np.zeros((images * positions, -(-out.width // 64) * 4), np.uint16)
    out.totals = np.zeros((images, -(-positions // CHUNK), rows, out.width), np.float32)
    sheets = out.memory, source.memory.address, 0 if plus is None else plus.memory.address
    operands = gain, mask, is_by_cell, numbers, out.bits, out.totals
    pool.run(kernels.blend, 10 * out.values.size, *sheets, *operands)


def convolve(conv: Conv, source: Sheet, gain: Array, plus: Sheet | None, pool: Threads) -> Sheet:
    """plus + conv.pull(source · gain), in place of `plus` if there is one."""
    *lines, columns = axes_of(conv)
    weights = conv.weight.detach().float().flatten(2).numpy()
    out = plus or Sheet(source.memory.rows, conv.source)
    weights = weights.swapaxes(0, 1) if conv.transposed else weights
    taps = _small_taps(tuple(lines)), _small_taps((columns,))
    _convolve(out, plus is not None, source, gain, taps, weights, pool)
    return out


def columns_to_merge(conv: Conv) -> int:
    """How many neighbouring positions of a narrow source, such as an image, share one vector."""
    stride, most = conv.stride[-1], 1 if conv.transposed else 16 // conv.source[1]
    return max((m for m in range(stride, most + 1, stride) if conv.source[-1] % m == 0), default=1)


def convolve_merged(conv: Conv, merged: int, source: Sheet, gain: Array, pool: Threads) -> Tensor:
    """conv.pull(source · gain), with `merged` neighbouring positions treated as channels."""
    *lines, columns = axes_of(conv)
    column_taps, offsets = _merged_taps(columns, merged)
    weights = conv.weight.detach().float().numpy()
    weights = weights.reshape(*weights.shape[:2], -1, columns.kernel)
    weights = np.where(offsets >= 0, weights[..., offsets], 0).transpose(0, 1, 3, 2, 4)
    images, channels, *space = conv.source
    out = Sheet(source.memory.rows, (images, channels * merged, *space[:-1], len(column_taps)))
    weights = weights.reshape(len(weights), channels * merged, -1)
    _convolve(out, False, source, gain, (_small_taps(tuple(lines)), column_taps), weights, pool)
    return out.stack().unflatten(2, (channels, merged)).movedim(3, -1).flatten(-2)


def move(
    out: Sheet, source: Sheet, gain: Array, index: Tensor, scatter: bool, pool: Threads
) -> None:
    """Add `source · gain` to `out`; see `kernels.move`."""
    out.bits = out.totals = None
    places = _by_plane(index.long())
    work = 100 * places.size * out.memory.rows
    pool.run(kernels.move, work, out.memory, source.memory, gain, places, scatter)


def _convolve(
    out: Sheet,
    add: bool,
    source: Sheet,
    gain: Array,
    taps: tuple[Array, Array],
    weights: Array,
    pool: Threads,
) -> None:
    assert source.bits is not None
    out.bits = out.totals = None
    sheets = out.memory, out.memory.address if add else 0, source.memory
    operands = source.bits.view(np.int64), *taps, source.shape[-1], weights, gain
    work = source.values.size * weights.shape[2] * out.width // 2
    pool.run(kernels.convolve, work, *sheets, *operands)


@lru_cache(64)
def _merged_taps(axis: Axis, merged: int) -> tuple[Array, Array]:
    """The taps of each run of positions, and the kernel offset for (place in a run, tap), or -1."""
    reach = np.arange(merged)[:, None] + axis.padding - np.arange(axis.kernel) * axis.dilation
    meets = reach % axis.stride == 0
    steps, tap = np.unique(reach[meets] // axis.stride, return_inverse=True)
    place, offset = np.nonzero(meets)
    offsets = np.full((merged, len(steps)), -1)
    offsets[place, tap] = offset
    taps = np.arange(0, axis.source, merged)[:, None] // axis.stride + steps
    return np.where((taps >= 0) & (taps < axis.target), taps, -1).astype(np.int32), offsets


def _by_plane(tensor: Tensor) -> Array:
    shape: Shape = tensor.shape
    return tensor.detach().reshape(*shape[:2], math.prod(shape[2:])).contiguous().numpy()

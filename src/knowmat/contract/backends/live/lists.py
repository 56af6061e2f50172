"""The compiled loops that list live units while a program is planned."""

import numpy as np
from numba import uint64

from knowmat.contract.backends.live.threads import kernel
from knowmat.contract.live_plan.steps import Array, Units


@kernel
def sources(lines: Array, starts: Array, channels: Array, packed: Array) -> None:
    """List the non-zero `lines`, (cells, channels), cell by cell. The lists have one spare slot."""
    count = 0
    for cell in range(lines.shape[0]):
        starts[cell] = count
        for channel in range(lines.shape[1]):
            # Writing always and advancing sometimes avoids a branch that cannot be predicted.
            line = lines[cell, channel]
            channels[uint64(count)], packed[uint64(count)] = channel, line
            count += line != 0
    starts[lines.shape[0]] = count


@kernel
def targets(
    mask: Array, addends: Array, taps: Array, fed_by: Units, span: int, numbers: Array, out: Units
) -> int:
    """List the units in `mask`, (cells, channels), that a tap or an addend feeds.

    `fed_by` has `span` positions in each image. `numbers` gets each unit's place in `out`, from 1,
    or 0. Returns the multiply-adds of a row.
    """
    starts, channels, packed = out
    positions, source_starts = len(taps), fed_by.starts
    count = work = 0
    for cell in range(mask.shape[0]):
        starts[cell] = count
        outer, depth = cell // positions, 0
        for position in taps[cell - outer * positions]:
            if position >= 0:
                source = outer * span + position
                depth += source_starts[source + 1] - source_starts[source]
        for channel in range(mask.shape[1]):
            addend = addends[cell, channel] if len(addends) else 0
            live = mask[cell, channel] & ((depth > 0) | (addend != 0))
            channels[uint64(count)] = channel
            if len(addends):
                packed[uint64(count)] = addend
            count += live
            numbers[cell, channel] = count * live
        work += (count - starts[cell]) * (depth + 1)
    starts[mask.shape[0]] = count
    return work


@kernel
def scatter(index: Array, lines: Array, out: Array) -> bool:
    """Put the non-zero lines at `index`, which counts through (N, channels, positions).

    `out` is (N, positions, channels) and zero. Returns False if two lines meet.
    """
    positions, channels = uint64(out.shape[1]), uint64(out.shape[2])
    flat, corner, first = out.reshape(-1), uint64(0), uint64(0)
    met = False
    for k in range(len(index)):
        # Neighbours mostly share a plane, which saves two divisions. A step back wraps round.
        if uint64(index[k]) - corner >= positions:
            plane = uint64(index[k]) // positions
            corner = plane * positions
            first = plane // channels * channels * positions + plane % channels
        place = first + (uint64(index[k]) - corner) * channels
        met |= (flat[place] != 0) & (lines[k] != 0)
        flat[place] |= lines[k]
    return not met


@kernel
def tally(keys: Array, lines: Array, counts: Array) -> None:
    """Count the non-zero lines under each key."""
    for k in range(len(keys)):
        counts[uint64(keys[k])] += lines[k] != 0


@kernel
def deal(
    keys: Array, lines: Array, factors: Array, slots: Array, dealt: Array, dealt_factors: Array
) -> None:
    """Put each non-zero line in the next slot of its key. A negative slot drops the key."""
    for k in range(len(keys)):
        key = uint64(keys[k])
        slot = slots[key]
        if lines[k] != 0 and slot >= 0:
            dealt[slot] = lines[k]
            if len(dealt_factors):
                dealt_factors[slot] = factors[k] if len(factors) else np.float32(1)
            slots[key] += 1

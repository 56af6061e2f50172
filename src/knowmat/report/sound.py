"""An input that runs along time, as a grey strip to draw a map on."""

import math
from dataclasses import dataclass

import numpy as np

from knowmat.report.shown import Shown

_MOST_BINS = 400
_WAVE_ROWS = 96


@dataclass(frozen=True, eq=False)
class Strip:
    """The part of the input that is drawn, in bins.

    Attributes:
        image: (rows, bins) in [0, 1], with the lowest frequency last. Dark is loud.
        length: how many entries along time are drawn. The rest is padding.
        side: the entries in a bin.
        rate: the entries in a second, if that is known.
        time_first: whether the input is (time, bands), and not (bands, time).
    """

    image: np.ndarray
    length: int
    side: int
    rate: float | None
    time_first: bool = False

    @property
    def unit(self) -> str:
        if self.rate:
            return f"{1000 * self.side / self.rate:.3g} ms"
        return "position" if self.side == 1 else f"{self.side} positions"

    @property
    def end(self) -> float:
        """Where the last bin ends, in seconds if the rate is known."""
        return self.image.shape[1] * self.side / (self.rate or 1)

    def binned(self, values: np.ndarray) -> np.ndarray:
        """(rows, 1, bins), from rows of values along time or in the input's shape."""
        if self.time_first and values.ndim > 2:
            values = values.swapaxes(-2, -1)
        values = values.reshape(len(values), -1, values.shape[-1]).sum(1, keepdims=True)
        return np.add.reduceat(values[..., : self.length], range(0, self.length, self.side), -1)


def strip_of(x: np.ndarray, shown: Shown, side: int | None = None) -> Strip:
    """`x` is a waveform or a spectrogram. Time is its last axis, unless `shown` names another."""
    time_first = shown.time_axis == x.ndim - 2
    x = x.swapaxes(-2, -1) if time_first else x
    length = min(shown.length or x.shape[-1], x.shape[-1])
    side = side or math.ceil(length / _MOST_BINS)
    rows, starts = x.reshape(-1, x.shape[-1])[:, :length], np.arange(0, length, side)
    highest = np.maximum.reduceat(rows, starts, 1)
    if len(rows) > 2:
        image = 1 - (highest[::-1] - highest.min()) / (np.ptp(highest) or 1)
    else:
        lowest, top = np.minimum.reduceat(rows, starts, 1).min(0), np.abs(rows).max() or 1
        levels, half = np.linspace(top, -top, _WAVE_ROWS)[:, None], top / _WAVE_ROWS
        image = 1.0 - ((lowest - half <= levels) & (levels <= highest.max(0) + half))
    return Strip(image, length, side, shown.rate, time_first)

"""`Curve`: how much of the effect circuits of growing size keep."""

import math
from dataclasses import dataclass

import pandas as pd
from scipy.integrate import trapezoid

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
"""Of all edges: the sizes of the MIB benchmark (Mueller et al. 2025)."""

_SMALL_SIZES = (2, 5, 10, 20, 50, 100)


@dataclass(frozen=True, eq=False)
class Curve:
    """The faithfulness of the largest edges, measured in real runs.

    Attributes:
        kept: the share of the effect that is kept, by the number of edges. The last is all.
        pairs: how many it was measured on.
        held_out: those were other pairs than the edges were scored on.
    """

    kept: pd.Series
    pairs: int
    held_out: bool

    @property
    def cmd(self) -> float:
        """MIB's circuit-model distance: the area between the curve and 1. Lower is better."""
        sizes = [size_of(share, int(self.kept.index[-1])) for share in SHARES]
        return float(trapezoid((1 - self.kept.loc[sizes]).abs(), SHARES))

    def __repr__(self) -> str:
        which = f"{self.pairs:,} {'other ' * self.held_out}pair{'s' * (self.pairs > 1)}"
        return f"{self.kept.round(3).to_frame()}\nCMD {self.cmd:.3f}, on {which}"


def curve_of(kept: dict[int, float], pairs: int, held_out: bool) -> Curve:
    return Curve(pd.Series(kept, name="kept").rename_axis("edges"), pairs, held_out)


def size_of(share: float, total: int) -> int:
    return math.ceil(round(share * total, 6))


def sizes_for(total: int) -> list[int]:
    """MIB's, and some that are small enough to draw, where it has none near."""
    sizes = {size_of(share, total) for share in SHARES}
    small = [n for n in _SMALL_SIZES if n < total and all(abs(n - s) > n / 4 for s in sizes)]
    return sorted([*sizes, *small])

"""A program and its steps, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from knowmat.quiver import Arrow, Quiver

NO_FLOATS = np.empty(0, np.float32)
NO_LINES = np.empty(0, np.int32)


class Units(NamedTuple):
    """Live units, cell by cell: those of cell c are at starts[c] : starts[c + 1]."""

    starts: np.ndarray
    channels: np.ndarray
    lines: np.ndarray


@dataclass(eq=False)
class Step:
    """Fills the `count` lines from `first`.

    Attributes:
        scales: a factor for each line, which a later arrow may fold in; empty for none.
        read: another step already uses these lines as they are.
    """

    first: int
    count: int
    scales: np.ndarray = field(default_factory=lambda: NO_FLOATS, init=False)
    read: bool = field(default=False, init=False)


@dataclass(eq=False)
class StencilStep(Step):
    """Pulls through weights; see `Stencil`. A target's line, if there are any, is added to it."""

    targets: Units
    sources: Units
    taps: np.ndarray
    source_positions: int
    batch: int
    weights: np.ndarray
    work: int


@dataclass(eq=False)
class SumStep(Step):
    """Unit u adds up lines[starts[u] : starts[u + 1]], times their factors if there are any."""

    starts: np.ndarray
    lines: np.ndarray
    factors: np.ndarray


@dataclass(eq=False)
class DenseStep(Step):
    """An arrow with no kernel runs in PyTorch, and the rest of the network stays live."""

    arrow: Arrow
    lines: np.ndarray


@dataclass(frozen=True, eq=False)
class Program:
    """Steps that pull through `quiver`, in an arena of `lines` lines.

    Attributes:
        seed: holds the output vertex.
        result: the line of each input unit at the end.
        size: bytes of lists and packed weights.
    """

    quiver: Quiver
    seed: Step
    steps: list[Step]
    result: np.ndarray
    lines: int
    size: int

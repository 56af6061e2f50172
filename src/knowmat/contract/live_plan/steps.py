"""A program and its steps, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from knowmat.quiver import Arrow, Quiver

Array = Any
"""A NumPy array for the CPU's kernels, and a tensor for a GPU's."""
NO_FLOATS = np.empty(0, np.float32)
NO_LINES = np.empty(0, np.int32)


class Units(NamedTuple):
    """Live units, cell by cell: those of cell c are at starts[c] : starts[c + 1]."""

    starts: Array
    channels: Array
    lines: Array


@dataclass(eq=False)
class Step:
    """Fills the `count` lines from `first`.

    Attributes:
        scales: a factor for each line, which a later arrow may fold in; empty for none.
        read: another step already uses these lines as they are.
    """

    first: int
    count: int
    scales: Array = field(default_factory=lambda: NO_FLOATS, init=False)
    read: bool = field(default=False, init=False)


@dataclass(eq=False)
class StencilStep(Step):
    """Pulls through weights; see `Stencil`. A target's line, if there are any, is added to it."""

    targets: Units
    sources: Units
    taps: Array
    source_positions: int
    batch: int
    weights: Array
    work: int


@dataclass(eq=False)
class SumStep(Step):
    """Unit u adds up lines[starts[u] : starts[u + 1]], times their factors if there are any."""

    starts: Array
    lines: Array
    factors: Array


@dataclass(eq=False)
class DenseStep(Step):
    """An arrow with no kernel runs in PyTorch, and the rest of the network stays live."""

    arrow: Arrow
    lines: Array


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
    result: Array
    lines: int
    size: int

"""Some of many items, the same in every run."""

import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def sampled(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, in their order. Every run, on any machine, takes the same."""
    draw = random.Random(0).random  # Python promises this sequence, and not that of `sample`.
    chosen = sorted(range(len(items)), key=lambda _: draw())[:count]
    return [items[index] for index in sorted(chosen)]

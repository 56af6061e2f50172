"""What is shown of a circuit: each node's depth and label, and the sizes that can be drawn."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

import pandas as pd

from knowmat.causal.circuits.curve import Curve, sizes_for
from knowmat.report.names import shortened

MOST_DRAWN = 400
_AT_FIRST, _ENOUGH = 100, 0.8
_LONGEST_LABEL = 26


class Drawable(Protocol):
    """What is needed of a `Circuit`."""

    effect: float
    nodes: pd.DataFrame
    edges: pd.DataFrame
    pairs: int
    model: str
    curve: Curve | None

    def largest(self, n: float) -> pd.DataFrame: ...


@dataclass(frozen=True)
class Node:
    """`depth` is the length of the longest path from the input, and `layer` is for its row."""

    name: str
    label: str
    layer: str
    depth: int
    effect: float


def nodes_of(circuit: Drawable) -> dict[str, Node]:
    """Head 6 of "transformer.h.9.attn" is labelled "9.6", as people write it."""
    names = circuit.nodes.index.tolist()
    depths = dict.fromkeys(names, 0)
    senders = circuit.edges.groupby("receiver")["sender"].unique()
    for name in filter(senders.index.__contains__, names):
        depths[name] = 1 + max(depths[sender] for sender in senders[name])
    parts = [
        name.removesuffix("]").rpartition("[")[::2] if "[" in name else (name, "") for name in names
    ]
    inner = [layer.split(".") for layer, _ in parts[1:-1]]
    shared = min(len(os.path.commonprefix(inner)), min(map(len, inner), default=1) - 1)  # noqa: RUF071
    layers = [".".join(layer.split(".")[shared:]) or layer for layer, _ in parts]
    layers = shortened(layers, _LONGEST_LABEL)
    numbers = [re.findall(r"\d+", layer) for layer in layers]
    brief = [".".join([*own, index]) for own, (_, index) in zip(numbers, parts, strict=True)]
    counts = Counter(label for label, (_, index) in zip(brief, parts, strict=True) if index)
    found = {}
    for name, (_, index), layer, label in zip(names, parts, layers, brief, strict=True):
        if not index or counts[label] > 1 or label == index:
            label = f"{layer}[{index}]" if index else layer
        found[name] = Node(name, label, layer, depths[name], float(circuit.nodes["effect"][name]))
    return found


def sizes_of(circuit: Drawable) -> list[int]:
    """Those of the curve, measured or not."""
    curve = circuit.curve
    return sizes_for(len(circuit.edges)) if curve is None else curve.kept.index.tolist()


def first_size(circuit: Drawable) -> int:
    """The smallest that keeps most of the effect, or else the largest that is easily read."""
    sizes = [size for size in sizes_of(circuit) if size <= _AT_FIRST] or [_AT_FIRST]
    if circuit.curve is None:
        return max(sizes[0], *(size for size in sizes if size <= _AT_FIRST / 2), 1)
    return next((n for n in sizes if circuit.curve.kept.get(n, 0) >= _ENOUGH), sizes[-1])


def heading(circuit: Drawable) -> str:
    effect, low, high = circuit.nodes.iloc[-1][["effect", "low", "high"]]
    interval = "" if pd.isna(low) else f" (95% interval {low:.3g} to {high:.3g})"
    pairs = f"{circuit.pairs:,} pair{'s' * (circuit.pairs > 1)}"
    return f"From corrupt to clean, the output changes by {effect:+.3g}{interval}, over {pairs}."


def tested_on(curve: Curve) -> str:
    which = "other" if curve.held_out else "scored"
    return f"{curve.pairs:,} {which} pair{'s' * (curve.pairs > 1)}"


def verdict(circuit: Drawable, size: int) -> str:
    """What a real run says of the `size` largest edges."""
    edges = f"The {size:,} largest of {len(circuit.edges):,} edges"
    if circuit.curve is None or size not in circuit.curve.kept.index:
        return f"{edges}. No real run has tested these."
    kept = f"{circuit.curve.kept[size]:.0%}".replace("-0%", "0%").replace("-", "−")
    return f"{edges} keep {kept} of the effect, in a real run on {tested_on(circuit.curve)}."

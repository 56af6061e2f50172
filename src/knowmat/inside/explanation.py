"""`Explanation`: what a matrix can say of why one output is what it is."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from knowmat.api.heatmap import DepthMaps
from knowmat.api.matrix import (
    KnowledgeMatrix,
    knows_inside,
    lazy_matrix,
    maps_by_input,
    row_positions,
    slope_of,
)
from knowmat.api.traced import Traced
from knowmat.core.errors import UnsupportedOperation
from knowmat.core.given import Key
from knowmat.quiver import Conv, MatMul
from knowmat.trace.freeze import Trace


@dataclass(frozen=True, eq=False)
class WithChord(Trace):
    """A trace whose rule `misleads`, and the chord rule's of that pass, which is drawn for it."""

    chord: Trace


@dataclass(frozen=True, eq=False)
class Parts:
    """The contributions of all attention heads, or else of one late layer's channels or units.

    Attributes:
        places: the layer of each part, and its number there.
        values: (C, parts), summed over positions.
    """

    kind: Literal["head", "channel", "unit"]
    places: tuple[tuple[str, int], ...]
    values: Tensor


@dataclass(frozen=True, eq=False)
class Explanation:
    """One output, or one less another, with other outputs that a reader may turn to.

    Attributes:
        matrix: has a row for each of `classes`, and holds the input and all names. Where the rule
            that was asked for misleads, it is the chord rule's, and "asked_rule" in its provenance
            says so.
        classes: the output of each row of `maps`, `biases` and `parts`. The first is the target.
        maps: for each input. Like `biases`, empty for a matrix that was saved without its inside.
        parts: missing for any saved matrix, and for a model with no named layer.
    """

    matrix: KnowledgeMatrix
    classes: tuple[int, ...]
    against: int | None
    maps: dict[Key, DepthMaps]
    biases: dict[str, Tensor]
    parts: Parts | None

    @property
    def target(self) -> int:
        return self.classes[0]

    def explained(self, rows: Tensor) -> Tensor:
        """From (C, ...), the target's row less that of `against`."""
        return rows[0] if self.against is None else rows[0] - rows[self.classes.index(self.against)]

    def explained_maps(self, key: Key | None) -> DepthMaps | None:
        """The same of an input's `maps`, as maps of one row."""
        if key is None or key not in self.maps:
            return None
        own = self.maps[key].rows(torch.tensor([0]))
        if self.against is None:
            return own
        return own.less(self.maps[key].rows(torch.tensor([self.classes.index(self.against)])))


def explain_matrix(
    matrix: KnowledgeMatrix,
    target: int,
    against: int | None = None,
    others: Iterable[int] = (),
    maps_only: bool = False,
) -> Explanation:
    """Pulls only the rows named here. A matrix with its model need not hold them already."""
    classes = tuple(dict.fromkeys([target, *others, *([] if against is None else [against])]))
    traced = slope_of(matrix)
    if isinstance(traced, Traced):
        about: dict[str, Any] = {"top_class": matrix.classes[int(matrix.logits.argmax())]}
        frozen, rule = traced.trace, matrix.rule
        if isinstance(frozen, WithChord):
            frozen, rule, about["asked_rule"] = frozen.chord, "chord", rule
        narrow = lazy_matrix(frozen, matrix.input, classes, rule, traced.backend, traced.max_memory)
        narrow.provenance = matrix.provenance | about
        maps = maps_by_input(narrow)
        if maps_only:
            return Explanation(narrow, classes, against, maps, {}, None)
        first = next(iter(maps.values()))
        parts = _heads(narrow) or _channels(narrow, first) or _units(narrow, frozen)
        return Explanation(narrow, classes, against, maps, narrow.biases(), parts)
    rows = row_positions(matrix, classes)
    if not knows_inside(matrix):
        return Explanation(matrix, classes, against, {}, {}, None)
    biases = {name: shares[rows] for name, shares in matrix.biases().items()}
    return Explanation(matrix, classes, against, maps_by_input(matrix, classes), biases, None)


def misleads(matrix: KnowledgeMatrix, frozen: Trace) -> bool:
    """Whether its rule gives slopes that are no account of what made the output.

    The tangent rule's map of a text ranks tokens no better than chance. The hybrid rule's top heads
    are early ones that patching does not confirm.
    """
    has_attention = bool(frozen.layers.attentions)
    if matrix.rule != "tangent":
        return matrix.rule.endswith("hybrid") and has_attention
    return "input_ids" in matrix.columns or (has_attention and matrix.input.ndim < 4)


def _heads(matrix: KnowledgeMatrix) -> Parts | None:
    try:
        heads = matrix.heads()
    except UnsupportedOperation:  # Their layout cannot be read.
        return None
    if not heads:
        return None
    places = tuple(
        (name, head) for name, values in heads.items() for head in range(values.shape[1])
    )
    return Parts("head", places, torch.cat([values.sum(2) for values in heads.values()], 1))


def _channels(matrix: KnowledgeMatrix, depths: DepthMaps) -> Parts | None:
    """At the last cut that has positions and is a layer's output."""
    cut = next((cut for cut in reversed(depths.maps[1:]) if cut.name in matrix.layers), None)
    if cut is None:
        return None
    units, grid = matrix.through(cut.name)[cut.name], cut.cells.shape[1:]
    if units.ndim < 4:
        return None
    channels_last = units.shape[3:] != grid and math.prod(units.shape[2:-1]) == math.prod(grid)
    values = units.movedim(-1 if channels_last else 2, 1).flatten(2).sum(2)
    return Parts("channel", tuple((cut.name, n) for n in range(values.shape[1])), values)


def _units(matrix: KnowledgeMatrix, frozen: Trace) -> Parts | None:
    """Of the last layer before the last weights."""
    edges = frozen.quiver.edges
    last = max((e.target for e in edges if isinstance(e.arrow, MatMul | Conv)), default=0)
    hidden = [name for name, vertex in frozen.layers.vertices.items() if 0 < vertex < last]
    if not hidden:
        return None
    values = matrix.through(hidden[-1])[hidden[-1]].flatten(1)
    return Parts("unit", tuple((hidden[-1], n) for n in range(values.shape[1])), values)

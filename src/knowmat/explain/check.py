"""Real runs that test an explanation: without its strongest parts, one at a time."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from knowmat.causal.editing.function import intervene
from knowmat.core.given import Given, Key, Part
from knowmat.core.outputs import Model, at_position, logits_of
from knowmat.core.padding import padding_of, real_positions
from knowmat.explain.question import Question
from knowmat.explain.sources import sources_table
from knowmat.explain.views import Views
from knowmat.inside.ranking import Ranking
from knowmat.report.inputs import Input
from knowmat.report.record import Explanation, Sources, as_array
from knowmat.trace.freeze import trace
from knowmat.trace.joined import trace_given
from knowmat.trace.result import Trace

_FEWEST_SENTENCES = 3  # A shorter text is tested word by word.
_BLOCKS = {1: 10, 2: 4}  # Along each axis of a map with so many. With more axes there are 3.


@dataclass(frozen=True, eq=False)
class _Piece:
    """A part of the input: some of the matrix's columns, and an estimate that `measure` names."""

    name: str
    columns: np.ndarray
    estimate: float
    measure: str


class Check:
    def __init__(self, question: Question, views: Views) -> None:
        self._question, self._views, self._found = question, views, views.first
        self._given, self._matrix = Given(question.inputs, question.hold), views.drawn
        self._starts = self._baselines()
        assert views.drawn.inside is not None and views.drawn.inside.traced is not None
        self._traced = views.drawn.inside.traced

    def table(self, count: int) -> pd.DataFrame:
        with self._traced.computing(), torch.no_grad():
            function = self._question.function
            whole = self._output(function, {})
            pieces = sorted(filter(self._differs, self._pieces()), key=lambda p: -p.estimate)[
                :count
            ]
            rows = [
                (p.name, p.estimate, whole - self._without(p), "input", p.measure) for p in pieces
            ]
            if (ranking := self._found.ranking) is not None:
                shares = self._summed(ranking.values)
                order = np.argsort(-shares, kind="stable")
                for n in order[shares[order] != 0][:count]:  # The output may not use some at all.
                    name, real = "{}[{}]".format(*ranking.places[n]), self._switched_off(ranking, n)
                    rows.append((name, shares[n], whole - real, ranking.kind, "contribution"))
        return pd.DataFrame(rows, columns=["part", "estimate", "real", "kind", "measure"])

    def _differs(self, piece: _Piece) -> bool:
        """Otherwise the baseline has the same there, and a run would test nothing."""
        own = self._matrix.input.flatten()[piece.columns]
        return not self._starts or any(
            (s[piece.columns].to(own) != own).any() for s in self._starts
        )

    def _summed(self, rows: Any) -> np.ndarray:
        """From a row for each output, that of what is explained."""
        return as_array(self._found.rows_for(self._found.explained, rows).sum(0))

    def _switched_off(self, ranking: Ranking, place: int) -> float:
        (name, number), where = ranking.places[place], None
        if ranking.kind == "head":
            name = f"{name}[{number}]"
        else:
            shape = self._traced.trace.layers.one(name).shape
            if ranking.axis is not None:
                shape = (shape[ranking.axis], *(1 for _ in shape[ranking.axis :][1:]))
            where = torch.arange(math.prod(shape)).view(shape) == number
        sources = [self._inputs(start) for start in self._starts] or [None]
        edited = (intervene(self._question.function, name, source=s, where=where) for s in sources)
        return float(np.mean([self._output(own, {}) for own in edited]))

    def _pieces(self) -> Iterator[_Piece]:
        found, parts = self._found, {part.key: part for part in self._matrix.parts}
        written = ["decoder_input_ids", *["input_ids"] * (found.answer is not None)]
        for input in found.inputs:
            if input.key == "input_ids" and found.sources is not None:
                yield from _of_prompt(found.sources, parts["input_ids"])
            elif input.key in written or (input.key is None and input.time_axis):
                continue  # An answer's earlier words stay, and a series is tested by feature.
            elif input.has_heat_map(found.maps):
                yield from self._of_map(found, input, parts[input.key or 0])
            else:
                yield from self._of_columns(found, input)

    def _of_map(self, found: Explanation, input: Input, part: Part) -> Iterator[_Piece]:
        depths = found.maps_for(found.explained, input.key)
        heat, measure = (
            as_array(depths.heatmap()).sum(0),
            "contribution" if found.baseline else "heat",
        )
        lengths = [
            min(n, input.length or n) if axis == len(depths.lengths) - 1 else n
            for axis, n in enumerate(depths.lengths)
        ]
        counts = lengths if input.labels else [_BLOCKS.get(len(lengths), 3)] * len(lengths)
        cuts = [
            sorted({*np.linspace(0, n, count + 1).round().astype(int)})
            for n, count in zip(lengths, counts, strict=True)
        ]
        columns = part.first + np.arange(math.prod(part.shape)).reshape(part.shape)
        columns = np.moveaxis(columns, depths.axes, range(len(lengths)))
        for block in product(*map(pairwise, cuts)):
            index = tuple(slice(*ends) for ends in block)
            yield _Piece(_name_of(block, input), columns[index].ravel(), heat[index].sum(), measure)

    def _of_columns(self, found: Explanation, input: Input) -> Iterator[_Piece]:
        """A table's features, a text's tokens, or blocks of any other input's entries."""
        row = self._summed(found.columns)
        places = np.arange(len(row)) if input.places is None else input.places
        if input.summed:
            groups = list(
                zip(input.summed.features.names, input.summed.features.columns, strict=True)
            )
        else:
            count = len(input.labels) if input.labels else min(input.x.numel(), 16)
            runs = np.array_split(np.arange(input.x.numel()), count)
            names = input.labels or [f"entries {run[0]:,}–{run[-1]:,}" for run in runs]
            groups = list(zip(names, map(list, runs), strict=True))
        for name, entries in groups:
            columns = np.flatnonzero(np.isin(places, entries))
            yield _Piece(_titled(input, name), columns, row[columns].sum(), "contribution")

    def _baselines(self) -> list[Tensor]:
        """Each in the order of the columns."""
        baseline = self._matrix.baseline
        return [] if baseline is None else list(baseline.reshape(-1, self._matrix.input.numel()))

    def _without(self, piece: _Piece) -> float:
        """Its entries become the baseline's. With none, words are left out, and others are 0."""
        is_gone = torch.zeros(self._matrix.input.numel(), dtype=torch.bool)
        is_gone[piece.columns] = True
        function = self._question.function
        if self._starts:
            return float(
                np.mean([self._output(function, self._changed(s, is_gone)) for s in self._starts])
            )
        ids = [p for p in self._matrix.parts if p.ids is not None and is_gone[p.columns].any()]
        if not ids:
            return self._output(function, self._changed(torch.zeros(len(is_gone)), is_gone))
        if self._found.sources is not None and ids[0].key == "input_ids":
            return self._output(*self._question.without_tokens(is_gone[ids[0].columns]))

        def without_vectors(model: Model, x: Tensor, rule: str, start: None) -> Trace:
            return trace(model, x * ~is_gone.to(x.device).view(x.shape), rule)

        with warnings.catch_warnings(action="ignore"):
            given = Given(self._question.inputs, self._question.hold)
            frozen, _ = trace_given(
                function, given, "chord", self._question.at, tracer=without_vectors
            )
        return self._explained(frozen.output)

    def _changed(self, numbers: Tensor, where: Tensor | None = None) -> dict[Key, Tensor]:
        """The inputs with `numbers` in the columns `where`, or in all."""
        found = {}
        for part in self._matrix.parts:
            own = self._given.leaves[part.key]
            new = numbers[part.columns].view(own.shape).to(own)
            found[part.key] = (
                new
                if where is None
                else new.where(where[part.columns].view(own.shape).to(own.device), own)
            )
        return found

    def _inputs(self, start: Tensor) -> Any:
        args, kwargs = self._given.arguments(self._changed(start))
        return kwargs or args

    def _output(self, function: Model, changed: dict[Key, Tensor]) -> float:
        args, kwargs = self._given.with_tensors({}).arguments(changed)
        logits, at = logits_of(function(*args, **kwargs)), self._question.at
        padding = None if at is None else padding_of(self._question.function, self._given)
        return self._explained(at_position(logits, real_positions(logits, at, padding)[0]))

    def _explained(self, logits: Tensor) -> float:
        logits = logits.flatten().cpu().double()
        if self._found.answer is not None:
            return float(logits.sum())
        against = 0 if self._views.against is None else logits[self._views.against]
        return float(logits[self._matrix.classes[0]] - against)


def _of_prompt(sources: Sources, part: Part) -> Iterator[_Piece]:
    prompt, table = sources.prompt, sources.sentences
    if len(table) < _FEWEST_SENTENCES:
        table = sources_table(prompt, sources.heat, "word")
    for row in table.itertuples():
        tokens = np.flatnonzero(prompt.tokens_in((row.start, row.end)))
        if 0 < len(tokens) < len(prompt.offsets):
            yield _Piece(row.text, part.first + tokens, row.heat, "heat")


def _name_of(block: tuple[tuple[int, int], ...], input: Input) -> str:
    if input.labels:
        return _titled(input, input.labels[block[0][0]])
    if input.rate and len(block) == 1:
        return _titled(input, "{:.2f}–{:.2f} s".format(*(end / input.rate for end in block[0])))
    axes = ["positions"] if len(block) == 1 else [*["frames"] * (len(block) - 2), "y", "x"]
    return _titled(
        input, ", ".join(f"{axis} {a}–{b - 1}" for axis, (a, b) in zip(axes, block, strict=True))
    )


def _titled(input: Input, name: str) -> str:
    name = name.strip() or repr(name)
    return f"{input.title}: {name}" if input.title else name

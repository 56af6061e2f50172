"""The `Explanation`s of one question. Each costs a pull for each of its rows, when first needed.

A row of an answer's matrix is one token. A long answer to a long prompt is shown by spans, whose
rows are sums of those.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch

from knowmat.api.matrix import KnowledgeMatrix, lazy_matrix
from knowmat.core.classes import Outputs
from knowmat.explain.explanation import explanation_of
from knowmat.explain.prompt import pieces_of, span_in
from knowmat.explain.sources import (
    Credit,
    by_token,
    heat_of,
    mean_over_depths,
    routed_heat,
    sources_table,
)
from knowmat.quiver import MatMul
from knowmat.report.inputs import Input
from knowmat.report.record import Explanation, Prompt, Routes, Sources, Span

# Rows times the tokens that the model reads: of a first explanation, and of a page.
_AT_ONCE, _FOR_A_PAGE = 4096, 24_000
_SHORT_TEXT = 128  # Tokens. Past that, a grid of them cannot be read.
_FEWEST_SPANS, _MOST_SPANS = 4, 64


class Views:
    """`notes` are fields of each `Explanation`.

    Attributes:
        first: of the target, of each token of a short answer, or of a long one as a whole.
    """

    def __init__(
        self,
        drawn: KnowledgeMatrix,
        against: int | None,
        inputs: list[Input],
        prompt: Prompt | None,
        tokens: Sequence[str],
        **notes: object,
    ) -> None:
        self.drawn, self.against, self.prompt = drawn, against, prompt
        self._inputs, self._tokens, self._notes = inputs, tokens, notes
        self._read = sum(
            len(part.ids or ()) for part in drawn.parts if "input_ids" in str(part.key)
        )
        is_answer = drawn.about.readout.answer is not None
        is_long = self._read > _SHORT_TEXT or len(tokens) * self._read > _AT_ONCE
        self.is_long = is_long and prompt is not None and bool(tokens)
        if self.is_long:
            first = self._of_sums(np.ones((1, len(tokens))), ["".join(tokens)])
        else:
            first = self._explanation(drawn, drawn.classes if is_answer else (), is_fresh=True)
        self.first = first  # Its sources are found from it.
        self.first = replace(first, sources=self._sources())

    @cached_property
    def each_token(self) -> Explanation:
        return self._explanation(self.drawn, self.drawn.classes) if self.is_long else self.first

    @cached_property
    def page(self) -> Explanation:
        """With a row for all that a reader can pick."""
        if not self._tokens:
            others = [index for index in self.drawn.classes if index != self.against]
            is_whole = len(self.first.classes) == len(self.drawn.classes)
            return self.first if is_whole else self._explanation(self.drawn, others)
        found, count = self.first, len(self._tokens)
        starts = list(range(count + 1))
        if self.is_long:
            starts = self._cuts(int(np.clip(_FOR_A_PAGE // self._read, _FEWEST_SPANS, _MOST_SPANS)))
            rows = np.add.reduceat(np.eye(count), starts[:-1])
            found = self._of_sums(rows, ["".join(self._tokens[a:b]) for a, b in pairwise(starts)])
        if self.prompt is None or self.first.sources is None:
            return found
        each = self._credits(found)
        depths = mean_over_depths(each.prompt, self.prompt)
        routes = Routes(depths, each.prompt[:, 0], each.answer, starts)
        return replace(found, sources=replace(self.first.sources, routes=routes))

    def heat(self, part: str | Span | None) -> np.ndarray:
        """For each token of the prompt. `part` is of the answer."""
        assert self.prompt is not None
        if not self._tokens:
            depths = self.first.explained_maps()["input_ids"]
            cells, prompt = by_token(depths)[0, :, : len(self.prompt.offsets)], self.prompt
            if (read := float(depths.readout[0, 0])) < len(prompt.offsets):  # It may be NaN.
                prompt = replace(prompt, read=int(read))
            return heat_of(cells, prompt)
        weights = np.ones(len(self._tokens))
        if part is not None:
            start, end = span_in("".join(self._tokens), part, "answer")
            ends = np.cumsum(list(map(len, self._tokens)))
            starts = np.append(0, ends[:-1])  # A character's first bytes are tokens with no text.
            weights *= (np.maximum(ends, starts + 1) > start) & (starts < end)
        return routed_heat(weights, self._credit, self.prompt)

    def _credit(self, weights: np.ndarray) -> Credit:
        found = self.first
        if self.is_long:
            found = found if (weights == 1).all() else self._of_sums(weights[None], ["a part"])
            weights = np.ones(1)
        each = self._credits(found)
        return Credit(np.tensordot(weights, each.prompt, 1), weights @ each.answer)

    def _credits(self, found: Explanation) -> Credit:
        """With a first axis for its rows. The answer's last token is no input."""
        cells, count = by_token(found.maps["input_ids"]), len(self._tokens)
        decoder = found.maps.get("decoder_input_ids")
        written = (cells if decoder is None else by_token(decoder))[:, 0]
        written = np.pad(written[:, written.shape[1] - count + 1 :], ((0, 0), (0, 1)))
        assert self.prompt is not None
        return Credit(cells[..., : len(self.prompt.offsets)], written)

    def _sources(self) -> Sources | None:
        if self.prompt is None or not self.prompt.is_own.any():
            return None
        if not (heat := self.heat(None)).any():  # It is the same in the baseline.
            return None
        return Sources(self.prompt, heat, sources_table(self.prompt, heat, "sentence"))

    def _cuts(self, most: int) -> list[int]:
        """The ends of at most so many runs of the answer's tokens: after sentences, or words."""
        text, ends = "".join(self._tokens), list(accumulate(map(len, self._tokens)))

        def cuts_after(by: str) -> list[int]:
            inner = {int(np.searchsorted(ends, end)) + 1 for _, end in pieces_of(text, by)[:-1]}
            return sorted({0, *inner, len(ends)})

        words, sentences = cuts_after("word"), cuts_after("sentence")
        cuts = sentences if len(words) > most + 1 and len(sentences) > most / 2 else words
        kept = np.linspace(0, len(cuts) - 1, min(len(cuts), most + 1)).round().astype(int)
        return [cuts[place] for place in kept]

    def _of_sums(self, weights: np.ndarray, names: Sequence[str]) -> Explanation:
        """`weights` is (sums, the answer's tokens)."""
        drawn = self.drawn
        assert drawn.inside is not None and drawn.inside.traced is not None
        traced = drawn.inside.traced
        trace, sums = traced.trace, torch.tensor(weights.T).to(traced.trace.x)
        with traced.computing():
            trace = replace(
                trace,
                quiver=trace.quiver.then(MatMul((1, len(sums)), (1, len(names)), sums)),
                output=trace.output @ sums,
                start=None if trace.start is None else trace.start @ sums,
            )
            about = replace(drawn.about, outputs=Outputs())
            options = drawn.rule, traced.backend, traced.max_memory, names, about
            matrix = lazy_matrix(trace, drawn.input, None, *options, baseline=drawn.baseline)
        return self._explanation(matrix, matrix.classes, is_fresh=True)

    def _explanation(
        self, matrix: KnowledgeMatrix, others: Sequence[int], is_fresh: bool = False
    ) -> Explanation:
        found = explanation_of(
            matrix, matrix.classes[0], self.against, others, is_fresh, self._inputs
        )
        return replace(found, **self._notes)  # type: ignore[arg-type]

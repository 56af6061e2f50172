"""`Explained`: what `explain` returns."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.text import json_values
from knowmat.explain.check import Check
from knowmat.explain.prompt import Pieces
from knowmat.explain.question import Question
from knowmat.explain.sources import sources_table
from knowmat.explain.views import Views
from knowmat.report import files
from knowmat.report.explanation_plot import plot_explanation
from knowmat.report.explanation_text import explanation_record, explanation_text
from knowmat.report.names import as_title
from knowmat.report.record import Explanation, Span
from knowmat.report.viewer import page_html


class Explained:
    """What `explain` found. Print it, plot it, or leave it last in a notebook's cell.

    Attributes:
        matrix: has a row for the target, for `against`, and for the top five outputs; or one for
            each token of `answer`. With no `against`, a vocabulary's logits are less their mean.
        target, against: output indices.
        answer: what the model wrote or heard, or was given, where all of that is explained.
        prompt: the text that `sources` cuts into pieces: the context of a question if it has one.
    """

    def __init__(self, matrix: KnowledgeMatrix, question: Question, views: Views) -> None:
        self.matrix, self.target, self.against = matrix, matrix.classes[0], views.against
        self.answer = matrix.about.readout.answer
        self.prompt = None if views.prompt is None else views.prompt.text
        self._question, self._views = question, views
        self._checked: pd.DataFrame | None = None

    @leaves_as_found
    def heatmap(self) -> Any:
        """That of the target less `against`, or a row for each token of `answer`.

        With a baseline, it is in the output's units. Several inputs give a dict, with the map of
        each under its position or key.
        """
        if self.answer is None:
            found = self._views.first.explained_maps()
            maps = {key: own.heatmap()[0] for key, own in found.items()}
        else:
            maps = {key: own.heatmap() for key, own in self._views.each_token.maps.items()}
        return maps if len(maps) > 1 else maps.popitem()[1]

    @leaves_as_found
    def sources(self, of: str | Span | None = None, by: Pieces = "sentence") -> pd.DataFrame:
        """The pieces of `prompt`, the strongest first: their `text`, `start`, `end` and `heat`.

        Heat is a share of the credit that raises the output. What passes through the answer's
        earlier words goes back to the prompt, and a chat template's own tokens have none.

        Args:
            of: a part of `answer`: some of its words, or (start, end). By default all of it.
            by: "word", "sentence" or "paragraph", or a list of your own pieces, each given as `of`
                is.
        """
        if self._views.prompt is None:
            raise InvalidInput(
                "Sources are pieces of a prompt: a text that came with its tokenizer, for a model "
                "that classifies, answers or writes. Here there is none, so use heatmap()."
            )
        if self._views.first.sources is None and self._views.first.baseline:
            raise InvalidInput(
                "The baseline leaves the prompt as it is, so none of the change comes from there. "
                "For its sources, leave out the baseline."
            )
        if of is not None and self.answer is None:
            raise InvalidInput("of= is a part of an answer. Give explain answer= or generate=.")
        return sources_table(self._views.prompt, self._views.heat(of), by)

    @leaves_as_found
    def check(self, count: int = 3) -> pd.DataFrame:
        """Run the model again without each of its strongest parts. Pictures then show the result.

        A part takes what it holds at the baseline. With none, words are left out of a text, and
        any other part becomes zero.

        Args:
            count: how many parts of the input, and how many heads or channels.

        Returns:
            For each `part`, its `estimate`, and the `real` fall of the output, or of the sum of an
            answer's logits. `kind` is "input", "head", "channel" or "unit". `measure` is
            "contribution" for an estimate in the output's units, and else "heat".
        """
        self._checked = Check(self._question, self._views).table(whole(count, "count", 1))
        return self._checked.copy()

    def plot(self) -> Figure:
        return plot_explanation(self._shown(self._views.first))

    @leaves_as_found
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure, or for an .html a page where the reader picks classes and depths.

        A page offers every row of `matrix`, so it needs the model's weights as they were.
        """
        path = Path(path).expanduser()
        if not files.is_page_path(path):
            files.check_figure_path(path, also=".html")
            files.save_figure(self.plot(), path)
            return
        name = as_title(str(self.matrix.about.origin.name))
        files.save_page(page_html(name, [(name, self._shown(self._views.page))]), path)

    def to_dict(self) -> dict[str, Any]:
        """The numbers behind the figure, as JSON values."""
        return json_values(explanation_record(self._shown(self._views.first)))

    def _shown(self, found: Explanation) -> Explanation:
        return replace(found, checked=self._checked)

    def __repr__(self) -> str:
        return explanation_text(self._shown(self._views.first))

    def _repr_png_(self) -> bytes:
        figure: Any = self.plot()
        return figure._repr_png_()

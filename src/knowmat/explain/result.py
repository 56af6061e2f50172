"""`Explained`: what `explain` returns."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.text import json_values
from knowmat.explain.explanation import explanation_of
from knowmat.report import files
from knowmat.report.explanation_plot import plot_explanation
from knowmat.report.explanation_text import explanation_record, explanation_text
from knowmat.report.record import Explanation
from knowmat.report.viewer import page_html


class Explained:
    """What `explain` found. Print it, plot it, or leave it last in a notebook's cell.

    Attributes:
        matrix: has a row for the target, for `against`, and for the top five outputs; or one for
            each token of `answer`. With no `against`, a vocabulary's logits are less their mean.
        target, against: output indices.
        answer: what the model wrote or heard, where all of that is explained.
    """

    def __init__(
        self,
        matrix: KnowledgeMatrix,
        against: int | None,
        drawn: KnowledgeMatrix,
        found: Explanation,
    ) -> None:
        self.matrix, self.target, self.against = matrix, matrix.classes[0], against
        self.answer = matrix.about.readout.answer
        self._drawn, self._found = drawn, found

    def heatmap(self) -> Any:
        """That of the target less `against`, or a row for each token of `answer`.

        With a baseline, it is in the output's units. Several inputs give a dict, with the map of
        each under its position or key.
        """
        if self.answer is None:
            maps = {key: own.heatmap()[0] for key, own in self._found.explained_maps().items()}
        else:
            maps = {key: own.heatmap() for key, own in self._found.maps.items()}
        return maps if len(maps) > 1 else maps.popitem()[1]

    def plot(self) -> Figure:
        return plot_explanation(self._found)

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
        found = self._found
        if len(found.classes) < len(self.matrix.classes):
            others = [index for index in self.matrix.classes if index != self.against]
            every = explanation_of(
                self._drawn, self.target, self.against, others, inputs=found.inputs
            )
            found = replace(
                every, asked_rule=found.asked_rule, why_no_baseline=found.why_no_baseline
            )
        name = str(self.matrix.about.origin.name)
        files.save_page(page_html(name, [(name, found)]), path)

    def to_dict(self) -> dict[str, Any]:
        """The numbers behind the figure, as JSON values."""
        return json_values(explanation_record(self._found))

    def __repr__(self) -> str:
        return explanation_text(self._found)

    def _repr_png_(self) -> bytes:
        figure: Any = self.plot()
        return figure._repr_png_()

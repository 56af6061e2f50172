"""A matrix as a figure, a notebook's cell, text or JSON values, from the rows that those show."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knowmat.api.groups import Groups
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.arguments import whole
from knowmat.core.classes import Classes, Names
from knowmat.core.errors import KnowmatError
from knowmat.core.text import printable
from knowmat.explain.explanation import inputs_explained
from knowmat.explain.labels import listed
from knowmat.explain.outputs import MAX_ROWS, drawn_outputs, outputs
from knowmat.report import terminal
from knowmat.report.charts import input_charts
from knowmat.report.description import Chart
from knowmat.report.features import Labels, apart
from knowmat.report.inputs import shown_inputs
from knowmat.report.record import Output

if TYPE_CHECKING:
    from knowmat.report.drawing import NotebookFigure
    from knowmat.runs.compute import Outcome

_MAX_MATRICES = 5
_MAX_COLUMNS = 5


def plot_matrix(
    matrix: KnowledgeMatrix,
    classes: Classes | str | None = None,
    *,
    against: int | str | None = None,
    names: Names | None = None,
    labels: Labels | None = None,
    patch: int | None = None,
    columns: bool = False,
    groups: Groups | None = None,
    rate: float | None = None,
) -> "NotebookFigure":
    """`KnowledgeMatrix.plot`."""
    from knowmat.report.matrix_plot import plot_charts  # Printing needs no matplotlib.

    chosen = drawn_outputs(matrix, classes, against, names)
    inputs = shown_inputs(matrix, listed(labels), groups, rate)
    patch = None if patch is None else whole(patch, "patch", 1)
    explanation = inputs_explained(matrix, chosen, inputs, heat=not columns)
    return plot_charts(input_charts(explanation, patch))


def matrix_html(matrix: KnowledgeMatrix) -> str:
    """A summary, and the figure of the top three rows."""
    from knowmat.report.pages import cell_html

    try:
        figure, problem = plot_matrix(matrix)._repr_png_(), ""
    except KnowmatError as error:
        # The logits and the bias column are still right, and a traceback would hide them.
        figure, problem = None, str(error)
    return cell_html(repr(matrix)[1:-1], outputs(matrix, "top3"), figure, problem)


def matrix_text(
    matrix: KnowledgeMatrix, classes: Classes | str = "top5", against: int | str | None = None
) -> str:
    chosen = outputs(matrix, classes, against)
    return terminal.summary_text(matrix, chosen, _listed(matrix, chosen[:_MAX_COLUMNS]))


def matrix_record(
    matrix: KnowledgeMatrix, classes: Classes | str = "top5", against: int | str | None = None
) -> dict[str, Any]:
    chosen = outputs(matrix, classes, against)
    return terminal.summary_record(matrix, chosen, _listed(matrix, chosen[:MAX_ROWS]))


def print_outcome(outcome: "Outcome", out: Path | None) -> None:
    """Print what a run computed: each matrix, unless there are many and `out` keeps them."""
    names = [name for name in outcome.names if name in outcome.store]
    if out is None or len(names) <= _MAX_MATRICES:
        for name in names:
            print(matrix_text(outcome.store[name]), end="\n\n")
    if out is not None:
        print(printable(f"{outcome.computed:,} computed; {len(outcome.store):,} in {out}."))


def outcome_record(outcome: "Outcome", out: Path | None, skipped: Sequence[Path]) -> dict[str, Any]:
    store = outcome.store
    return {
        "folder": out,
        "settings": store.settings,
        "computed": outcome.computed,
        "skipped": skipped,
        "failures": outcome.failures,
        "matrices": [matrix_record(apart(store[name])) for name in outcome.names if name in store],
    }


def _listed(matrix: KnowledgeMatrix, chosen: list[Output]) -> list[Chart]:
    """The inputs whose entries can be listed: tokens, and a table's columns. Others cost no row."""
    inputs = [
        input
        for input in shown_inputs(matrix)
        if input.labels is not None or (input.x.ndim <= 2 and not input.rate)
    ]
    return input_charts(inputs_explained(matrix, chosen, inputs, heat=False))

"""Matrices as plain text and as JSON values, and the tables that the terminal shows."""

import io
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import rich.box
import rich.table
from rich.console import Console

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.classes import Classes
from knowmat.core.text import printable, visible
from knowmat.report.chart import Chart, bars, column_charts
from knowmat.report.outputs import MAX_ROWS, Output, aligned, origin_record, outputs, true_label
from knowmat.report.shown import shown_inputs

if TYPE_CHECKING:
    from knowmat.report.blocks import Block
    from knowmat.runs.compute import Outcome

_MAX_MATRICES = 5
_MAX_LINES = 40
_MAX_COLUMNS = 5
_UNWRAPPED = 10_000  # Characters in a line.
_console = partial(Console, markup=False, emoji=False, highlight=False)  # Users' text stays text.


def matrix_record(
    matrix: KnowledgeMatrix, classes: Classes | str = "top5", against: int | str | None = None
) -> dict[str, Any]:
    """What `matrix_text` prints. Rows are read only for a text's or a table's contributions."""
    chosen = outputs(matrix, classes, against)
    entries = [
        {"class": o.index, "name": o.name, "logit": o.logit, "input": o.input, "bias": o.bias}
        for o in chosen
    ]
    record = origin_record(matrix.about)
    if charts := _itemised(matrix, chosen[:MAX_ROWS]):
        kind = "tokens" if all(chart.kind == "tokens" for chart in charts) else "columns"
        record[kind] = [label for chart in charts for label in chart.labels]
        for row, entry in enumerate(entries[:MAX_ROWS]):
            entry["contributions"] = [v for c in charts for v in c.panels[row].values.tolist()]
    return record | {
        "shape": list(matrix.shape),
        "rule": matrix.rule,
        "is_germ": matrix.is_germ,
        "residual": matrix.residual,
        **({} if against is None else {"against": chosen[0].against}),
        "classes": entries,
    }


def matrix_text(
    matrix: KnowledgeMatrix, classes: Classes | str = "top5", against: int | str | None = None
) -> str:
    """The chosen outputs with their input and bias shares, then any tokens or columns."""
    chosen = outputs(matrix, classes, against)
    charts = _itemised(matrix, chosen[:_MAX_COLUMNS])
    rows, columns = matrix.shape
    facts = [f"{rows:,} × {columns:,} matrix", f"rule {matrix.rule}"]
    if matrix.residual is not None:
        facts.append(f"residual {matrix.residual:.1e}")
    origin = matrix.about.origin
    about = [visible(str(text)) for text in (origin.name, origin.model) if text is not None]
    defaults = map(visible, origin.defaults or ())
    numbers = aligned(*(number for o in chosen for number in (o.logit, o.input, o.bias)))
    shares = [
        [str(o.index), visible(o.name, 50), *numbers[3 * n : 3 * n + 3]]
        for n, o in enumerate(chosen)
    ]
    parts = [
        "\n".join(filter(None, [", ".join(about), ", ".join(facts), *defaults])),
        table(["class", "name", "logit", "= input", "+ bias"], shares, left={1}),
    ]
    return "\n\n".join(parts + list(map(_items_text, charts)))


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
        "matrices": [matrix_record(store[name]) for name in outcome.names if name in store],
    }


def listing(matrices: Mapping[str, KnowledgeMatrix], names: Iterable[str]) -> str:
    """One line for each named matrix, with its top class. No row is read."""
    lines = []
    for name in names:
        matrix = matrices[name]
        top, residual = outputs(matrix, "top1")[0], matrix.residual
        lines.append(
            [
                visible(name, 400),
                visible(true_label(matrix.about) or "", 30),
                str(top.index),
                visible(top.name, 30),
                *aligned(top.logit, top.input, top.bias),
                "" if residual is None else f"{residual:.1e}",
            ]
        )
    header = ["input", "label", "top", "name", "logit", "= input", "+ bias", "residual"]
    return table(header, lines, left={0, 3})


def table(header: Sequence[str], lines: Sequence[Sequence[str]], left: set[int]) -> str:
    """Columns aligned to the right, but for those in `left`. Empty columns are dropped."""
    filled = [i for i in range(len(header)) if any(line[i] for line in lines)]
    columns = [(header[i], "left" if i in left else "right") for i in filled]
    file = io.StringIO()
    console = _console(file=file, width=_UNWRAPPED, force_terminal=False, force_jupyter=False)
    console.print(_grid(columns, ([line[i] for i in filled] for line in lines), box=None))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines()) if filled else ""


def print_tables(blocks: Iterable["Block"]) -> None:
    """Print a study's tables under their titles, wrapped to the terminal's width."""
    from knowmat.report.blocks import Table, text  # It imports SciPy, which is slow.

    console = _console()
    if not console.is_terminal:
        console.width = 200
    for block in blocks:
        if isinstance(block, Table):
            columns = [(text(column), "left") for column in block.columns]
            rows = (map(text, row) for row in block.rows)
            console.print(text(block.title), style="bold")
            console.print(_grid(columns, rows, box=rich.box.SIMPLE_HEAD), "")


def _grid(
    columns: Iterable[tuple[str, Any]], rows: Iterable[Iterable[str]], box: rich.box.Box | None
) -> rich.table.Table:
    grid = rich.table.Table(box=box, show_edge=False, pad_edge=False)
    for name, side in columns:
        grid.add_column(name, justify=side, overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def _itemised(matrix: KnowledgeMatrix, chosen: list[Output]) -> list[Chart]:
    """The inputs whose entries can be listed: tokens, and the columns of a table."""
    listed = [
        shown
        for shown in shown_inputs(matrix)
        if shown.labels is not None or (shown.input.ndim <= 2 and not shown.rate)
    ]
    return column_charts(matrix, chosen, listed, None) if listed else []


def _items_text(chart: Chart) -> str:
    """A line for each token or column, in their own order, and a column for each class."""
    names, values = bars(chart, _MAX_LINES, in_order=True)
    shown = min(_MAX_LINES, len(chart.labels))
    quoted = '"{}"' if chart.kind == "tokens" else "{}"
    names[:shown] = [quoted.format(visible(name, 30)) for name in names[:shown]]
    cells = np.reshape(aligned(*values.T.ravel()), (len(names), -1)).tolist()
    header = [
        visible(chart.title, 30) or chart.unit,
        *(visible(panel.title, 24) for panel in chart.panels),
    ]
    return table(header, [[name, *line] for name, line in zip(names, cells, strict=True)], left={0})

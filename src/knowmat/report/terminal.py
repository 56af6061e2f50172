"""Matrices as plain text and as JSON values, and the tables that the terminal shows."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import rich.box
import rich.table
from rich.console import Console

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.text import visible
from knowmat.report.description import Chart
from knowmat.report.names import shortened
from knowmat.report.record import Output, aligned, origin_record, true_label

if TYPE_CHECKING:
    from knowmat.report.blocks import Block

_MAX_LINES = 40
_UNWRAPPED = 10_000  # Characters in a line.
_console = partial(Console, markup=False, emoji=False, highlight=False)  # Users' text stays text.


def summary_record(
    matrix: KnowledgeMatrix, chosen: list[Output], charts: list[Chart]
) -> dict[str, Any]:
    """What `summary_text` prints."""
    entries = [
        {"class": o.index, "name": o.name, "logit": o.logit, "input": o.input, "bias": o.bias}
        for o in chosen
    ]
    record = origin_record(matrix.about)
    if charts:
        kind = "tokens" if all(chart.kind == "tokens" for chart in charts) else "columns"
        record[kind] = [label for chart in charts for label in chart.labels]
        rows = np.concatenate([chart.values for chart in charts], 1)
        for entry, row in zip(entries, rows, strict=False):
            entry["contributions"] = row.tolist()
    if baseline := chosen[0].baseline:
        record["baseline"] = baseline.words
    return record | {
        "shape": list(matrix.shape),
        "rule": matrix.rule,
        "is_germ": matrix.is_germ,
        "residual": matrix.residual,
        **({} if chosen[0].against is None else {"against": chosen[0].against}),
        "classes": entries,
    }


def summary_text(matrix: KnowledgeMatrix, chosen: list[Output], charts: list[Chart]) -> str:
    """The chosen outputs with their input and bias shares, then any tokens or columns."""
    rows, columns = matrix.shape
    facts = [f"{rows:,} × {columns:,} matrix", f"rule {matrix.rule}"]
    if baseline := chosen[0].baseline:
        facts.append(baseline.fact)
    if matrix.residual is not None:
        facts.append(f"residual {matrix.residual:.1e}")
    origin = matrix.about.origin
    about = [visible(str(text)) for text in (origin.name, origin.model) if text is not None]
    defaults = map(visible, origin.defaults or ())
    numbers = aligned(*(number for o in chosen for number in (o.logit, *o.shares.values())))
    shares = [
        [str(o.index), visible(o.name, 50), *numbers[3 * n : 3 * n + 3]]
        for n, o in enumerate(chosen)
    ]
    parts = [
        "\n".join(filter(None, [", ".join(about), ", ".join(facts), *defaults])),
        table(["class", "name", *_sum_header(chosen[0])], shares, left={1}),
    ]
    return "\n\n".join(parts + list(map(_items_text, charts)))


def listing(matrices: Iterable[tuple[str, KnowledgeMatrix, Output]]) -> str:
    """One line for each matrix, from its name and its top class."""
    header, lines = [], []
    for name, matrix, top in matrices:
        header = ["input", "label", "top", "name", *_sum_header(top), "residual"]
        label = visible(true_label(matrix.about) or "", 30)
        residual = "" if matrix.residual is None else f"{matrix.residual:.1e}"
        numbers = aligned(top.logit, *top.shares.values())
        lines.append(
            [visible(name, 400), label, str(top.index), visible(top.name, 30), *numbers, residual]
        )
    return table(header, lines, left={0, 3})


def _sum_header(output: Output) -> list[str]:
    first, second = output.shares
    return ["logit", f"= {first}", f"+ {second}"]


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


def _items_text(chart: Chart) -> str:
    """A line for each token or column, in their own order, and a column for each class."""
    is_text = chart.kind == "tokens"
    labels = [f'"{visible(name, 30)}"' for name in chart.names] if is_text else chart.names
    names, values = replace(chart.bars, names=labels, count=_MAX_LINES, order="place").drawn()
    names = names if is_text else shortened(names, 40)
    cells = np.reshape(aligned(*values.T.ravel()), (len(names), -1)).tolist()
    header = [visible(chart.bars.title, 30), *(visible(o.name, 24) for o in chart.outputs)]
    return table(header, [[name, *line] for name, line in zip(names, cells, strict=True)], left={0})

"""A matrix or a store as plain text and as JSON values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from rich.cells import cell_len

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.classes import Classes
from knowmat.report.view import (
    MAX_ROWS,
    Output,
    View,
    aligned,
    bars,
    largest,
    matrix_view,
    outputs,
    visible,
)

_MAX_LINES = 40
_MAX_COLUMNS = 5


def matrix_record(
    matrix: KnowledgeMatrix, classes: Classes | str = "top5", against: int | None = None
) -> dict[str, Any]:
    """What `matrix_text` prints. Rows are read only for a text's or a table's contributions."""
    chosen = outputs(matrix, classes, against)
    entries = [
        {"class": o.index, "name": o.name, "logit": o.logit, "input": o.input, "bias": o.bias}
        for o in chosen
    ]
    about = matrix.provenance
    record: dict[str, Any] = {key: about[key] for key in ("name", "label", "model") if key in about}
    if view := _itemised(matrix, chosen[:MAX_ROWS], against):
        record["tokens" if view.kind == "tokens" else "columns"] = list(view.labels)
        for entry, panel in zip(entries, view.panels, strict=False):
            entry["contributions"] = panel.values.tolist()
    return record | {
        "shape": list(matrix.shape),
        "rule": matrix.rule,
        "is_germ": matrix.is_germ,
        "residual": matrix.residual,
        **({} if against is None else {"against": against}),
        "classes": entries,
    }


def matrix_text(
    matrix: KnowledgeMatrix, classes: Classes | str = "top5", against: int | None = None
) -> str:
    """The chosen outputs with their input and bias shares, then any tokens or columns."""
    chosen = outputs(matrix, classes, against)
    view = _itemised(matrix, chosen[:_MAX_COLUMNS], against)
    rows, columns = matrix.shape
    facts = [f"{rows:,} × {columns:,} matrix", f"rule {matrix.rule}"]
    facts += [] if matrix.residual is None else [f"residual {matrix.residual:.1e}"]
    about = [
        visible(str(matrix.provenance[k])) for k in ("name", "model") if k in matrix.provenance
    ]
    numbers = aligned(*(number for o in chosen for number in (o.logit, o.input, o.bias)))
    shares = [
        [str(o.index), visible(o.name, 50), *numbers[3 * n : 3 * n + 3]]
        for n, o in enumerate(chosen)
    ]
    parts = [
        "\n".join(filter(None, [", ".join(about), ", ".join(facts)])),
        table(["class", "name", "logit", "= input", "+ bias"], shares, left={1}),
    ]
    return "\n\n".join(parts + ([_items_text(view)] if view else []))


def listing(matrices: Mapping[str, KnowledgeMatrix], names: Iterable[str]) -> str:
    """One line for each named matrix, with its top class. No row is read."""
    lines = []
    for name in names:
        matrix = matrices[name]
        top, residual = outputs(matrix, "top1")[0], matrix.residual
        lines.append(
            [
                visible(name, 400),
                str(matrix.provenance.get("label", "")),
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
    columns = []
    for position, cells in enumerate(zip(header, *lines, strict=True)):
        if any(cells[1:]):
            width = max(map(cell_len, cells))
            gaps = [(" " * (width - cell_len(cell)), cell) for cell in cells]
            columns.append([cell + gap if position in left else gap + cell for gap, cell in gaps])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _itemised(matrix: KnowledgeMatrix, chosen: list[Output], against: int | None) -> View | None:
    if "tokens" in matrix.provenance or "columns" in matrix.provenance or matrix.input.ndim <= 2:
        return matrix_view(matrix, [output.index for output in chosen], against)
    return None


def _items_text(view: View) -> str:
    """A line for each token or column, in their own order, and a column for each class."""
    shown = np.sort(largest(view, _MAX_LINES))
    names, values = bars(view, shown)
    quoted = '"{}"' if view.kind == "tokens" else "{}"
    names[: len(shown)] = [quoted.format(visible(name, 30)) for name in names[: len(shown)]]
    cells = np.reshape(aligned(*values.T.ravel()), (len(names), -1)).tolist()
    header = [view.unit, *(visible(panel.title, 24) for panel in view.panels)]
    return table(header, [[name, *line] for name, line in zip(names, cells, strict=True)], left={0})

"""An explanation as plain text and as JSON values."""

from dataclasses import replace
from typing import Any

import numpy as np

from knowmat.core.text import printable, visible
from knowmat.core.tokens import named_apart
from knowmat.report import breakdown
from knowmat.report.chart import Chart, as_array, column_charts
from knowmat.report.heat import has_heat_map, heat_chart
from knowmat.report.outputs import Output, aligned, origin_record, outputs
from knowmat.report.record import Explanation
from knowmat.report.shown import Shown, shown_inputs
from knowmat.report.terminal import table

_MAX_LINES = 20


def explained_output(explanation: Explanation) -> Output:
    return outputs(explanation.matrix, [explanation.target], explanation.against)[0]


def input_charts(explanation: Explanation, of_answer: bool = False) -> list[tuple[Shown, Chart]]:
    """Each input's heat map, or its columns where it has none.

    Args:
        of_answer: give a panel for each class, in place of one for the target.
    """
    matrix, found = explanation.matrix, []
    chosen = outputs(matrix, explanation.classes) if of_answer else [explained_output(explanation)]
    for shown in shown_inputs(matrix):
        depths = explanation.explained_maps().get(shown.key)
        if of_answer and shown.key is not None:
            depths = explanation.maps[shown.key]
        if depths is not None and has_heat_map(shown, depths):
            found.append((shown, heat_chart(shown, chosen, depths)))
        else:
            found.append((shown, column_charts(matrix, chosen, [shown], None)[0]))
    return found


def with_tokens_named(chart: Chart) -> Chart:
    """For a grid, where tokens stand apart and one with no text of its own needs a name."""
    is_text = chart.kind == "tokens"
    return replace(chart, labels=tuple(named_apart(chart.labels))) if is_text else chart


def explanation_record(explanation: Explanation) -> dict[str, Any]:
    matrix, readout = explanation.matrix, explanation.matrix.about.readout
    output = explained_output(explanation)
    asked = {
        "answer": readout.answer,
        "position": readout.position,
        "asked_rule": explanation.asked_rule,
    }
    record = origin_record(matrix.about) | {k: v for k, v in asked.items() if v is not None}
    if "answer" in record or "position" in record:
        record["cut"] = readout.cut_after is not None
    record |= {
        "rule": matrix.rule,
        "centred": bool(readout.centred),
        "defaults": matrix.about.origin.defaults or (),
        "target": explanation.target,
        "against": explanation.against,
        "classes": [
            {"class": o.index, "name": o.name, "logit": o.logit}
            for o in outputs(matrix, explanation.classes)
        ],
        "logit": output.logit,
        "input": output.input,
        "bias": output.bias,
        "residual": matrix.residual,
        "inputs": [
            _input_record(explanation, shown, chart)
            for shown, chart in input_charts(explanation, explanation.answer is not None)
        ],
        "biases": {},
    }
    if explanation.answer is not None:  # Biases and heads would be those of its first token alone.
        return record
    record["biases"] = {name: explanation.explained(v) for name, v in explanation.biases.items()}
    if parts := explanation.ranking:
        values = as_array(explanation.explained(parts.values))
        record[f"{parts.kind}s"] = [
            {"layer": parts.places[i][0], parts.kind: parts.places[i][1], "contribution": values[i]}
            for i in np.argsort(-np.abs(values), kind="stable")
        ]
    return record


def _input_record(explanation: Explanation, shown: Shown, chart: Chart) -> dict[str, Any]:
    values = np.stack([panel.values for panel in chart.panels])
    record: dict[str, Any] = {"key": shown.key, "of": chart.quantity, "per": chart.unit}
    record["values"] = values if explanation.answer is not None else values[0]
    if chart.labels:
        record["tokens" if chart.kind == "tokens" else "columns"] = list(chart.labels)
    if depths := explanation.explained_maps().get(shown.key):
        has_tokens = chart.kind == "tokens" and chart.quantity == "heat"
        record["depths"] = [
            {"layer": cut.name, "total": cut.total[0], "unplaced": cut.unplaced[0]}
            | ({"tokens": breakdown.by_token(depths, cut)[0]} if has_tokens else {})
            for cut in depths.maps
        ]
    return record


def explanation_text(explanation: Explanation) -> str:
    """The output and its shares, then any tokens or columns, the biases and the top parts."""
    origin, output = explanation.matrix.about.origin, explained_output(explanation)
    name, facts = visible(str(origin.name or "")), breakdown.facts(explanation)
    if explanation.answer is not None:
        heading = [name, facts, f"Answer: {printable(explanation.answer, keep='')}"]
        return "\n".join(filter(None, heading)) + f"\n\n{_answer_text(explanation)}"
    facts += f" · top class: {visible(breakdown.top_class(explanation))}"
    parts = ["\n".join(filter(None, [name, facts, f"{visible(output.name)}: {output.caption}"]))]
    for _, chart in input_charts(explanation):
        if not chart.labels:
            continue
        values = chart.panels[0].values
        shown = np.sort(np.argsort(-np.abs(values), kind="stable")[:_MAX_LINES])
        title = chart.title or chart.unit
        if len(shown) < len(values):
            title += f" (the largest {len(shown)} of {len(values):,})"
        names = [_entry_name(chart, index) for index in shown]
        parts.append(_table(title, chart.quantity, names, values[shown]))
    for bars in filter(None, (breakdown.bias_bars(explanation), breakdown.part_bars(explanation))):
        names, values = bars.largest(as_array(explanation.explained(bars.values)))
        parts.append(_table(bars.title, "contribution", list(map(visible, names)), values))
    return "\n\n".join(parts)


def _answer_text(explanation: Explanation) -> str:
    """A line for each token of the answer, with what raises it most in each input."""
    charts = [chart for _, chart in input_charts(explanation, of_answer=True)]
    lines = []
    for row, output in enumerate(outputs(explanation.matrix, explanation.classes)):
        line = [visible(output.name, 30), *aligned(output.logit)]
        for chart in charts:
            values = chart.panels[row].values.ravel()
            top = np.argsort(-values, kind="stable")[: 3 if chart.labels else 1]
            line.append(" ".join(_entry_name(chart, i) for i in top if values[i] > 0))
        lines.append(line)
    header = [
        "answer",
        "logit",
        *(f"most from {c.title}" if c.title else "most from" for c in charts),
    ]
    return table(header, lines, left={0, *range(2, len(header))})


def _entry_name(chart: Chart, index: int) -> str:
    if chart.strip is not None:
        place = (index + 0.5) * chart.strip.end / chart.strip.image.shape[1]
        return f"{place:.2f} s" if chart.strip.rate else f"position {place:.0f}"
    if not chart.labels:
        return f"cell {index}"
    name = visible(chart.labels[index], 30)
    if chart.kind != "tokens":
        return name
    return f'"{name}"' if name else visible(named_apart(chart.labels[index:])[0])


def _table(title: str, quantity: str, names: list[str], values: np.ndarray) -> str:
    lines = list(zip(names, aligned(*values), strict=True))
    return table([visible(title), quantity], lines, left={0})

"""An explanation as plain text and as JSON values."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from knowmat.core.text import OF_PROSE, printable, visible
from knowmat.core.tokens import named_apart
from knowmat.report import breakdown
from knowmat.report.charts import input_charts
from knowmat.report.description import Bars, Chart
from knowmat.report.names import as_title, shortened
from knowmat.report.record import Explanation, aligned, as_array, origin_record
from knowmat.report.terminal import table
from knowmat.report.tested import checked_rows, has_sentences, sources_rows

if TYPE_CHECKING:
    import pandas as pd


def explanation_record(explanation: Explanation) -> dict[str, Any]:
    about, readout, output = explanation.about, explanation.about.readout, explanation.explained[0]
    asked = {
        "answer": readout.answer,
        "position": readout.position,
        "asked_rule": explanation.asked_rule,
        "baseline": explanation.baseline and explanation.baseline.words,
        "why_no_baseline": explanation.why_no_baseline or None,
    }
    record = origin_record(about) | {k: v for k, v in asked.items() if v is not None}
    if "answer" in record or "position" in record:
        record["cut"] = readout.cut_after is not None
    record |= {
        "rule": explanation.rule,
        "centred": bool(readout.centred),
        "defaults": about.origin.defaults or (),
        "target": output.index,
        "against": output.against,
        "classes": [
            {"class": o.index, "name": o.name, "logit": o.logit} for o in explanation.outputs
        ],
        "logit": output.logit,
        "input": output.input,
        "bias": output.bias,
        "residual": explanation.residual,
        "inputs": [_input_record(explanation, chart) for chart in input_charts(explanation)],
        "biases": {},
    }
    if explanation.sources is not None:
        record["sources"] = explanation.sources.sentences.to_dict("records")
    if explanation.checked is not None:
        record["check"] = explanation.checked.to_dict("records")
    if explanation.answer is not None:  # Biases and heads would be those of its first token alone.
        return record
    record["biases"] = {
        k: explanation.rows_for([output], v)[0] for k, v in explanation.biases.items()
    }
    if parts := explanation.ranking:
        values = as_array(explanation.rows_for([output], parts.values)[0])
        record[f"{parts.kind}s"] = [
            {"layer": parts.places[i][0], parts.kind: parts.places[i][1], "contribution": values[i]}
            for i in np.argsort(-np.abs(values), kind="stable")
        ]
    return record


def _input_record(explanation: Explanation, chart: Chart) -> dict[str, Any]:
    key = chart.input.key
    record: dict[str, Any] = {"key": key, "of": chart.measure, "per": chart.unit}
    record["values"] = chart.values if explanation.answer is not None else chart.values[0]
    if chart.labels:
        record["tokens" if chart.kind == "tokens" else "columns"] = list(chart.labels)
    if chart.entries:
        record["entries"] = list(chart.entries)
    if chart.input.summed and chart.input.summed.members:
        record["summed"] = dict(chart.input.summed.members)
    if key in explanation.maps:
        has_tokens = chart.kind == "tokens" and chart.quantity == "heat"
        record["depths"] = [
            {"layer": cut.name, "total": cut.total[0], "unplaced": cut.unplaced[0]}
            | ({"tokens": chart.at_depth(cut)[0]} if has_tokens else {})
            for cut in explanation.maps_for(explanation.explained[:1], key).maps
        ]
    return record


def explanation_text(explanation: Explanation) -> str:
    """The output, then any sources, and what real runs have found."""
    parts = [_output_text(explanation)]
    if explanation.sources is not None and has_sentences(explanation):
        parts.append(sources_text(explanation.sources.sentences, "sources"))
    if explanation.checked is not None:
        parts.append(table(*checked_rows(explanation, 60), left={0}))
    return "\n\n".join(parts)


def sources_text(sources: "pd.DataFrame", title: str) -> str:
    return table(*sources_rows(sources, title, 90), left={0})


def _output_text(explanation: Explanation) -> str:
    """Its shares, then any tokens or columns, the biases and the top parts."""
    origin, output = explanation.about.origin, explanation.explained[0]
    name, facts = visible(as_title(str(origin.name or ""))), breakdown.facts(explanation)
    if explanation.answer is not None:
        heading = [name, facts, f"Answer: {printable(explanation.answer, OF_PROSE)}"]
        lines = "\n".join(filter(None, heading))
        if has_sentences(explanation) and explanation.texts == [explanation.answer]:
            return lines  # Its sources say more than its strongest tokens would.
        return f"{lines}\n\n{_answer_text(explanation)}"
    facts += explanation.top_class and f" · top class: {visible(explanation.top_class)}"
    why, total = visible(explanation.why_no_baseline, 400), visible(output.name)
    parts = ["\n".join(filter(None, [name, facts, why, f"{total}: {output.headline}"]))]
    for chart in input_charts(explanation):
        if not chart.labels:
            continue
        if chart.is_waterfall:
            parts.append(_waterfall_text(chart))
            continue
        names = [_entry_name(chart, index) for index in range(len(chart.labels))]
        names = names if chart.kind == "tokens" else shortened(chart.labels, 40)
        bars = replace(chart.bars, names=names, order="place", rest=None, has_bias=False)
        if bars.count < len(names):
            bars = replace(bars, title=f"{bars.title} (the largest {bars.count} of {len(names):,})")
        parts.append(_table(bars, chart.measure))
    for bars in breakdown.inner_bars(explanation, [output]):
        own = _table(replace(bars, names=list(map(visible, bars.names))), "contribution")
        parts.append(f"{own}\n{bars.note}".rstrip())
    return "\n\n".join(parts)


def _waterfall_text(chart: Chart) -> str:
    (fall,) = chart.waterfalls
    steps, levels = aligned(*fall.steps), aligned(*fall.levels)
    lines = [
        (fall.start_name, "", levels[0]),
        *zip(shortened(fall.names, 40), steps, levels[1:], strict=True),
        (fall.end_name, "", levels[-1]),
    ]
    return table([visible(chart.bars.title), "contribution", "sum so far"], lines, left={0})


def _answer_text(explanation: Explanation) -> str:
    """A line for each token of the answer, with what raises it most in each input."""
    charts, lines = input_charts(explanation), []
    for row, output in enumerate(explanation.explained):
        numbers = [output.logit, output.bias] if output.baseline else [output.logit]
        line = [visible(output.name, 30), *aligned(*numbers)]
        for chart in charts:
            values = chart.values[row].ravel()
            top = np.argsort(-values, kind="stable")[: 3 if chart.labels else 1]
            line.append(" ".join(_entry_name(chart, i) for i in top if values[i] > 0))
        lines.append(line)
    sources = (f"most from {chart.input.title}".rstrip() for chart in charts)
    header = ["answer", "logit", *(["at the baseline"] if explanation.baseline else []), *sources]
    return table(header, lines, left={0, *range(len(header) - len(charts), len(header))})


def _entry_name(chart: Chart, index: int) -> str:
    if chart.strip is not None:
        place = (index + 0.5) * chart.strip.end / chart.strip.image.shape[1]
        return f"{place:.2f} s" if chart.input.rate else f"position {place:.0f}"
    if chart.kind == "map":
        down, across = (chart.cell * n for n in divmod(index, chart.values.shape[2]))
        return chart.frames.place(down, across) if chart.frames else f"y {down}, x {across}"
    name = visible(chart.labels[index], 30)
    if chart.kind != "tokens":
        return name
    return f'"{name}"' if name else visible(named_apart(chart.labels[index:])[0])


def _table(bars: Bars, quantity: str) -> str:
    names, (values,) = bars.drawn()
    lines = list(zip(names, aligned(*values), strict=True))
    return table([visible(bars.title), quantity], lines, left={0})

"""One page that loads nothing, where the reader picks a sample, two classes and a depth.

What the reader picks, a class or one less another, is one of a sample's `offers`. Lists named
`limits`, `warnings`, `choices`, `ranges` and `values` have an entry for each offer. Those named
`rows` have one for each class, and viewer.js subtracts two of them. The classes of an answer are
its tokens or spans. They are not compared, and viewer.js sums a run of them.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, TypeVar

import numpy as np

from knowmat.core.text import OF_PROSE, printable, visible
from knowmat.report import breakdown, colours
from knowmat.report.charts import column_chart, heat_chart
from knowmat.report.description import Bars, Chart, Curves, as_planes, colour_limit
from knowmat.report.inputs import Input
from knowmat.report.names import as_title
from knowmat.report.pages import TEMPLATES, photograph_url
from knowmat.report.record import Explanation, Output, as_array
from knowmat.report.tested import checked_rows
from knowmat.report.token_lines import without_placeholders

_COMPARED = 6  # Classes that are offered for comparison, beside the one that was asked for.
_SUM = "the contributions{} and the later biases sum to the output"
_DIFFERENCE = "the contributions{} sum to the output less the baseline's"
_NOISE = 1e-5  # A sum below this share of the outputs is shown as zero.
_FEW_NUMBERS = 500
_MOST_NUMBERS = 1_000_000  # Of a text's depths, in 2.7 MB. Past that, some depths are left out.
_Drawn = TypeVar("_Drawn", Chart, Bars, Curves)


def page_html(
    title: str,
    explanations: Iterable[tuple[str, Explanation]],
    notes: Sequence[str] = (),
    *,
    patch: int | None = None,
    columns: bool = False,
    keeps_class: bool = False,
) -> str:
    """`columns` opens the page at the input columns, in place of the heat map.

    A sample opens at its first class. With `keeps_class` all have the same, and a choice stays.
    """
    samples = [
        {
            "name": " · ".join(filter(None, [visible(as_title(name)), visible(input.title)])),
            "group": number,
            "data": _Sample(explanation, input, patch).data(),
        }
        for number, (name, explanation) in enumerate(explanations)
        for input in explanation.inputs
    ]
    settings = colours.for_pages() | {"columns": columns, "keepsClass": keeps_class}
    template = TEMPLATES.get_template("viewer.html")
    return template.render(title=visible(title), samples=samples, notes=notes, settings=settings)


class _Sample:
    """One input of one explanation, as JSON values."""

    def __init__(self, explanation: Explanation, input: Input, patch: int | None) -> None:
        self.explanation, self.input, self.patch = explanation, input, patch
        self.outputs, self.against = explanation.outputs, explanation.explained[0].against
        self.compared = [
            output
            for row, output in enumerate(self.outputs)
            if explanation.answer is None and (row < _COMPARED or output.index == self.against)
        ]
        self.offers = self.outputs + [
            own.less(other) for other in self.compared for own in self.outputs if own is not other
        ]

    def data(self) -> dict[str, Any]:
        explanation, outputs = self.explanation, self.outputs
        label = explanation.about.origin.label
        row = {output.index: at for at, output in enumerate(outputs)} | {None: None}
        columns = column_chart(explanation, self.input, outputs, self.patch)
        curves = breakdown.depth_curves(explanation, self.input, outputs)
        views, grid = [self._layout(columns) | self._columns(columns)], None
        sizes = np.abs(columns.values).max(0)
        if self.input.has_heat_map(explanation.maps):
            heat = heat_chart(explanation, self.input, outputs, self.patch)
            views = [self._layout(heat) | self._heat(heat), *views, *self._cuts(heat)]
            if heat.kind == "tokens":  # All depths on one scale.
                sizes = sizes + np.abs(heat.values).max(0)
                each = zip(*(view["limits"] for view in views[1:]), strict=True)
                grid = {"limits": list(map(max, each))}
        if self.input.key == "input_ids" and (passage := self._passage()):
            views.insert(0, passage)
        if columns.kind == "tokens":
            shown = without_placeholders(list(map(visible, columns.labels)), sizes)
            for view in (view for view in views if view.get("kind") == "tokens"):
                view |= {"labels": list(shown.values()), "places": list(shown)}
        others = ", with those of the other inputs," * (len(explanation.inputs) > 1)
        checked = None if explanation.checked is None else checked_rows(explanation, 200)
        return {
            "isAnswer": explanation.answer is not None,
            "checked": checked,
            "title": visible(self.input.title),
            "noise": _NOISE * max(abs(n) for o in outputs for n in (o.logit, o.bias)),
            "facts": breakdown.facts(explanation),
            "remark": visible(explanation.why_no_baseline, 400),
            "sum": (_DIFFERENCE if explanation.baseline else _SUM).format(others),
            "classes": [
                {
                    "index": o.index,
                    "name": name,
                    "logit": o.logit,
                    "isLabel": label in (o.index, o.name),
                }
                for o, name in zip(outputs, self._names(), strict=True)
            ],
            "compared": [row[output.index] for output in self.compared],
            "against": row[self.against],
            "offers": [[row[o.index], row[o.against], *_equations(o)] for o in self.offers],
            "picture": None if columns.picture is None else photograph_url(columns.picture),
            "views": views,
            "grid": grid,
            "curves": curves and self._curves(curves),
            "bars": list(map(self._bars, breakdown.inner_bars(explanation, outputs))),
        }

    def _names(self) -> list[str]:
        """Those of an answer join to its text."""
        names, answer = self.explanation.texts, self.explanation.answer
        if answer is None:
            return [visible(output.name) for output in self.outputs]
        if "".join(names) != answer:  # Some are a character's first bytes, or are bare words.
            names = ["" if name.startswith("(start of") else name for name in names]
            names = names if "".join(names) == answer else [f"{name} " for name in names]
        return list(map(_prose, names))

    def _passage(self) -> dict[str, Any] | None:
        """The prompt as it was written, in runs that end where its tokens do, and its sentences."""
        sources = self.explanation.sources
        if sources is None or sources.routes is None:
            return None
        prompt, own = sources.prompt, sources.prompt.is_own
        ends, runs = np.unique(prompt.offsets[own, 1], return_inverse=True)
        cuts = [0, *ends[:-1], len(prompt.text)]
        sentences = [
            [" ".join(row.text.split())[:300], *runs[inside][[0, -1]].tolist()]
            for row in sources.sentences.sort_values("start").itertuples()
            if (inside := prompt.tokens_in((row.start, row.end))[own]).any()
        ]
        return {
            "kind": "passage",
            "name": "sources (all depths)",
            "heading": "Where in the prompt the chosen words came from",
            "meaning": "share of the credit",
            "labels": [_prose(prompt.text[a:b]) for a, b in pairwise(cuts)],
            "runs": runs.tolist(),
            "whole": _packed_rows(sources.heat[None, own])[0],
            "rows": _packed_rows(sources.routes.depths[:, own]),
            "inputs": _packed_rows(sources.routes.inputs[:, own]),
            "written": _packed_rows(sources.routes.written),
            "starts": sources.routes.starts,
            "sentences": sentences,
        }

    def _each(self, drawn: _Drawn) -> Iterator[_Drawn]:
        """From a row for each class, what is drawn for each offer."""
        for offer in self.offers:
            values = self.explanation.rows_for([offer], drawn.values)
            yield replace(drawn, outputs=[offer], values=values)

    def _coloured(self, chart: Chart) -> dict[str, Any]:
        limits = _numbers([own.limit for own in self._each(chart)])
        return {"rows": _packed(chart), "limits": limits}

    def _columns(self, chart: Chart) -> dict[str, Any]:
        warnings = [own.warnings[0] for own in self._each(chart)]
        view = {"name": "input columns", "cut": 0, "warnings": warnings}
        if chart.is_waterfall:
            return view | self._waterfall(chart)
        if chart.kind == "bars":
            return view | self._bars(replace(chart.bars, order="value"))
        return view | self._coloured(chart)

    def _heat(self, heat: Chart) -> dict[str, Any]:
        """A heat map is not linear in the classes, so the page holds one for each offer."""
        maps = [*heat.values]
        for _, group in groupby(self.offers[len(self.outputs) :], lambda offer: offer.against):
            maps += [*heat_chart(self.explanation, self.input, list(group), self.patch).values]
        each = replace(heat, values=np.stack(maps))
        limits = _numbers([colour_limit(values, heat.kind) for values in maps])
        return {"name": "heat map (all depths)", "values": _packed(each), "limits": limits}

    def _cuts(self, heat: Chart) -> Iterator[dict[str, Any]]:
        """Each cut after the input. One with nothing at any position is left out."""
        depths = heat.depths
        assert depths is not None
        has_baseline = self.explanation.baseline is not None
        ends = np.array([o.input if has_baseline else o.logit for o in self.outputs])
        names = breakdown.cut_names(depths)
        others = " and ".join(
            f"the {i.title}" for i in self.explanation.inputs if i is not self.input
        )
        has_biases = any(abs(o.bias) > _NOISE * abs(o.logit) for o in self.outputs)
        numbers = [n for n, cut in enumerate(depths.maps) if n and cut.cells.any()]
        room = _MOST_NUMBERS // len(self.explanation.inputs) // heat.values.size
        if heat.kind == "tokens" and len(numbers) > room:
            numbers = [numbers[round(n)] for n in np.linspace(0, len(numbers) - 1, room)]
        for number in numbers:
            name, cut = names[number], depths.maps[number]
            total, unplaced = as_array(cut.total), as_array(cut.unplaced)
            sums = {"They sum to {}": total - unplaced}
            if unplaced.any():
                sums["units with no position hold {}"] = unplaced
            if others:
                biases = " and later biases" if has_biases and not has_baseline else ""
                sums[f"and {{}} comes from {visible(others).replace('{}', '')}{biases}"] = (
                    ends - total
                )
            elif not has_baseline:
                sums["and later biases add {}"] = ends - total
            view: dict[str, Any] = {
                "name": visible(name),
                "cut": number,
                "heading": f"Contributions at {visible(name if name.endswith(')') else cut.name)}",
                "sums": {"text": ", ".join(sums), "rows": _numbers(np.transpose([*sums.values()]))},
            }
            if heat.kind == "tokens" or heat.strip or heat.frames:
                values, unit = heat.at_depth(cut), heat.unit
            else:  # In the cut's own cells.
                values, unit = as_planes(as_array(cut.cells)), "cell"
                edges = [
                    [0, *((along[1:] + along[:-1]) / 2).tolist(), length]
                    for along, length in zip(cut.centres, depths.lengths, strict=True)
                ]
                view |= {"edges": [[0, 1], *edges][-2:], "smooth": False}
            chart = replace(heat, values=values, unit=unit, quantity="contribution")
            yield view | {"meaning": chart.meaning} | self._coloured(chart)

    def _bars(self, bars: Bars) -> dict[str, Any]:
        """A choice is the places of its bars in `rows`, any more bars, and their scale."""
        choices = []
        for own in self._each(bars):
            chosen, (names, (values,)) = own.chosen.tolist(), own.drawn()
            more = list(zip(names, _numbers(values), strict=True))[len(chosen) :]
            choices.append([chosen, more, _numbers(own.limit)])
        return {
            "title": visible(bars.title),
            "names": list(map(visible, bars.names)),
            "rows": _numbers(bars.values),
            "choices": choices,
            "hasBias": bars.has_bias,
            "note": bars.note,
        }

    def _waterfall(self, chart: Chart) -> dict[str, Any]:
        """As `_bars`, but a choice ends in the two ends of its scale, and its start."""
        choices = []
        for own in self._each(chart):
            chosen, (fall,) = own.bars.chosen.tolist(), own.waterfalls
            more = list(zip(fall.names, _numbers(fall.steps), strict=True))[len(chosen) :]
            choices.append([chosen, more, _numbers([*fall.span, fall.start])])
        return {
            "names": list(map(visible, chart.names)),
            "rows": _numbers(chart.values),
            "choices": choices,
            "ends": [fall.start_name, fall.end_name],
        }

    def _curves(self, curves: Curves) -> dict[str, Any]:
        """A range is the bottom of the scale, its top, and the goal."""
        ranges = []
        for own in self._each(curves):
            every = np.append(own.values, [0, own.ends[0]]).clip(-own.limit, own.limit)
            ranges.append(_numbers([every.min(), every.max(), own.ends[0]]))
        rows = _numbers(curves.values.swapaxes(0, 1))
        return {
            "title": curves.title,
            "goal": curves.goal,
            "names": list(map(visible, curves.names)),
            "lines": [{"name": n, "rows": r} for n, r in zip(curves.lines, rows, strict=True)],
            "ranges": ranges,
        }

    @staticmethod
    def _layout(chart: Chart) -> dict[str, Any]:
        """How a view is drawn. A cut's view takes what it lacks of this from the heat map's."""
        layout = {"kind": chart.kind, "heading": chart.title, "meaning": chart.meaning}
        if chart.kind != "map":
            return layout | {"labels": list(map(visible, chart.labels))}
        sides, rate = [count * chart.cell for count in chart.values.shape[1:]], None
        if chart.strip is not None:
            sides, rate = [1, chart.strip.length], chart.input.rate
        elif chart.picture is not None:
            sides = list(chart.picture.shape[:2])
        elif chart.depths is not None and not chart.frames:
            sides = list(chart.depths.lengths[-2:])
        grey, frames = colours.backdrop(chart), chart.frames
        return layout | {
            "edges": [[*range(0, side, chart.cell), side] for side in sides],
            "backdrop": None if grey is None else photograph_url(grey),
            "smooth": chart.smooth,
            "rate": rate,
            "frames": frames
            and {"names": frames.names, "across": frames.across, "pitch": frames.pitch},
        }


def _prose(text: str) -> str:
    return printable(text.replace("\r", ""), f"\n\t{OF_PROSE}")


def _equations(output: Output) -> list[Any]:
    """Its numbers, then the text after each in a caption, and in a headline."""
    numbers, texts = output.equation()
    return [_numbers(numbers), texts, output.equation(in_full=True)[1]]


def _packed(chart: Chart) -> list[Any]:
    is_large = chart.kind == "map" or chart.values.size > _FEW_NUMBERS
    return _packed_rows(chart.values) if is_large else _numbers(chart.values)


def _packed_rows(values: np.ndarray) -> list[Any]:
    """Each row as 16-bit multiples of a step."""
    packed = []
    for row in values:
        step = float(np.abs(row).max()) / 32767 or 1.0
        levels = (row / step).round().astype("<i2")
        packed.append({"step": step, "levels": base64.b64encode(levels.tobytes()).decode()})
    return packed


def _numbers(values: Any) -> Any:
    """Nested lists of numbers, each with seven digits."""
    return np.char.mod("%.7g", values).astype(float).tolist()

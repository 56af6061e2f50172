"""One page that loads nothing, where the reader picks a sample, two classes and a depth.

What the reader picks, a class or one less another, is one of a sample's `offers`. Lists named
`limits`, `warnings`, `choices`, `ranges` and `values` have an entry for each offer. Those named
`rows` have one for each class, and viewer.js subtracts two of them.
"""

import base64
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from knowmat.core.text import visible
from knowmat.report import breakdown, colours
from knowmat.report.charts import column_chart, heat_chart
from knowmat.report.description import Bars, Chart, Curves, as_planes, colour_limit
from knowmat.report.inputs import Input
from knowmat.report.pages import TEMPLATES, photograph_url
from knowmat.report.record import Explanation, Output, as_array

_COMPARED = 6  # Classes that are offered for comparison, beside the one that was asked for.
_SUM = "the contributions and the later biases sum to the output"
_DIFFERENCE = "the contributions sum to the output less the baseline's"
_Drawn = TypeVar("_Drawn", Chart, Bars, Curves)


def page_html(
    title: str,
    explanations: Iterable[tuple[str, Explanation]],
    notes: Sequence[str] = (),
    *,
    patch: int | None = None,
    columns: bool = False,
) -> str:
    """`columns` opens the page at the input columns, in place of the heat map."""
    samples = [
        {
            "name": " · ".join(filter(None, [visible(name), visible(input.title)])),
            "data": _Sample(explanation, input, patch).data(),
        }
        for name, explanation in explanations
        for input in explanation.inputs
    ]
    settings = colours.for_pages() | {"columns": columns}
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
            if row < _COMPARED or output.index == self.against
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
        if self.input.has_heat_map(explanation.maps):
            heat = heat_chart(explanation, self.input, outputs, self.patch)
            views = [self._layout(heat) | self._heat(heat), *views, *self._cuts(heat)]
            if heat.kind == "tokens":  # All depths on one scale.
                each = zip(*(view["limits"] for view in views[1:]), strict=True)
                grid = {"limits": list(map(max, each))}
        return {
            "facts": breakdown.facts(explanation),
            "remark": visible(explanation.why_no_baseline, 400),
            "sum": _DIFFERENCE if explanation.baseline else _SUM,
            "classes": [
                {"index": o.index, "name": visible(o.name), "isLabel": label in (o.index, o.name)}
                for o in outputs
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
        for number, (name, cut) in enumerate(zip(names, depths.maps, strict=True)):
            if number == 0 or not cut.cells.any():
                continue
            total, unplaced = as_array(cut.total), as_array(cut.unplaced)
            sums = {"They sum to {}": total - unplaced}
            if unplaced.any():
                sums["units with no position hold {}"] = unplaced
            if not has_baseline:
                sums["and later biases add {}"] = ends - total
            elif len(self.explanation.inputs) > 1:
                sums["and the other inputs add {}"] = ends - total
            view: dict[str, Any] = {
                "name": visible(name),
                "cut": number,
                "heading": f"Contributions at {visible(cut.name)}",
                "sums": {"text": ", ".join(sums), "rows": _numbers(np.transpose([*sums.values()]))},
            }
            if heat.kind == "tokens" or heat.strip is not None:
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
        elif chart.depths is not None:
            sides = list(chart.depths.lengths[-2:])
        grey = colours.backdrop(chart)
        return layout | {
            "edges": [[*range(0, side, chart.cell), side] for side in sides],
            "backdrop": None if grey is None else photograph_url(grey),
            "smooth": chart.smooth,
            "rate": rate,
        }


def _equations(output: Output) -> list[Any]:
    """Its numbers, then the text after each in a caption, and in a headline."""
    numbers, texts = output.equation()
    return [_numbers(numbers), texts, output.equation(in_full=True)[1]]


def _packed(chart: Chart) -> list[Any]:
    """Each row as numbers. A map has many, so they are 16-bit multiples of a step."""
    if chart.kind != "map":
        return _numbers(chart.values)
    packed = []
    for row in chart.values:
        step = float(np.abs(row).max()) / 32767 or 1.0
        levels = (row / step).round().astype("<i2")
        packed.append({"step": step, "levels": base64.b64encode(levels.tobytes()).decode()})
    return packed


def _numbers(values: Any) -> Any:
    """Nested lists of numbers, each with seven digits."""
    return np.char.mod("%.7g", values).astype(float).tolist()

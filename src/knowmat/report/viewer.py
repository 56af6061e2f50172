"""One page that loads nothing, where the reader picks a sample, two classes and a depth.

viewer.js draws. It subtracts one class's contributions from another's itself. A heat map is not
linear in them, so the page holds one for each pair of classes that it offers.
"""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.core.text import visible
from knowmat.inside.heatmap import DepthMaps
from knowmat.report import breakdown
from knowmat.report.chart import Chart, as_array, column_charts, columns_warning
from knowmat.report.colours import backdrop, contrast_for, css_ramp, strip_backdrop
from knowmat.report.heat import NOT_SAVED, as_planes, has_heat_map, heat_chart, in_cells
from knowmat.report.outputs import Output, outputs
from knowmat.report.pages import TEMPLATES, photograph_url
from knowmat.report.record import Explanation
from knowmat.report.shown import Shown, shown_inputs

_COMPARED = 6  # Classes that are offered for comparison, beside the one that was asked for.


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
            "name": " · ".join(filter(None, [visible(name), visible(shown.title)])),
            "data": _sample(explanation, shown, patch),
        }
        for name, explanation in explanations
        for shown in shown_inputs(explanation.matrix)
    ]
    settings = {"ramp": css_ramp(129), "columns": columns}
    template = TEMPLATES.get_template("viewer.html")
    return template.render(title=visible(title), samples=samples, notes=notes, settings=settings)


def _sample(explanation: Explanation, shown: Shown, patch: int | None) -> dict[str, Any]:
    matrix, classes = explanation.matrix, explanation.classes
    depths = None if shown.key is None else explanation.maps.get(shown.key)
    chosen = outputs(matrix, classes)
    against = None if explanation.against is None else classes.index(explanation.against)
    compared = [row for row in range(len(classes)) if row < _COMPARED or row == against]
    (chart,) = column_charts(matrix, chosen, [shown], patch)
    rows = np.stack([panel.values for panel in chart.panels])
    columns = _layout(chart) | {"name": "input columns", "rows": _packed(rows, chart), "cut": 0}
    columns["warnings"] = {
        _key(row, other): columns_warning(
            rows[row] - (0 if other is None else rows[other]),
            chosen[row].bias - (0 if other is None else chosen[other].bias),
        )
        for other in (None, *compared)
        for row in range(len(classes))
        if not shown.title
    }
    views = [columns]
    if depths is not None and has_heat_map(shown, depths):
        heat, heat_view = _heat(shown, depths, chosen, compared, patch)
        views = [heat_view, columns, *_cuts(depths, heat)]
    elif not explanation.maps and matrix.input.ndim > 2:
        columns["heading"] = NOT_SAVED
    curves = breakdown.depth_curves(explanation, shown.key)
    splits = filter(None, (breakdown.bias_bars(explanation), breakdown.part_bars(explanation)))
    label = matrix.about.origin.label
    return {
        "facts": breakdown.facts(explanation),
        "classes": [
            asdict(o) | {"name": visible(o.name), "isLabel": label in (o.index, o.name)}
            for o in chosen
        ],
        "against": against,
        "compared": compared,
        "picture": None if chart.picture is None else photograph_url(chart.picture),
        "views": views,
        "curves": curves
        and {
            "names": list(map(visible, curves.names)),
            "lines": [{"name": k, "rows": _numbers(v)} for k, v in curves.lines.items()],
        },
        "bars": [
            {
                "title": visible(bars.title),
                "names": list(map(visible, bars.names)),
                "rows": _numbers(bars.values),
                "count": bars.count,
                "inOrder": bars.in_order,
            }
            for bars in splits
        ],
    }


def _heat(
    shown: Shown,
    depths: DepthMaps,
    chosen: list[Output],
    compared: list[int],
    patch: int | None,
) -> tuple[Chart, dict[str, Any]]:
    pairs: dict[str, Any] = {}
    for other in (*compared, None):
        ours = depths if other is None else depths.less(depths.rows(torch.tensor([other])))
        chart = heat_chart(shown, chosen, ours, patch=patch)
        rows = _packed(np.stack([panel.values for panel in chart.panels]), chart)
        pairs |= {_key(row, other): values for row, values in enumerate(rows) if row != other}
    return chart, _layout(chart, depths.lengths) | {"name": "heat map (all depths)", "pairs": pairs}


def _cuts(depths: DepthMaps, heat: Chart) -> Iterable[dict[str, Any]]:
    """Each cut after the input, in its own cells. One with nothing at any position is left out."""
    for number, (name, cut) in enumerate(
        zip(breakdown.cut_names(depths), depths.maps, strict=True)
    ):
        if number == 0 or not cut.cells.any():
            continue
        view: dict[str, Any] = {
            "name": visible(name),
            "cut": number,
            "heading": f"Contributions at {visible(cut.name)}",
            "unplaced": _numbers(cut.unplaced[:, None]),
        }
        if heat.kind == "tokens" or heat.strip is not None:
            rows = in_cells(heat, breakdown.by_token(depths, cut))
            yield view | {"meaning": f"contribution per {heat.unit}", "rows": _packed(rows, heat)}
            continue
        edges = [
            [0, *((along[1:] + along[:-1]) / 2).tolist(), length]
            for along, length in zip(cut.centres, depths.lengths, strict=True)
        ]
        yield view | {
            "meaning": "contribution per cell",
            "edges": [[0, 1], *edges][-2:],
            "smooth": False,
            "rows": _packed(as_planes(as_array(cut.cells)), heat),
        }


def _layout(chart: Chart, lengths: Sequence[int] = ()) -> dict[str, Any]:
    """How a view is drawn. A cut's view takes what it lacks of this from the heat map's."""
    layout: dict[str, Any] = {"kind": chart.kind, "heading": chart.heading}
    layout["meaning"] = chart.meaning
    if chart.kind != "map":
        return layout | {"labels": [visible(label) for label in chart.labels]}
    shape = chart.panels[0].values.shape
    sides = [1, *lengths][-2:] if lengths else [count * chart.cell for count in shape]
    layout |= {"smooth": chart.smooth, "backdrop": None}
    if chart.strip is not None:
        layout |= {
            "backdrop": photograph_url(strip_backdrop(chart.strip)),
            "rate": chart.strip.rate,
        }
        length = chart.strip.length
        return layout | {"edges": [[0, 1], [*range(0, length, chart.cell), length]]}
    if chart.picture is not None:
        sides = list(chart.picture.shape[:2])
        layout["backdrop"] = photograph_url(backdrop(chart.picture, contrast_for(chart)))
    return layout | {"edges": [[*range(0, side, chart.cell), side] for side in sides]}


def _key(row: int, other: int | None) -> str:
    return f"{row}" if other is None else f"{row}-{other}"


def _packed(rows: np.ndarray, chart: Chart) -> list[Any]:
    """Each row as numbers. A map has many, so they are 16-bit multiples of a step."""
    if chart.kind != "map":
        return _numbers(rows)
    packed = []
    for row in rows:
        step = float(np.abs(row).max()) / 32767 or 1.0
        levels = (row / step).round().astype("<i2")
        packed.append({"step": step, "levels": base64.b64encode(levels.tobytes()).decode()})
    return packed


def _numbers(rows: np.ndarray | Tensor) -> list[Any]:
    return [[float(f"{value:.7g}") for value in row] for row in rows.tolist()]

"""A matrix as HTML, for a notebook's cell. It holds no script, which notebooks may drop."""

from typing import Any

import numpy as np
from PIL import Image

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import KnowmatError
from knowmat.report.chart import Chart, bars
from knowmat.report.colours import (
    as_bytes,
    backdrop,
    coloured,
    contrast_for,
    css,
    css_ramp,
    ink,
    strip_backdrop,
)
from knowmat.report.heat import default_charts
from knowmat.report.outputs import aligned, outputs
from knowmat.report.pages import TEMPLATES, encoded_url, photograph_url
from knowmat.report.shown import shown_inputs


def matrix_html(matrix: KnowledgeMatrix) -> str:
    """A summary, and pictures of the top three rows. No other row is computed."""
    try:
        charts = default_charts(matrix, outputs(matrix, "top3"), shown_inputs(matrix), None)
        samples, problem = list(map(_sample, charts)), None
    except KnowmatError as error:
        # The logits and the bias column are still right, and a traceback would hide them.
        samples, problem = [], str(error)
    macros: Any = TEMPLATES.get_template("matrix.html").module
    return str(macros.cell(repr(matrix)[1:-1], samples, outputs(matrix, "top3"), problem))


def _sample(chart: Chart) -> dict[str, Any]:
    limit = chart.limit
    draw = {"map": _map, "tokens": _tokens, "bars": _bars}[chart.kind]
    sample: dict[str, Any] = {
        "kind": chart.kind,
        "heading": ": ".join(filter(None, [chart.title, chart.heading])),
        "meaning": chart.meaning,
        "smooth": chart.smooth,
        "limit": f"{limit:.2g}",
        "ramp": ", ".join(css_ramp(11)),
        "panels": [
            vars(panel) | {"drawn": draw(chart, number, limit)}
            for number, panel in enumerate(chart.panels)
        ],
        "picture": None,
    }
    if chart.kind == "map":
        down, across = chart.panels[0].values.shape
        sample |= {"ratio": min(max(across / down, 0.6), 3), "backdrop": None, "cover": (100, 100)}
        if chart.strip is not None:
            sample["backdrop"] = photograph_url(strip_backdrop(chart.strip))
            if chart.strip.rate:
                sample["meaning"] += f", from 0 to {chart.strip.end:.3g} seconds"
        if chart.picture is not None:
            height, width = chart.picture.shape[:2]
            sample |= {
                "picture": photograph_url(chart.picture),
                "backdrop": photograph_url(backdrop(chart.picture, contrast_for(chart))),
                "ratio": width / height,
                # The last patches may overhang the picture.
                "cover": (100 * across * chart.cell / width, 100 * down * chart.cell / height),
            }
    return sample


def _map(chart: Chart, number: int, limit: float) -> str:
    levels = np.clip(chart.panels[number].values / limit, -1, 1)
    image = Image.fromarray((63 * levels + 63).round().astype(np.uint8))
    image.putpalette(as_bytes(coloured(np.arange(-63, 64), 63)).tobytes())
    return encoded_url(image, "png")


def _tokens(chart: Chart, number: int, limit: float) -> list[dict[str, Any]]:
    values = chart.panels[number].values
    return [
        {"text": token, "value": f"{value:+.3g}", "fill": css(fill), "ink": ink(value, limit)}
        for token, value, fill in zip(chart.labels, values, coloured(values, limit), strict=True)
    ]


def _bars(chart: Chart, number: int, limit: float) -> list[dict[str, Any]]:
    names, table = bars(chart)
    values, widths = table[number], 50 * table[number] / (np.abs(table).max() or 1)
    fills = [*map(css, coloured(np.sign(values[:-1]), 1.4)), "#8c8c8c"]
    return [
        {"text": name, "value": text, "left": 50 + min(width, 0), "width": abs(width), "fill": fill}
        for name, text, width, fill in zip(names, aligned(*values), widths, fills, strict=True)
    ]

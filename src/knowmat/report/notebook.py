"""A matrix as HTML: in a notebook's cell, and as one page for many samples."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import KnowmatError
from knowmat.core.text import visible
from knowmat.report.chart import Chart, aligned, bars, matrix_chart, outputs
from knowmat.report.colours import backdrop, coloured, ink
from knowmat.report.pages import TEMPLATES, image_url

_MAX_SIDE = 448


def matrix_html(matrix: KnowledgeMatrix) -> str:
    """A summary, and pictures of the top three rows. No other row is computed."""
    try:
        sample, problem = _sample(matrix_chart(matrix)), None
    except KnowmatError as error:
        # The logits and the bias column are still right, and a traceback would hide them.
        sample, problem = None, str(error)
    macros: Any = TEMPLATES.get_template("matrix.html").module
    return str(macros.cell(repr(matrix)[1:-1], sample, outputs(matrix, "top3"), problem))


def page_html(title: str, charts: Iterable[tuple[str, Chart]], notes: Sequence[str] = ()) -> str:
    """A page that loads nothing, where the reader switches among named samples and classes."""
    samples = [{"name": visible(name), **_sample(chart)} for name, chart in charts]
    template = TEMPLATES.get_template("viewer.html")
    return template.render(title=visible(title), samples=samples, notes=notes)


def _sample(chart: Chart) -> dict[str, Any]:
    limit = chart.limit
    draw = {"map": _map, "tokens": _tokens, "bars": _bars}[chart.kind]
    sample: dict[str, Any] = {
        "kind": chart.kind,
        "unit": chart.unit,
        "limit": f"{limit:.2g}",
        "ramp": ", ".join(map(_css, coloured(np.linspace(-1, 1, 11), 1))),
        "panels": [
            {"title": panel.title, "caption": panel.caption, "drawn": draw(chart, number, limit)}
            for number, panel in enumerate(chart.panels)
        ],
        "picture": None,
    }
    if chart.kind == "map":
        down, across = chart.panels[0].values.shape
        sample |= {"ratio": min(max(across / down, 0.6), 3), "backdrop": None, "cover": (100, 100)}
        if chart.picture is not None:
            height, width = chart.picture.shape[:2]
            sample |= {
                "picture": _photograph(chart.picture),
                "backdrop": _photograph(backdrop(chart.picture)),
                "ratio": width / height,
                # The last patches may overhang the picture.
                "cover": (100 * across * chart.cell / width, 100 * down * chart.cell / height),
            }
    return sample


def _map(chart: Chart, number: int, limit: float) -> str:
    levels = np.clip(chart.panels[number].values / limit, -1, 1)
    image = Image.fromarray((63 * levels + 63).round().astype(np.uint8))
    image.putpalette(_bytes(coloured(np.arange(-63, 64), 63)).tobytes())
    return _encoded(image, "png")


def _tokens(chart: Chart, number: int, limit: float) -> list[dict[str, Any]]:
    values = chart.panels[number].values
    return [
        {"text": token, "value": f"{value:+.3g}", "fill": _css(fill), "ink": ink(value, limit)}
        for token, value, fill in zip(chart.labels, values, coloured(values, limit), strict=True)
    ]


def _bars(chart: Chart, number: int, limit: float) -> list[dict[str, Any]]:
    names, table = bars(chart)
    values, widths = table[number], 50 * table[number] / (np.abs(table).max() or 1)
    fills = [*map(_css, coloured(np.sign(values[:-1]), 1.4)), "#8c8c8c"]
    return [
        {"text": name, "value": text, "left": 50 + min(width, 0), "width": abs(width), "fill": fill}
        for name, text, width, fill in zip(names, aligned(*values), widths, fills, strict=True)
    ]


def _bytes(fractions: np.ndarray) -> np.ndarray:
    return (255 * fractions).round().astype(np.uint8)


def _css(colour: np.ndarray) -> str:
    return f"#{_bytes(colour).tobytes().hex()}"


def _photograph(pixels: np.ndarray) -> str:
    image = Image.fromarray(_bytes(pixels))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return _encoded(image, "png" if max(image.size) <= 64 else "jpeg")


def _encoded(image: Image.Image, format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, format)
    return image_url(buffer.getvalue(), format)

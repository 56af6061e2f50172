"""A matrix as HTML: in a notebook's cell, and as one page for many samples."""

import base64
import io
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.errors import KnowmatError
from knowmat.report.colours import backdrop, coloured, ink
from knowmat.report.view import (
    MAX_BARS,
    View,
    aligned,
    bars,
    largest,
    matrix_view,
    outputs,
    visible,
)

_MAX_SIDE = 448


def matrix_html(matrix: KnowledgeMatrix) -> str:
    """A summary, and pictures of the top three rows. No other row is computed."""
    try:
        sample, problem = _sample(matrix_view(matrix)), None
    except KnowmatError as error:
        # The logits and the bias column are still right, and a traceback would hide them.
        sample, problem = None, str(error)
    macros: Any = _template("matrix.html").module
    return str(macros.cell(repr(matrix)[1:-1], sample, outputs(matrix, "top3"), problem))


def page_html(title: str, views: Iterable[tuple[str, View]], notes: Sequence[str] = ()) -> str:
    """A page that loads nothing, where the reader switches among named samples and classes."""
    samples = [{"name": visible(name), **_sample(view)} for name, view in views]
    return _template("viewer.html").render(title=visible(title), samples=samples, notes=notes)


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(
            lambda file: files("knowmat.report").joinpath(file).read_text("utf-8")
        ),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["visible"] = visible
    return environment.get_template(name)


def _sample(view: View) -> dict[str, Any]:
    limit = view.limit
    draw = {"map": _map, "tokens": _tokens, "bars": _bars}[view.kind]
    sample: dict[str, Any] = {
        "kind": view.kind,
        "unit": view.unit,
        "limit": f"{limit:.2g}",
        "ramp": ", ".join(map(_css, coloured(np.linspace(-1, 1, 11), 1))),
        "panels": [
            {"title": panel.title, "caption": panel.caption, "drawn": draw(view, number, limit)}
            for number, panel in enumerate(view.panels)
        ],
        "picture": None,
    }
    if view.kind == "map":
        down, across = view.panels[0].values.shape
        sample |= {"ratio": min(max(across / down, 0.6), 3), "backdrop": None, "cover": (100, 100)}
        if view.picture is not None:
            height, width = view.picture.shape[:2]
            sample |= {
                "picture": _photograph(view.picture),
                "backdrop": _photograph(backdrop(view.picture)),
                "ratio": width / height,
                # The last patches may overhang the picture.
                "cover": (100 * across * view.cell / width, 100 * down * view.cell / height),
            }
    return sample


def _map(view: View, number: int, limit: float) -> str:
    levels = np.clip(view.panels[number].values / limit, -1, 1)
    image = Image.fromarray((63 * levels + 63).round().astype(np.uint8))
    image.putpalette(_bytes(coloured(np.arange(-63, 64), 63)).tobytes())
    return _address(image, "png")


def _tokens(view: View, number: int, limit: float) -> list[dict[str, Any]]:
    values = view.panels[number].values
    return [
        {"text": token, "value": f"{value:+.3g}", "fill": _css(fill), "ink": ink(value, limit)}
        for token, value, fill in zip(view.labels, values, coloured(values, limit), strict=True)
    ]


def _bars(view: View, number: int, limit: float) -> list[dict[str, Any]]:
    names, table = bars(view, largest(view, MAX_BARS))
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
    return _address(image, "png" if max(image.size) <= 64 else "jpeg")


def _address(image: Image.Image, format: str) -> str:
    image.save(buffer := io.BytesIO(), format)
    return f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"

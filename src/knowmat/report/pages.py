"""What the HTML pages share: templates that escape users' text, and pictures held in the page."""

import base64
import io
from collections.abc import Sequence

import jinja2
import numpy as np
from PIL import Image

from knowmat.core.text import visible
from knowmat.report.colours import as_bytes
from knowmat.report.record import Output

_MAX_SIDE = 448

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("knowmat.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["visible"] = visible
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ": ")}

# The two ignore classes stop MathJax from reading dollar signs in names as mathematics.
_CELL = """<div class="tex2jax_ignore mathjax_ignore">
<div>{{ summary }}</div>
{% if figure %}
<img src="{{ figure }}" alt="{{ lines | join('; ') }}" style="max-width:100%">
{% else %}
{% for line in lines %}<div>{{ line }}</div>{% endfor %}
<p>{{ problem }}</p>
{% endif %}
</div>"""


def cell_html(summary: str, outputs: Sequence[Output], png: bytes | None, problem: str) -> str:
    """A notebook's cell, with a figure or with why there is none. Notebooks may drop scripts."""
    lines = [f"{visible(output.name)}: {output.headline}" for output in outputs]
    figure, template = png and image_url(png, "png"), TEMPLATES.from_string(_CELL)
    return template.render(summary=summary, lines=lines, figure=figure, problem=problem)


def image_url(content: bytes, format: str) -> str:
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"


def photograph_url(pixels: np.ndarray) -> str:
    """From grey or RGB values in [0, 1]."""
    image = Image.fromarray(as_bytes(pixels))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    buffer, format = io.BytesIO(), "png" if max(image.size) <= 64 else "jpeg"
    image.save(buffer, format)
    return image_url(buffer.getvalue(), format)

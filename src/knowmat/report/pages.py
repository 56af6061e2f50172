"""What the HTML pages share: templates that escape users' text, and pictures held in the page."""

import base64

import jinja2

from knowmat.core.text import visible

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("knowmat.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["visible"] = visible


def image_url(content: bytes, format: str) -> str:
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"

"""What the HTML pages share: templates that escape users' text, and pictures held in the page."""

import base64
import io

import jinja2
import numpy as np
from PIL import Image

from knowmat.core.text import visible
from knowmat.report.colours import as_bytes

_MAX_SIDE = 448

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


def encoded_url(image: Image.Image, format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, format)
    return image_url(buffer.getvalue(), format)


def photograph_url(pixels: np.ndarray) -> str:
    """From grey or RGB values in [0, 1]."""
    image = Image.fromarray(as_bytes(pixels))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return encoded_url(image, "png" if max(image.size) <= 64 else "jpeg")

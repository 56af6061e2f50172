"""One scale for every picture: blue lowers an output, white is zero, red raises it."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image

from knowmat.report.description import Chart

# ColorBrewer's red–blue, which stays distinct under all three kinds of colour blindness.
SCALE = colormaps["RdBu_r"]
GREY = (0.55, 0.55, 0.55)  # The bias's bar.
LINES = ("black", "#1b7837")
_DARK = 0.6  # Beyond this share of a scale, text is white.


def coloured(values: np.ndarray, limit: float) -> np.ndarray:
    """RGB in [0, 1], along a new last axis."""
    return np.asarray(SCALE(0.5 + 0.5 * np.clip(values / limit, -1, 1)))[..., :3]


def ink(value: float, limit: float) -> str:
    """A text colour that reads on that value's colour."""
    return "white" if abs(value) > _DARK * limit else "black"


def bar_colours(values: np.ndarray) -> np.ndarray:
    return coloured(np.sign(values), 1.4)


def backdrop(chart: Chart) -> np.ndarray | None:
    """A pale grey copy of the input, (height, width), by which a map's colours are multiplied."""
    if chart.picture is None:
        return None if chart.strip is None else 0.55 + 0.45 * chart.strip.image
    grey = chart.picture @ np.array([0.3, 0.59, 0.11])
    dark, light = np.quantile(grey, [0.02, 0.98])
    # A smooth map leaves room for the picture's detail, where a grainy one would mix with it.
    contrast = 0.55 if chart.quantity == "heat" else 0.26
    return 1 - contrast * np.clip((light - grey) / max(light - dark, 0.1), 0, 1)


def overlay(chart: Chart, values: np.ndarray, limit: float) -> np.ndarray:
    """A map over its input, (height, width, 3)."""
    grey = backdrop(chart)
    if grey is None:
        return coloured(values, limit)
    if chart.strip is not None:
        return coloured(values, limit) * grey[..., None]
    height, width = grey.shape
    size = values.shape[1] * chart.cell, values.shape[0] * chart.cell
    method = Image.Resampling.BILINEAR if chart.smooth else Image.Resampling.NEAREST
    spread = np.asarray(Image.fromarray((values / limit).astype(np.float32)).resize(size, method))
    return coloured(spread[:height, :width], 1) * grey[..., None]


def as_bytes(fractions: np.ndarray) -> np.ndarray:
    return (255 * fractions).round().astype(np.uint8)


def for_pages() -> dict[str, Any]:
    """The same colours in CSS: the scale from end to end, and bars below, at and above zero."""
    return {
        "ramp": list(map(_css, coloured(np.linspace(-1, 1, 129), 1))),
        "bars": list(map(_css, bar_colours(np.arange(-1, 2)))),
        "grey": _css(np.array(GREY)),
        "dark": _DARK,
    }


def _css(colour: np.ndarray) -> str:
    return f"#{as_bytes(colour).tobytes().hex()}"

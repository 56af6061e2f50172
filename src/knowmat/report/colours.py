"""One scale for every picture: blue lowers an output, white is zero, red raises it."""

import numpy as np
from matplotlib import colormaps
from PIL import Image

from knowmat.report.chart import Chart
from knowmat.report.sound import Strip

# ColorBrewer's red–blue, which stays distinct under all three kinds of colour blindness.
SCALE = colormaps["RdBu_r"]


def coloured(values: np.ndarray, limit: float) -> np.ndarray:
    """RGB in [0, 1], along a new last axis."""
    return np.asarray(SCALE(0.5 + 0.5 * np.clip(values / limit, -1, 1)))[..., :3]


def ink(value: float, limit: float) -> str:
    """A text colour that reads on that value's colour."""
    return "white" if abs(value) > 0.6 * limit else "black"


def backdrop(picture: np.ndarray, contrast: float) -> np.ndarray:
    """A pale grey copy of the picture, (height, width), by which a map's colours are multiplied."""
    grey = picture @ np.array([0.3, 0.59, 0.11])
    dark, light = np.quantile(grey, [0.02, 0.98])
    return 1 - contrast * np.clip((light - grey) / max(light - dark, 0.1), 0, 1)


def strip_backdrop(strip: Strip) -> np.ndarray:
    return 0.55 + 0.45 * strip.image


def contrast_for(chart: Chart) -> float:
    """A smooth map leaves room for the picture's detail, where a grainy one would mix with it."""
    return 0.55 if chart.quantity == "heat" else 0.26


def overlay(chart: Chart, values: np.ndarray, limit: float) -> np.ndarray:
    """A map over its picture, (height, width, 3)."""
    if chart.strip is not None:
        return coloured(values, limit) * strip_backdrop(chart.strip)[..., None]
    if chart.picture is None:
        return coloured(values, limit)
    height, width = chart.picture.shape[:2]
    size = values.shape[1] * chart.cell, values.shape[0] * chart.cell
    method = Image.Resampling.BILINEAR if chart.smooth else Image.Resampling.NEAREST
    spread = np.asarray(Image.fromarray((values / limit).astype(np.float32)).resize(size, method))
    grey = backdrop(chart.picture, contrast_for(chart))
    return coloured(spread[:height, :width], 1) * grey[..., None]


def as_bytes(fractions: np.ndarray) -> np.ndarray:
    return (255 * fractions).round().astype(np.uint8)


def css(colour: np.ndarray) -> str:
    return f"#{as_bytes(colour).tobytes().hex()}"


def css_ramp(count: int) -> list[str]:
    """The scale from end to end."""
    return [css(colour) for colour in coloured(np.linspace(-1, 1, count), 1)]

"""One scale for every picture: blue lowers an output, white is zero, red raises it."""

import numpy as np
from matplotlib import colormaps

from knowmat.report.chart import Chart

# ColorBrewer's red–blue, which stays distinct under all three kinds of colour blindness.
SCALE = colormaps["RdBu_r"]


def coloured(values: np.ndarray, limit: float) -> np.ndarray:
    """RGB in [0, 1], along a new last axis."""
    return np.asarray(SCALE(0.5 + 0.5 * np.clip(values / limit, -1, 1)))[..., :3]


def ink(value: float, limit: float) -> str:
    """A text colour that reads on that value's colour."""
    return "white" if abs(value) > 0.6 * limit else "black"


def backdrop(picture: np.ndarray) -> np.ndarray:
    """A pale grey copy of the picture, (height, width), by which a map's colours are multiplied."""
    grey = picture @ np.array([0.3, 0.59, 0.11])
    dark, light = np.quantile(grey, [0.02, 0.98])
    return 1 - 0.26 * np.clip((light - grey) / max(light - dark, 0.1), 0, 1)


def overlay(chart: Chart, values: np.ndarray, limit: float) -> np.ndarray:
    """A map over its picture, (height, width, 3)."""
    colours = coloured(values, limit)
    if chart.picture is None:
        return colours
    height, width = chart.picture.shape[:2]
    spread = colours[np.arange(height) // chart.cell][:, np.arange(width) // chart.cell]
    return spread * backdrop(chart.picture)[..., None]

"""An answer as one grid: a row for each of its tokens, and a column for each part of the inputs."""

import numpy as np
from matplotlib.figure import SubFigure

from knowmat.core.text import visible
from knowmat.report import drawing
from knowmat.report.description import Chart, colour_limit
from knowmat.report.drawing import BAR_AT_LEFT, PLAIN, TITLE

_ROW_HEIGHT = 0.26  # Inches.
_SOUND_WIDTH = 45  # In tokens.


def grid_height(charts: list[Chart]) -> float:
    return sum(_heights(charts)) + 2.05


def draw_answer_grid(body: SubFigure, charts: list[Chart]) -> None:
    names, heights = [visible(output.name, 20) for output in charts[0].outputs], _heights(charts)
    widths = [_width(chart) for chart in charts]
    ratios = {"width_ratios": widths, "height_ratios": heights}
    grid = body.subplots(len(heights), len(charts), squeeze=False, gridspec_kw=ratios)
    for above, axes, chart in zip(grid[0], grid[-1], charts, strict=True):
        values = np.stack([_scaled(row.ravel(), chart) for row in chart.values])
        note = drawing.draw_grid(axes, chart, values, 1, np.abs(values).max(0))
        axes.set_yticks(range(len(names)), names, fontsize=9, **PLAIN)
        axes.tick_params(labelleft=chart is charts[0])
        title = visible(chart.input.title, 30) or ("prompt and answer" if chart.labels else "sound")
        if chart.strip is not None:
            drawing.draw_strip(above, chart, chart.strip.image)
            above.set(xlabel="", xticks=[])
        elif above is not axes:
            above.set_axis_off()
        above.set_title(title.capitalize() + note, loc="left", **TITLE)
        meaning = f"{chart.measure}, row by row"
        place = BAR_AT_LEFT | {"shrink": min(0.9, 0.25 * sum(widths) / _width(chart))}
        drawing.colour_bar([axes], meaning, 1, values, signed=True, **place)


def _heights(charts: list[Chart]) -> list[float]:
    """Of any sound above the grid, and of the grid. An empty row can abort the layout's solver."""
    has_sound = any(chart.strip is not None for chart in charts)
    return [*[0.9] * has_sound, max(1.0, _ROW_HEIGHT * len(charts[0].outputs))]


def _width(chart: Chart) -> int:
    return max(8, min(len(chart.labels), drawing.GRID_TOKENS)) if chart.labels else _SOUND_WIDTH


def _scaled(values: np.ndarray, chart: Chart) -> np.ndarray:
    """To the end of its own colour scale, which a first token does not set."""
    return values / colour_limit(values, "tokens" if chart.kind == "tokens" else "bars")

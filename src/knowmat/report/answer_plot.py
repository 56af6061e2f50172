"""An answer as one grid: a row for each of its tokens, and a column for each part of the inputs."""

import numpy as np
from matplotlib.figure import Figure

from knowmat.core.text import visible
from knowmat.report import breakdown, drawing
from knowmat.report.charts import input_charts
from knowmat.report.description import Chart, colour_limit
from knowmat.report.drawing import BAR_AT_LEFT, PLAIN, TITLE
from knowmat.report.record import Explanation

_ROW_HEIGHT = 0.26  # Inches.
_SOUND_WIDTH = 45  # In tokens.


def plot_answer(explanation: Explanation) -> Figure:
    charts = input_charts(explanation)
    names = [visible(output.name, 20) for output in explanation.explained]
    has_sound = any(chart.strip is not None for chart in charts)
    heights = [0.9 if has_sound else 0.001, max(1.0, _ROW_HEIGHT * len(names))]
    figure = drawing.NotebookFigure((12, sum(heights) + 2.7), layout="constrained", dpi=130)
    top, body = figure.subfigures(2, height_ratios=[0.65, sum(heights) + 2.05], squeeze=False).flat
    answer = visible((explanation.answer or "").strip(), 90)
    drawing.heading(top, f"“{answer}”", breakdown.facts(explanation))
    widths = [_width(chart) for chart in charts]
    grid = body.subplots(2, len(charts), squeeze=False, width_ratios=widths, height_ratios=heights)
    for (above, axes), chart in zip(grid.T, charts, strict=True):
        values = np.stack([_scaled(row.ravel(), chart) for row in chart.values])
        note = drawing.draw_grid(axes, chart, values, 1, np.abs(values).max(0))
        axes.set_yticks(range(len(names)), names, fontsize=9, **PLAIN)
        axes.tick_params(labelleft=chart is charts[0])
        title = visible(chart.input.title, 30) or ("prompt and answer" if chart.labels else "sound")
        if chart.strip is None:
            above.set_axis_off()
        else:
            drawing.draw_strip(above, chart, chart.strip.image)
            above.set(xlabel="", xticks=[])
        above.set_title(title.capitalize() + note, loc="left", **TITLE)
        meaning = f"{chart.measure}, row by row"
        place = BAR_AT_LEFT | {"shrink": min(0.9, 0.25 * sum(widths) / _width(chart))}
        drawing.colour_bar([axes], meaning, 1, values, signed=True, **place)
    return figure


def _width(chart: Chart) -> int:
    return max(8, min(len(chart.labels), drawing.GRID_TOKENS)) if chart.labels else _SOUND_WIDTH


def _scaled(values: np.ndarray, chart: Chart) -> np.ndarray:
    """To the end of its own colour scale, which a first token does not set."""
    return values / colour_limit(values, "tokens" if chart.kind == "tokens" else "bars")

"""An explanation as one figure: where in the input, at what depth, and through which parts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from knowmat.core.text import visible
from knowmat.inside.heatmap import DepthMaps
from knowmat.report import breakdown, drawing
from knowmat.report.answer_plot import plot_answer
from knowmat.report.breakdown import Bars, Curves
from knowmat.report.chart import Chart, as_array, bars, colour_limit
from knowmat.report.drawing import GREY, PLAIN, TITLE, WARNING
from knowmat.report.explanation import explained_output, input_charts, with_tokens_named
from knowmat.report.heat import in_cells
from knowmat.report.outputs import aligned
from knowmat.report.record import Explanation

_WIDTH = 12  # Inches.
_LINE = 136  # Characters.
_SMALL_MAPS = 6


def plot_explanation(explanation: Explanation) -> Figure:
    if explanation.answer is not None:
        return plot_answer(explanation)
    output, charts = explained_output(explanation), input_charts(explanation)
    # Each band's height, and what draws it.
    bands: list[tuple[float, Callable[[SubFigure], None]]] = []
    title = f"{visible(output.name, 70)}:  {output.caption}"
    facts = f"{breakdown.facts(explanation)} · top class: {breakdown.top_class(explanation)}"
    bands.append((0.65, partial(drawing.heading, title=title, facts=facts)))
    for shown, chart in charts:
        depths = explanation.explained_maps().get(shown.key) if chart.quantity == "heat" else None
        if chart.kind == "map" and chart.strip is None:
            bands.append((_input_height(chart), partial(_maps, chart=chart, depths=depths)))
            continue
        bands.append((_input_height(chart), partial(_along_a_line, chart=chart)))
        if depths is not None and len(charts) == 1:
            bands.append((3.4, partial(_depth_grid, chart=chart, depths=depths)))
    last = charts[-1][0]
    curves = breakdown.depth_curves(explanation, last.key)
    if curves and last.title and last.key is not None:
        curves = replace(curves, names=[last.title, *curves.names[1:]])
    splits = [b for b in (breakdown.bias_bars(explanation), breakdown.part_bars(explanation)) if b]
    if curves or splits:
        bands.append((3.7, partial(_inside, explanation=explanation, curves=curves, splits=splits)))
    heights = [height for height, _ in bands]
    figure = drawing.NotebookFigure((_WIDTH, sum(heights)), layout="constrained", dpi=130)
    rows = figure.subfigures(len(bands), height_ratios=heights, squeeze=False)
    for row, (_, draw) in zip(rows.flat, bands, strict=True):
        draw(row)
    return figure


def _inside(
    band: SubFigure, explanation: Explanation, curves: Curves | None, splits: list[Bars]
) -> None:
    widths = ([1.3] if curves else []) + [1.0] * len(splits)
    grid = list(band.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0])
    if curves:
        lines = {k: as_array(explanation.explained(v)) for k, v in curves.lines.items()}
        _curves(grid.pop(0), curves.names, lines, explained_output(explanation).logit)
    for axes, split in zip(grid, splits, strict=True):
        _bars(axes, split.title, *split.largest(as_array(explanation.explained(split.values))))


def _input_height(chart: Chart) -> float:
    if chart.strip is not None:
        return 2.4
    if chart.kind == "map":
        return 1.2 + max(3.2 * min(drawing.map_ratio(chart), 1.2), 1.6)
    if chart.kind == "tokens":
        return 1 + drawing.LINE_HEIGHT * drawing.TokenLines(chart.labels, _LINE).count
    return 0.8 + 0.19 * len(bars(chart)[0])


def _maps(band: SubFigure, chart: Chart, depths: DepthMaps | None) -> None:
    """The input and its map, then a few of the maps that the heat map is made from."""
    left = band
    if depths is not None:
        left, right = band.subfigures(1, 2, width_ratios=[3, 2], squeeze=False).flat
        _small_maps(right, chart, depths)
    grid = left.subplots(1, 1 if chart.picture is None else 2, squeeze=False)[0]
    if chart.picture is not None:
        grid[0].imshow(chart.picture, origin="lower" if chart.rate else "upper")
        grid[0].set(xticks=[], yticks=[], anchor=(0.5, 0))
        grid[0].set_title(visible(chart.title, 30) or "Input", **TITLE)
    (panel,) = chart.panels
    drawing.draw_map(grid[-1], chart, panel.values, chart.limit)
    grid[-1].set_title("Heat map" if depths is not None else chart.heading, **TITLE)
    meaning = f"{chart.meaning}: red raises, blue lowers"
    largest = np.abs(panel.values).max()
    drawing.colour_bar([grid[-1]], meaning, chart.limit, largest, True, shrink=0.9, pad=0.02)
    if panel.warning:
        grid[-1].set_xlabel(panel.warning, **WARNING)


def _small_maps(band: SubFigure, chart: Chart, depths: DepthMaps) -> None:
    named = list(zip(breakdown.cut_names(depths), depths.maps, strict=True))
    named = named[:1] + [(name, cut) for name, cut in named[1:] if cut.cells.any()]
    # A name with an operation in it is a cut inside a layer.
    whole = [pair for pair in named[:-1] if not pair[0].endswith(")")] + named[-1:]
    named = whole if len(whole) >= _SMALL_MAPS else named
    band.suptitle("Contributions at some depths, each on its own scale", **TITLE)
    grid = band.subplots(2, _SMALL_MAPS // 2).ravel()
    chosen = _spaced(len(named), _SMALL_MAPS)
    for axes, (name, cut) in zip(grid, (named[i] for i in chosen), strict=False):
        values = in_cells(chart, as_array(depths.enlarged(cut, cut.cells)))[0]
        drawing.draw_map(axes, chart, values, colour_limit(values, "map"))
        axes.set(xticks=[], yticks=[])
        cells = as_array(cut.cells)
        sums = aligned(cells[cells > 0].sum(), cells[cells < 0].sum())
        axes.set_title(_ending(name, 22), fontsize=8.5, pad=3, **PLAIN)
        axes.set_xlabel("+{}  {}".format(*sums), fontsize=8, labelpad=2, color="#444444")
    for axes in grid[len(chosen) :]:
        axes.set_axis_off()


def _along_a_line(band: SubFigure, chart: Chart) -> None:
    """Bars, tokens or a sound."""
    (panel,) = chart.panels
    axes = band.add_subplot()
    title = ": ".join(filter(None, [visible(chart.title, 30), chart.heading]))
    if chart.kind == "bars":
        names, (values,) = bars(chart)
        drawing.draw_bars(axes, names, values, grey_last=True)
        _value_column(axes, values)
    else:
        if chart.kind == "map":
            drawing.draw_map(axes, chart, panel.values, chart.limit)
        else:
            lines = drawing.TokenLines(chart.labels, _LINE)
            lines.draw(axes, panel.values, chart.limit)
            title += lines.hidden_note(panel.values)
        largest = np.abs(panel.values).max()
        place = {"shrink": 0.25, "aspect": 28, "anchor": (0, 1), "pad": 0.03, "fraction": 0.3}
        drawing.colour_bar([axes], chart.meaning, chart.limit, largest, True, **place)
    axes.set_title(title, loc="left", **TITLE)
    axes.set_title(panel.warning, loc="right", **WARNING)


def _depth_grid(band: SubFigure, chart: Chart, depths: DepthMaps) -> None:
    """A row for each depth, and a column for each moment, or for the tokens with the most heat."""
    maps = [in_cells(chart, breakdown.by_token(depths, cut))[0].ravel() for cut in depths.maps]
    axes, values = band.add_subplot(), np.stack(maps)
    limit = colour_limit(values, chart.kind)
    heat = np.abs(chart.panels[0].values.ravel()) + np.abs(values[-1])
    note = drawing.draw_grid(axes, with_tokens_named(chart), values, limit, heat)
    names = breakdown.cut_names(depths)
    ticks = _labelled_cuts(names, 17)
    axes.set_yticks(ticks, [_ending(names[i], 22) for i in ticks], fontsize=8, **PLAIN)
    axes.set_title(f"Contributions at each depth{note}", loc="left", **TITLE)
    place = {"shrink": 0.25, "aspect": 28, "anchor": (0, 1), "pad": 0.02}
    meaning = f"contribution per {chart.unit}"
    drawing.colour_bar([axes], meaning, limit, np.abs(values).max(), True, **place)


def _curves(axes: Axes, names: list[str], lines: dict[str, np.ndarray], logit: float) -> None:
    every = np.concatenate([*lines.values(), [0]])
    limit = max(breakdown.axis_limit(every), abs(logit))
    for (name, values), colour in zip(lines.items(), ("black", "#1b7837"), strict=False):
        axes.plot(values.clip(-limit, limit), ".-", color=colour, linewidth=1.2, label=name)
        beyond = np.flatnonzero(np.abs(values) > limit)
        axes.plot(beyond, values[beyond].clip(-limit, limit), "D", color=colour, mfc="white", ms=5)
        if beyond.size:
            far = beyond[np.abs(values[beyond]).argmax()]
            text = f"off the scale, to {aligned(values[far])[0]}"
            at = beyond[-1], np.sign(values[far]) * limit
            axes.annotate(text, at, (7, -3), textcoords="offset points", fontsize=8)
    axes.axhline(logit, color=GREY, linestyle="--", linewidth=1, label="the logit")
    axes.axhline(0, color="black", linewidth=0.5)
    ticks = _labelled_cuts(names, 8)
    labels = [_ending(names[i], 18) for i in ticks]
    axes.set_xticks(ticks, labels, rotation=35, ha="right", rotation_mode="anchor", **PLAIN)
    axes.tick_params(labelsize=8)
    axes.set_ylabel("held by the units; the rest is added later", fontsize=8.5)
    axes.legend(fontsize=8, edgecolor="none")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Where the logit is made", loc="left", **TITLE)


def _bars(axes: Axes, title: str, names: list[str], values: np.ndarray) -> None:
    limit = breakdown.axis_limit(values)
    drawing.draw_bars(axes, [_ending(name, 28) for name in names], values.clip(-limit, limit))
    for row in np.flatnonzero(np.abs(values) > limit).tolist():
        axes.text(0.8 * limit * np.sign(values[row]), row, "//", color="white", va="center")
    axes.tick_params("y", labelsize=8)
    _value_column(axes, values)
    axes.set_title(visible(title, 40), **TITLE)


def _value_column(axes: Axes, values: np.ndarray) -> None:
    column = axes.secondary_yaxis("right")
    column.set_ticks(range(len(values)), aligned(*values), fontsize=8, ha="right")
    column.tick_params(length=0, pad=5 * max(map(len, aligned(*values))) + 3)
    column.spines["right"].set_visible(False)


def _labelled_cuts(names: list[str], most: int) -> list[int]:
    """At most `most`, spaced apart, of the cuts that end a layer, or of all if those are few."""
    whole = [i for i, name in enumerate(names) if not name.endswith(")")]
    whole = whole if len(whole) > 2 else list(range(len(names)))
    ticks = whole[:1]
    for cut in whole[1:]:
        if cut - ticks[-1] >= len(names) / most:
            ticks.append(cut)
    return ticks


def _spaced(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _ending(name: str, longest: int) -> str:
    """A layer's name says most at its end."""
    return visible(name if len(name) <= longest else f"…{name[1 - longest :]}")

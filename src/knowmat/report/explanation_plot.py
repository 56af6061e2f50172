"""An explanation as one figure: where in the input, at what depth, and through which parts."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from knowmat.core.text import visible
from knowmat.inside.heatmap import DepthMaps
from knowmat.report import breakdown, drawing
from knowmat.report.answer_plot import draw_answer_grid, grid_height
from knowmat.report.charts import input_charts
from knowmat.report.colours import GREY, LINES
from knowmat.report.description import Bars, Chart, Curves, colour_limit
from knowmat.report.drawing import BAR_AT_LEFT, PLAIN, TITLE, WARNING
from knowmat.report.record import Explanation, aligned, as_array
from knowmat.report.tested import checked_rows, has_sentences, sources_rows

_WIDTH = 12  # Inches.
_LINE = 136  # Characters.
_TITLE = 96  # Characters.
_SMALL_MAPS = 6

Band = tuple[float, Callable[[SubFigure], None]]
"""A part of the figure: its height, and what draws it."""


def plot_explanation(explanation: Explanation) -> Figure:
    charts, tables = input_charts(explanation), []
    if explanation.sources is not None and has_sentences(explanation):
        tables.append(sources_rows(explanation.sources.sentences, "Sources", 150))
    if explanation.checked is not None:
        tables.append(checked_rows(explanation, 100))
    own = _of_one_output if explanation.answer is None else _of_answer
    bands = own(explanation, charts)
    for header, lines in tables:
        table = partial(drawing.draw_table, header=header, lines=lines)
        bands.append((drawing.table_height(lines), table))
    heights = [height for height, _ in bands]
    figure = drawing.NotebookFigure((_WIDTH, sum(heights)), layout="constrained", dpi=130)
    rows = figure.subfigures(len(bands), height_ratios=heights, squeeze=False)
    for row, (_, draw) in zip(rows.flat, bands, strict=True):
        draw(row)
    return figure


def _of_answer(explanation: Explanation, charts: list[Chart]) -> list[Band]:
    """A grid of its tokens, unless it is long. Then any image, and a passage that is lit."""
    title = f"Answer: “{visible((explanation.answer or '').strip(), _TITLE - 10)}”"
    bands: list[Band] = [
        (0.65, partial(drawing.heading, title=title, facts=breakdown.facts(explanation)))
    ]
    pictures = [chart for chart in charts if chart.kind == "map" and chart.strip is None]
    is_whole = explanation.sources is not None and explanation.texts == [explanation.answer]
    if (others := [chart for chart in charts if chart not in pictures]) and not is_whole:
        bands.append((grid_height(others), partial(draw_answer_grid, charts=others)))
    for chart in pictures:
        whole = replace(chart, values=chart.values.sum(0)[None], outputs=chart.outputs[:1])
        whole = replace(whole, depths=None, heading="Heat map of the whole answer")
        bands.append((_input_height(whole), partial(_maps, chart=whole)))
    if (sources := explanation.sources) is not None and (is_whole or has_sentences(explanation)):
        text = next(chart for chart in charts if chart.input.key == "input_ids")
        own = sources.prompt.is_own
        labels = tuple(label for label, is_own in zip(text.labels, own, strict=False) if is_own)
        heading, input = "Where in the prompt the answer came from", replace(text.input, title="")
        lit = Chart(
            input,
            "tokens",
            "token",
            sources.heat[own][None],
            labels,
            heading=heading,
            quantity="heat",
        )
        bands.append((_input_height(lit), partial(_sequence, chart=lit)))
    return bands


def _of_one_output(explanation: Explanation, charts: list[Chart]) -> list[Band]:
    (output,) = explanation.explained
    bands: list[Band] = []
    room = min(70, max(20, _TITLE - len(output.headline)))
    title = f"{visible(output.name, room)}:  {output.headline}"
    facts = breakdown.facts(explanation)
    facts += explanation.top_class and f" · top class: {explanation.top_class}"
    bands.append((0.65, partial(drawing.heading, title=title, facts=facts)))
    if why := textwrap.wrap(visible(explanation.why_no_baseline, 400), 180):
        bands.append((0.1 + 0.15 * len(why), partial(_remark, text="\n".join(why))))
    for chart in charts:
        is_picture = chart.kind == "map" and chart.strip is None
        bands.append(
            (_input_height(chart), partial(_maps if is_picture else _sequence, chart=chart))
        )
        if not is_picture and chart.depths is not None and len(charts) == 1:
            bands.append((3.4, partial(_depth_grid, chart=chart, depths=chart.depths)))
    last = charts[-1].input
    curves = breakdown.depth_curves(explanation, last, [output])
    if curves and last.title and last.key is not None:
        curves = replace(curves, names=[last.title, *curves.names[1:]])
    splits = breakdown.inner_bars(explanation, [output])
    if curves or splits:
        height = 3.7 if curves or len(splits) > 1 else 2.3
        bands.append((height, partial(_inside, curves=curves, splits=splits)))
    return bands


def _remark(band: SubFigure, text: str) -> None:
    band.text(0.008, 0.9, text, va="top", **PLAIN, **WARNING)


def _inside(band: SubFigure, curves: Curves | None, splits: list[Bars]) -> None:
    widths = ([1.3] if curves else []) + [1.0] * len(splits)
    grid = list(band.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0])
    if curves:
        _curves(grid.pop(0), curves)
    for axes, bars in zip(grid, splits, strict=True):
        _bars(axes, bars)


def _input_height(chart: Chart) -> float:
    if chart.strip is not None:
        return 2.4
    if chart.kind == "map":
        return 1.2 + max(3.2 * min(drawing.map_ratio(chart), 1.2), 1.6)
    if chart.kind == "tokens":
        return 1 + drawing.LINE_HEIGHT * drawing.lines_of(chart, _LINE).count
    if chart.is_waterfall:
        return 0.8 + 0.24 * (len(chart.waterfalls[0].steps) + 2)
    return 0.8 + 0.19 * len(chart.bars.drawn()[0])


def _maps(band: SubFigure, chart: Chart) -> None:
    """The input and its map, then a few of the maps that the heat map is made from."""
    left, depths = band, chart.depths
    if depths is not None:
        left, right = band.subfigures(1, 2, width_ratios=[3, 2], squeeze=False).flat
        _small_maps(right, chart, depths)
    else:  # The middle keeps a map and its colour bar as wide as they are beside small maps.
        left = band.subfigures(1, 3, width_ratios=[1, 3, 1], squeeze=False)[0, 1]
    grid = left.subplots(1, 1 if chart.picture is None else 2, squeeze=False)[0]
    if chart.picture is not None:
        grid[0].imshow(chart.picture, origin="lower" if chart.input.rate else "upper")
        grid[0].set(xticks=[], yticks=[], anchor=(0.5, 0))
        grid[0].set_title(visible(chart.input.title, 30) or "Input", **TITLE)
    (values,), (warning,) = chart.values, chart.warnings
    drawing.draw_map(grid[-1], chart, values, chart.limit)
    grid[-1].set_title("Heat map" if depths is not None else chart.heading, **TITLE)
    meaning = f"{chart.meaning}: red raises, blue lowers"
    drawing.colour_bar([grid[-1]], meaning, chart.limit, values, shrink=0.9, pad=0.02)
    if warning:
        grid[-1].set_xlabel(warning, **WARNING)


def _small_maps(band: SubFigure, chart: Chart, depths: DepthMaps) -> None:
    named = list(zip(breakdown.cut_names(depths), depths.maps, strict=True))
    named = named[:1] + [(name, cut) for name, cut in named[1:] if cut.cells.any()]
    # A name with an operation in it is a cut inside a layer.
    whole = [pair for pair in named[:-1] if not pair[0].endswith(")")] + named[-1:]
    named = whole if len(whole) >= _SMALL_MAPS else named
    band.suptitle("Contributions at some depths, each on its own scale", **TITLE)
    grid = band.subplots(2, _SMALL_MAPS // 2).ravel()
    chosen = np.linspace(0, len(named) - 1, min(len(named), _SMALL_MAPS)).round().astype(int)
    for axes, (name, cut) in zip(grid, (named[i] for i in chosen), strict=False):
        values = chart.at_depth(cut)[0]
        drawing.draw_map(axes, replace(chart, frames=None), values, colour_limit(values, "map"))
        axes.set(xticks=[], yticks=[])
        cells = as_array(cut.cells)
        sums = aligned(cells[cells > 0].sum(), cells[cells < 0].sum())
        axes.set_title(_ending(name, 22), fontsize=8.5, pad=3, **PLAIN)
        axes.set_xlabel("+{}  {}".format(*sums), fontsize=8, labelpad=2, color="#444444")
    for axes in grid[len(chosen) :]:
        axes.set_axis_off()


def _sequence(band: SubFigure, chart: Chart) -> None:
    """Bars, tokens or a sound."""
    (values,), warning = chart.values, "".join(chart.warnings)
    axes = band.add_subplot()
    title = ": ".join(filter(None, [visible(chart.input.title, 30), chart.title]))
    if chart.is_waterfall:
        drawing.draw_waterfall(axes, *chart.waterfalls)
    elif chart.kind == "bars":
        names, (values,) = chart.bars.drawn()
        drawing.draw_bars(axes, names, values, grey_last=True)
        drawing.value_column(axes, aligned(*values))
    else:
        if chart.kind == "map":
            drawing.draw_map(axes, chart, values, chart.limit)
        else:
            lines = drawing.lines_of(chart, _LINE)
            lines.draw(axes, values, chart.limit)
            title += lines.hidden_note(values)
        drawing.colour_bar([axes], chart.meaning, chart.limit, values, fraction=0.3, **BAR_AT_LEFT)
    axes.set_title(title, loc="left", **TITLE)
    axes.set_title(warning, loc="right", **WARNING)


def _depth_grid(band: SubFigure, chart: Chart, depths: DepthMaps) -> None:
    """A row for each depth, and a column for each moment, or for the tokens with the most heat."""
    axes, values = band.add_subplot(), np.stack([chart.at_depth(c).ravel() for c in depths.maps])
    limit = colour_limit(values, chart.kind)
    heat = np.abs(chart.values.ravel()) + np.abs(values[-1])
    note = drawing.draw_grid(axes, chart, values, limit, heat)
    names = breakdown.cut_names(depths)
    ticks = _labelled_cuts(names, 17)
    axes.set_yticks(ticks, [_ending(names[i], 22) for i in ticks], fontsize=8, **PLAIN)
    axes.set_title(f"Contributions at each depth{note}", loc="left", **TITLE)
    meaning = f"contribution per {chart.unit}"
    drawing.colour_bar([axes], meaning, limit, values, signed=True, **BAR_AT_LEFT | {"pad": 0.02})


def _curves(axes: Axes, curves: Curves) -> None:
    names, limit = curves.names, curves.limit
    for name, values, colour in zip(curves.lines, curves.values[0], LINES, strict=False):
        axes.plot(values.clip(-limit, limit), ".-", color=colour, linewidth=1.2, label=name)
        beyond = np.flatnonzero(np.abs(values) > limit)
        axes.plot(beyond, values[beyond].clip(-limit, limit), "D", color=colour, mfc="white", ms=5)
        if beyond.size:
            far = beyond[np.abs(values[beyond]).argmax()]
            text = f"off the scale, to {aligned(values[far])[0]}"
            at = beyond[-1], np.sign(values[far]) * limit
            axes.annotate(text, at, (7, -3), textcoords="offset points", fontsize=8)
    axes.axhline(curves.ends[0], color=GREY, linestyle="--", linewidth=1, label=curves.goal)
    axes.axhline(0, color="black", linewidth=0.5)
    ticks = _labelled_cuts(names, 8)
    labels = [_ending(names[i], 18) for i in ticks]
    axes.set_xticks(ticks, labels, rotation=35, ha="right", rotation_mode="anchor", **PLAIN)
    axes.tick_params(labelsize=8)
    axes.set_ylabel(curves.meaning, fontsize=8.5)
    axes.legend(fontsize=8, edgecolor="none")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(curves.title, loc="left", **TITLE)


def _bars(axes: Axes, bars: Bars) -> None:
    (names, (values,)), limit = bars.drawn(), bars.limit
    drawing.draw_bars(axes, [_ending(name, 28) for name in names], values.clip(-limit, limit))
    for row in np.flatnonzero(np.abs(values) > limit).tolist():
        axes.text(0.8 * limit * np.sign(values[row]), row, "//", color="white", va="center")
    axes.tick_params("y", labelsize=8)
    drawing.value_column(axes, aligned(*values))
    axes.set_title(visible(bars.title, 40), **TITLE)
    if bars.note:
        axes.set_xlabel(textwrap.fill(bars.note, 42), fontsize=8, color="#444444")


def _labelled_cuts(names: Sequence[str], most: int) -> list[int]:
    """At most `most`, spaced apart, of the cuts that end a layer, or of all if those are few."""
    whole = [i for i, name in enumerate(names) if not name.endswith(")")]
    whole = whole if len(whole) > 2 else list(range(len(names)))
    ticks = whole[:1]
    for cut in whole[1:]:
        if cut - ticks[-1] >= len(names) / most:
            ticks.append(cut)
    return ticks


def _ending(name: str, longest: int) -> str:
    """A layer's name says most at its end."""
    return visible(name if len(name) <= longest else f"…{name[1 - longest :]}")

"""The `Curves` and `Bars` that split an output by depth, by layer and by head."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from knowmat.core.text import visible
from knowmat.inside.heatmap import DepthMaps
from knowmat.inside.ranking import Ranking
from knowmat.report.description import Bars, Curves
from knowmat.report.inputs import Input
from knowmat.report.record import Explanation, Output, as_array, true_label

_FEWEST_BLOCKS = 12
_ALL = "all units"


def facts(explanation: Explanation) -> str:
    """One line on the model, the rule or baseline, the place that is explained and the label."""
    about = explanation.about
    parts = [visible(str(about.origin.model or ""), 60), f"rule {explanation.rule}"]
    if explanation.baseline:
        parts[-1] = explanation.baseline.fact
    if explanation.asked_rule:
        parts[-1] += f" ({explanation.asked_rule} misleads on this model)"
    if (count := about.readout.cut_after) is not None:
        parts.append(f"the answer is cut after {count:,} token{'s' * (count != 1)}")
    if defaults := about.origin.defaults:
        parts.append(visible(", ".join(d.partition(":")[0].lower() for d in defaults), 80))
    if about.readout.note:
        parts.append(visible(str(about.readout.note), 80))
    if (label := true_label(about)) is not None:
        parts.append(f"true label: {visible(label, 40)}")
    if about.readout.centred:
        parts.append("logits less their mean over the vocabulary")
    return " · ".join(filter(None, parts))


def depth_curves(
    explanation: Explanation, input: Input, outputs: Sequence[Output]
) -> Curves | None:
    """What the units at each depth after an input hold of the output. Biases add the rest."""
    if not explanation.maps:
        return None
    depths = explanation.maps.get(input.key)
    if explanation.baseline:
        return None if depths is None else _difference_curves(explanation, depths, input, outputs)
    logits = np.array([output.logit for output in explanation.outputs])
    if depths is None or len(depths.maps) == 1:
        # No positions, so the layers that add a bias mark the depth.
        names = short_names(["input", *explanation.biases])
        biases = list(map(as_array, explanation.biases.values()))
        lines = {_ALL: np.cumsum([logits - sum(biases), *biases], 0)}
    else:
        names, lines = [*cut_names(depths), "output"], _lines(depths, logits, input)
    return _curves(explanation, outputs, names, lines) if len(names) > 1 else None


def _difference_curves(
    explanation: Explanation, depths: DepthMaps, input: Input, outputs: Sequence[Output]
) -> Curves | None:
    """From a baseline, all the units hold the whole difference, unless there are other inputs."""
    lines = _lines(depths, np.array([output.input for output in explanation.outputs]), input)
    if len(explanation.inputs) == 1:
        del lines[next(iter(lines))]
    if not lines or len(depths.maps) == 1:
        return None
    return replace(
        _curves(explanation, outputs, [*cut_names(depths), "output"], lines),
        title="Where the difference gathers",
        goal="the whole difference",
        meaning="held of the difference from the baseline",
    )


def _lines(depths: DepthMaps, ends: np.ndarray, input: Input) -> dict[str, np.ndarray]:
    """What all the units hold, and those where the output gathers: each (cuts + 1, rows)."""
    name = f"the units of the {input.title}, and at the end all" if input.title else _ALL
    lines = {name: np.array([*(as_array(cut.total) for cut in depths.maps), ends])}
    gathered = [as_array(cut.unplaced + depths.at_readout(cut)) for cut in depths.maps]
    if np.any(gathered):
        is_read = not depths.readout.isnan().all()
        where = "the position that is read" if is_read else "the class token, or the like"
        lines[where] = np.array([*gathered, ends])
    return lines


def _curves(
    explanation: Explanation,
    outputs: Sequence[Output],
    names: Sequence[str],
    lines: dict[str, np.ndarray],
) -> Curves:
    values = explanation.rows_for(outputs, np.stack([line.T for line in lines.values()], 1))
    return Curves(outputs, list(lines), names, values)


def inner_bars(explanation: Explanation, outputs: Sequence[Output]) -> list[Bars]:
    """The bias column by layer, and the top heads or channels, where each is known."""
    bars = []
    if explanation.biases and not explanation.baseline:
        names, rows = _by_block(explanation.biases)
        values = as_array(explanation.rows_for(outputs, rows))
        bars.append(Bars("The bias column, by layer", outputs, names, values, order="place"))
    if ranking := explanation.ranking:
        title, names = _ranked_names(ranking)
        values = as_array(explanation.rows_for(outputs, ranking.values))
        note = "What flows through each, and not what removing it would do."
        note += " A check tests that." if explanation.checked is None else ""
        bars.append(
            Bars(title, outputs, names, values, count=12, order="value", rest=None, note=note)
        )
    return bars


def _by_block(biases: dict[str, Tensor]) -> tuple[list[str], Tensor]:
    """Names are cut to the fewest levels that still tell a dozen apart."""
    paths = [name.split(".") for name in biases]
    for levels in range(1, max(map(len, paths)) + 1):
        blocks = [".".join(path[:levels]).partition(" (")[0] or path[0] for path in paths]
        if len(set(blocks)) >= _FEWEST_BLOCKS:
            break
    sums: dict[str, Tensor] = {}
    for block, shares in zip(blocks, biases.values(), strict=True):
        sums[block] = sums.get(block, 0) + shares
    return short_names(list(sums)), torch.stack(list(sums.values()), 1)


def _ranked_names(parts: Ranking) -> tuple[str, list[str]]:
    """A title, and a name for each part."""
    layers = list(dict.fromkeys(layer for layer, _ in parts.places))
    short = dict(zip(layers, short_names(layers), strict=True))
    if parts.kind == "head":
        # "h.9.attn" says no more than "h.9", if it is the only attention there.
        blocks = [re.sub(r"(?<=\d)\.[^\d#]+(?=(#\d+)?$)", "", name) for name in short.values()]
        if len(set(blocks)) == len(blocks):
            short = dict(zip(layers, blocks, strict=True))
        title = f"Top heads, of {len(parts.places):,}"
        names = [f"{short[layer]}, head {number}" for layer, number in parts.places]
    else:
        title = f"Top {parts.kind}s of {short[layers[0]]}, of {len(parts.places):,}"
        names = [f"{parts.kind} {number}" for _, number in parts.places]
    return title, names


def cut_names(depths: DepthMaps) -> list[str]:
    """A cut that is no layer's output is named after an operation, which tells a reader nothing."""
    layers = [
        cut.name.rpartition("(")[0].strip() if cut.name.endswith(")") else cut.name
        for cut in depths.maps
    ]
    short = dict(zip(layers, short_names(layers), strict=True))
    names: list[str] = []
    for cut, layer in zip(depths.maps, layers, strict=True):
        if layer == cut.name:
            names.append(short[layer])
        elif layer:
            names.append(f"{short[layer]} (inside)")
        else:
            names.append(f"{names[-1].partition(' (')[0]} (after)")
        if layer != cut.name and (count := sum(n.startswith(names[-1][:-1]) for n in names)) > 1:
            names[-1] = f"{names[-1][:-1]}, {count})"
    return names


def short_names(names: Sequence[str]) -> list[str]:
    """Each from the level before its first number, as in "h.9" for "transformer.h.9".

    If two would then be the same, the level before that stands in its place, as in "encoder.0".
    """
    for replacement in (r"\2", r"\1"):
        numbered = r"^(?:[^.]+\.)*?(?:([^.]+)\.)?([^.]+)(?=\.\d+\b)"
        short = [re.sub(numbered, replacement, name, count=1).lstrip(".") for name in names]
        if len(set(short)) == len(set(names)):
            return short
    return list(names)

"""An explanation's outputs, split by depth, by layer and by head. Figures and pages share it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knowmat.core.given import Key
from knowmat.core.text import visible
from knowmat.inside.heatmap import DepthMap, DepthMaps
from knowmat.report.chart import as_array
from knowmat.report.outputs import output_name, true_label
from knowmat.report.record import Explanation

_FEWEST_BLOCKS = 12


@dataclass(frozen=True)
class Bars:
    """Named values, (C, names), of which the `count` largest are shown.

    Attributes:
        in_order: they keep their order, and what is left out is summed into one more bar.
    """

    title: str
    names: list[str]
    values: Tensor
    count: int
    in_order: bool

    def largest(self, values: np.ndarray) -> tuple[list[str], np.ndarray]:
        """What is shown of one row. viewer.js follows the same rule."""
        shown = np.argsort(-np.abs(values), kind="stable")[: self.count]
        shown = (
            np.sort(shown) if self.in_order else shown[np.argsort(-values[shown], kind="stable")]
        )
        names, kept = [self.names[i] for i in shown], values[shown]
        if self.in_order and (rest := len(values) - len(shown)):
            return [*names, f"the other {rest:,}"], np.append(kept, np.delete(values, shown).sum())
        return names, kept


@dataclass(frozen=True)
class Curves:
    """Along the depth, from the input to the output: {what a line is: (C, names)}."""

    names: list[str]
    lines: dict[str, Tensor]


def facts(explanation: Explanation) -> str:
    """One line on the model, the rule, the place that is explained and the true label."""
    matrix, about = explanation.matrix, explanation.matrix.about
    parts = [visible(str(about.origin.model or ""), 60), f"rule {matrix.rule}"]
    if explanation.asked_rule:
        parts[-1] += f" ({explanation.asked_rule} misleads on this model)"
    if (count := about.readout.cut_after) is not None:
        parts.append(f"the answer is cut after {count:,} token{'s' * (count != 1)}")
    if about.readout.note:
        parts.append(visible(str(about.readout.note), 80))
    if (label := true_label(about)) is not None:
        parts.append(f"true label: {visible(label, 40)}")
    if about.readout.centred:
        parts.append("logits less their mean over the vocabulary")
    return " · ".join(filter(None, parts))


def top_class(explanation: Explanation) -> str:
    index = explanation.top_class
    return output_name(index, explanation.matrix.about.outputs.named().get(index))


def depth_curves(explanation: Explanation, key: Key | None) -> Curves | None:
    """What the units at each depth after an input hold of the output. Biases add the rest."""
    if not explanation.maps:
        return None
    matrix, depths = explanation.matrix, None if key is None else explanation.maps[key]
    logits = matrix.logits
    if depths is None or len(depths.maps) == 1:
        # No positions, so the layers that add a bias mark the depth.
        biases = explanation.biases.values()
        steps = torch.stack([logits - sum(biases), *biases], 1)
        names = short_names(["input", *explanation.biases])
        return Curves(names, {"all units": steps.cumsum(1)}) if len(names) > 1 else None
    cuts = depths.maps
    lines = {"all units": torch.stack([*(cut.total for cut in cuts), logits], 1)}
    gathered = [cut.unplaced + depths.at_readout(cut) for cut in cuts]
    if any(values.any() for values in gathered):
        where = "the position that is read"
        if depths.readout.isnan().all():
            where = "the class token, or the like"
        lines[where] = torch.stack([*gathered, logits], 1)
    return Curves([*cut_names(depths), "output"], lines)


def bias_bars(explanation: Explanation) -> Bars | None:
    """By block: names are cut to the fewest levels that still tell a dozen apart."""
    biases = explanation.biases
    if not biases:
        return None
    paths = [name.split(".") for name in biases]
    for levels in range(1, max(map(len, paths)) + 1):
        blocks = [".".join(path[:levels]).partition(" (")[0] or path[0] for path in paths]
        if len(set(blocks)) >= _FEWEST_BLOCKS:
            break
    sums: dict[str, Tensor] = {}
    for block, shares in zip(blocks, biases.values(), strict=True):
        sums[block] = sums.get(block, 0) + shares
    values = torch.stack(list(sums.values()), 1)
    return Bars("The bias column, by layer", short_names(list(sums)), values, 20, in_order=True)


def part_bars(explanation: Explanation) -> Bars | None:
    parts = explanation.ranking
    if parts is None:
        return None
    layers = list(dict.fromkeys(layer for layer, _ in parts.places))
    short = dict(zip(layers, short_names(layers), strict=True))
    if parts.kind == "head":
        # "h.9.attn" says no more than "h.9", if it is the only attention there.
        blocks = [re.sub(r"(?<=\d)\.[^\d]+$", "", name) for name in short.values()]
        if len(set(blocks)) == len(blocks):
            short = dict(zip(layers, blocks, strict=True))
        title = f"Top heads, of {len(parts.places):,}"
        names = [f"{short[layer]}, head {number}" for layer, number in parts.places]
    else:
        title = f"Top {parts.kind}s of {short[layers[0]]}, of {len(parts.places):,}"
        names = [f"{parts.kind} {number}" for _, number in parts.places]
    return Bars(title, names, parts.values, 12, in_order=False)


def cut_names(depths: DepthMaps) -> list[str]:
    return short_names([cut.name for cut in depths.maps])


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


def by_token(depths: DepthMaps, cut: DepthMap) -> np.ndarray:
    """(C, tokens), also where the cut has pooled them."""
    return as_array(depths.enlarged(cut, cut.cells))


def axis_limit(values: np.ndarray) -> float:
    """Where bars and curves are cut off, so that a few huge ones do not flatten the rest."""
    sizes = np.abs(values[values != 0])
    if not sizes.size:
        return 1.0
    typical = np.quantile(sizes, 0.8, method="higher")
    return float(3 * typical if sizes.max() > 5 * typical else sizes.max())

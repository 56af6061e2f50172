"""What is shown, with its scales, choices and words. Figures, text and pages all draw these.

A `Chart`, `Bars` and `Curves` each have `values`, with a row for each of their `outputs`. A
`Waterfall` is one row of `Bars`, laid end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from knowmat.inside.heatmap import DepthMap, DepthMaps
from knowmat.report.frames import Frames
from knowmat.report.inputs import Input
from knowmat.report.names import EQUALS
from knowmat.report.record import Baseline, Output, aligned, as_array

_FEW_CELLS = 20


@dataclass(frozen=True, eq=False)
class Bars:
    """Named values, (outputs, names), of which the `count` largest get a bar.

    Attributes:
        order: the largest size first, the highest value first, or as they stand.
        rest: how the others make one more bar, if they do.
        has_bias: whether the outputs' biases make a last bar.
        note: says what the values are not.
    """

    title: str
    outputs: Sequence[Output]
    names: Sequence[str]
    values: np.ndarray
    count: int = 20
    order: Literal["size", "value", "place"] = "size"
    rest: Literal["sum", "norm"] | None = "sum"
    has_bias: bool = False
    note: str = ""

    @property
    def chosen(self) -> np.ndarray:
        """Which of `names` get a bar, from the top down."""
        chosen = np.argsort(-np.abs(self.values).max(0), kind="stable")[: self.count]
        if self.order == "value":
            return chosen[np.argsort(-self.values[0, chosen], kind="stable")]
        return np.sort(chosen) if self.order == "place" else chosen

    def drawn(self) -> tuple[list[str], np.ndarray]:
        """The name of each bar, and its lengths, (outputs, bars)."""
        chosen = self.chosen
        names, columns = [self.names[i] for i in chosen], [self.values[:, chosen]]
        if self.rest and (others := np.delete(self.values, chosen, 1)).size:
            names.append(f"the other {others.shape[1]:,}")
            columns.append(others.sum(1) if self.rest == "sum" else np.linalg.norm(others, axis=1))
        if self.has_bias:
            names.append(self.outputs[0].bias_name)
            columns.append(np.array([output.bias for output in self.outputs]))
        return names, np.column_stack(columns)

    @property
    def limit(self) -> float:
        return _axis_limit(self.drawn()[1])


@dataclass(frozen=True, eq=False)
class Waterfall:
    """Steps from the output at the baseline, `start`, to the output at the input."""

    names: Sequence[str]
    steps: np.ndarray
    start: float
    start_name: str
    end_name: str = "this input"

    @property
    def levels(self) -> np.ndarray:
        """Where each step starts, and where the last one ends."""
        return self.start + np.cumsum([0, *self.steps])

    @property
    def span(self) -> tuple[float, float]:
        low, high = self.levels.min(), self.levels.max()
        margin = 0.03 * ((high - low) or abs(high) or 1)
        return float(low - margin), float(high + margin)


@dataclass(frozen=True, eq=False)
class Curves:
    """Values along the depth, (outputs, lines, names), from the input to the output.

    Attributes:
        goal: the name of what each line ends at.
    """

    outputs: Sequence[Output]
    lines: Sequence[str]
    names: Sequence[str]
    values: np.ndarray
    title: str = "Where the logit is made"
    goal: str = "the logit"
    meaning: str = "held by the units; the rest is added later"

    @property
    def ends(self) -> np.ndarray:
        """The goal of each output."""
        return self.values[:, 0, -1]

    @property
    def limit(self) -> float:
        return max(_axis_limit(self.values), *np.abs(self.ends).tolist())


@dataclass(frozen=True, eq=False)
class Strip:
    """An input that runs along time, as a grey picture with a column for each cell of a map.

    Attributes:
        image: (rows, cells) in [0, 1], with the lowest frequency last. Dark is loud.
        length: how many entries along time are drawn. The rest is padding.
        end: where the last cell ends, in seconds if the input's rate is known.
        time_first: whether the input is (time, bands), and not (bands, time).
    """

    image: np.ndarray
    length: int
    end: float
    time_first: bool


@dataclass(frozen=True, eq=False)
class Chart:
    """Values over one input: (outputs, height, width) for a map, or else (outputs, labels).

    Attributes:
        unit: what one value is summed over, such as "pixel".
        labels: the tokens, or the bars' names.
        cell: how many of the input's positions one value of a map spans, each way.
        picture, strip: what lies under a map. An image is (height, width, 3) in [0, 1].
        smooth: whether a map's values are blended into one another.
        heading: says what is drawn.
        quantity: how the values were made. `measure` says what they are.
        depths: the maps that a heat map is made from.
        entries: each bar's value in the input, as text.
        frames: how a map shows a third axis.
    """

    input: Input
    kind: Literal["map", "tokens", "bars"]
    unit: str
    values: np.ndarray
    labels: tuple[str, ...] = ()
    cell: int = 1
    picture: np.ndarray | None = None
    strip: Strip | None = None
    smooth: bool = False
    outputs: Sequence[Output] = ()
    heading: str = ""
    quantity: Literal["contribution", "heat", "difference"] = "contribution"
    depths: DepthMaps | None = None
    entries: tuple[str, ...] = ()
    frames: Frames | None = None

    @property
    def baseline(self) -> Baseline | None:
        return self.outputs[0].baseline if self.outputs else None

    @property
    def measure(self) -> str:
        """Only contributions sum to the output. From a baseline, a heat map's values are such."""
        return "contribution" if self.baseline else self.quantity

    @property
    def meaning(self) -> str:
        return f"{self.measure} per {self.unit}"

    @property
    def title(self) -> str:
        if self.is_waterfall:
            return f"From the baseline's output to this input's, {self.unit} by {self.unit}"
        return f"{self.heading}, frame by frame" if self.frames else self.heading

    @property
    def is_waterfall(self) -> bool:
        return self.kind == "bars" and self.baseline is not None

    @property
    def names(self) -> list[str]:
        """Its labels. From a baseline, each with its value in the input, as in "age = 59"."""
        if not (self.baseline and self.entries):
            return list(self.labels)
        pairs = zip(self.labels, self.entries, strict=True)
        return [name + EQUALS + entry if entry else name for name, entry in pairs]

    @property
    def limit(self) -> float:
        """The end of the colour scale that the outputs share."""
        return colour_limit(self.values, self.kind)

    @property
    def captions(self) -> list[str]:
        if self.measure == "heat":
            return [f"logit {aligned(output.logit)[0]}" for output in self.outputs]
        if self.quantity == "difference":
            shares = ((output.bias / (output.logit or 1)) ** 2 for output in self.outputs)
            return [f"{share:.0%} of its square is in the bias column" for share in shares]
        return [output.caption for output in self.outputs]

    @property
    def warnings(self) -> list[str]:
        """For each output, a sentence if the input columns are a poor account of it."""
        if self.quantity != "contribution" or self.input.title or self.is_waterfall:
            return [""] * len(self.outputs)
        return [_warning(v, o) for v, o in zip(self.values, self.outputs, strict=True)]

    @property
    def bars(self) -> Bars:
        """Its labelled values, and the bias."""
        title = self.input.title or self.unit
        rest: Literal["sum", "norm"] = "norm" if self.quantity == "difference" else "sum"
        return Bars(title, self.outputs, self.names, self.values, rest=rest, has_bias=True)

    @property
    def waterfalls(self) -> list[Waterfall]:
        """One for each output, with the same steps, the largest first."""
        assert self.baseline is not None
        names, steps = replace(self.bars, has_bias=False).drawn()
        if self.input.title:
            others = np.array([output.input for output in self.outputs]) - steps.sum(1)
            names, steps = [*names, "the other inputs"], np.column_stack([steps, others])
        start = "the background's mean" if self.baseline.is_background else "the baseline"
        pairs = zip(steps, self.outputs, strict=True)
        return [Waterfall(names, own, output.bias, start) for own, output in pairs]

    def in_cells(self, maps: np.ndarray) -> np.ndarray:
        """Maps at the input's size, summed into the shape of `values`."""
        if self.kind != "map":
            return maps
        if self.frames is not None:
            planes = self.frames.summed(maps.reshape(len(maps), -1, *self.frames.shape).sum(1))
            return patch_sums(planes, self.cell)
        if self.strip is None:
            return patch_sums(as_planes(maps), self.cell)
        if self.strip.time_first and maps.ndim > 2:
            maps = maps.swapaxes(-2, -1)
        along = maps.reshape(len(maps), -1, maps.shape[-1]).sum(1, keepdims=True)
        return patch_sums(along[..., : self.strip.length], self.cell)

    def at_depth(self, cut: DepthMap) -> np.ndarray:
        """The contributions at one of `depths`, in the shape of `values`."""
        assert self.depths is not None
        return self.in_cells(as_array(self.depths.enlarged(cut, cut.cells)))


def colour_limit(values: np.ndarray, kind: str) -> float:
    """The end of a colour scale.

    Transformers park large values in a text's first token, and in a few patches of an image's
    background. Those lie beyond the end.
    """
    sizes = np.abs(values)
    if kind == "tokens" and sizes[..., 1:].any():
        sizes = sizes[..., 1:]
    sizes = sizes[sizes > 0]
    if not sizes.size:
        return 1.0
    if kind == "map" and sizes.size > _FEW_CELLS:
        return float(min(sizes.max(), 1.5 * np.quantile(sizes, 0.95, method="lower")))
    return float(sizes.max())


def patch_sums(planes: np.ndarray, side: int) -> np.ndarray:
    """Sums over squares of the last two axes. The last squares may be cut short."""
    for axis in (-2, -1):
        planes = np.add.reduceat(planes, np.arange(0, planes.shape[axis], side), axis)
    return planes


def as_planes(maps: np.ndarray) -> np.ndarray:
    """(rows, height, width). One axis becomes a line, and axes before the last two are summed."""
    if maps.ndim == 2:
        return maps[:, None]
    return maps.reshape(len(maps), -1, *maps.shape[-2:]).sum(1)


def _axis_limit(values: np.ndarray) -> float:
    """Where bars and curves are cut off, so that a few huge ones do not flatten the rest."""
    sizes = np.abs(values[values != 0])
    if not sizes.size:
        return 1.0
    typical = np.quantile(sizes, 0.8, method="higher")
    return float(3 * typical if sizes.max() > 5 * typical else sizes.max())


def _warning(values: np.ndarray, output: Output) -> str:
    raising, lowering = values[values > 0].sum(), values[values < 0].sum()
    total = raising + lowering
    logit = total + output.bias
    if abs(total) < 0.1 * (raising - lowering):
        return "These nearly cancel: +{} and {}".format(*aligned(raising, lowering))
    if output.baseline:  # They are all of the difference, however large the baseline's output is.
        return ""
    if abs(total) < 0.25 * abs(logit):
        return f"These are only {abs(total / logit):.0%} of the logit's size"
    if total * logit < 0 or abs(total) > 2 * abs(logit):
        return "The bias column cancels these"
    return ""

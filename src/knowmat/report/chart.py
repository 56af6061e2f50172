"""Rows of a matrix, summed and named for display. Figures, pages and the terminal share it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from knowmat.api.matrix import KnowledgeMatrix, row_positions
from knowmat.core.arguments import whole
from knowmat.core.classes import Classes, choose, output_indices
from knowmat.core.errors import InvalidInput, TooLarge

MAX_ROWS = 32
Names = Sequence[str] | Mapping[int, str]


@dataclass(frozen=True)
class Output:
    """One output, or the difference of two, and how it divides between input and bias."""

    index: int
    name: str
    logit: float
    bias: float

    @property
    def input(self) -> float:
        return self.logit - self.bias

    @property
    def caption(self) -> str:
        """Such as "9.31 = 7.10 input + 2.21 bias"."""
        logit, input, bias = aligned(self.logit, self.input, abs(self.bias))
        return f"{logit} = {input} input {'−' if self.bias < 0 else '+'} {bias} bias"


@dataclass(frozen=True)
class Panel:
    """Values to draw: (height, width) for a map, or one for each token or bar."""

    title: str
    caption: str
    values: np.ndarray
    bias: float


@dataclass(frozen=True)
class Chart:
    """Panels over one input.

    Attributes:
        unit: what one value is summed over, such as "pixel".
        labels: the tokens, or the bars' names.
        picture: the input as (height, width, 3) in [0, 1], where it is an image.
        cell: the side, in the picture's pixels, of one entry of a map.
    """

    kind: Literal["map", "tokens", "bars"]
    unit: str
    panels: tuple[Panel, ...]
    labels: tuple[str, ...] = ()
    picture: np.ndarray | None = None
    cell: int = 1

    @property
    def limit(self) -> float:
        """The end of the colour scale that the panels share. A few extreme pixels lie beyond it."""
        sizes = np.abs(np.stack([panel.values for panel in self.panels])).ravel()
        sizes = sizes[sizes > 0]
        if not sizes.size:
            return 1.0
        many = self.kind == "map" and sizes.size > 500
        return float(np.quantile(sizes, 0.995) if many else sizes.max())


def outputs(
    matrix: KnowledgeMatrix,
    classes: Classes | str,
    against: int | None = None,
    names: Names | None = None,
) -> list[Output]:
    """The chosen outputs, each less `against` if that is given. Computes no row."""
    base = None if against is None else _output(matrix, _one_index(against), names)
    if isinstance(classes, str):
        order = [matrix.classes[row] for row in choose(f"top{matrix.shape[0]}", 0, matrix.logits)]
        order = [index for index in order if index != against] or order
        chosen = order[: len(choose(classes, len(order), matrix.logits))]
    else:
        chosen = output_indices(classes)
    found = [_output(matrix, index, names) for index in chosen]
    if base is None:
        return found
    return [
        Output(o.index, f"{o.name} − {base.name}", o.logit - base.logit, o.bias - base.bias)
        for o in found
    ]


def matrix_chart(
    matrix: KnowledgeMatrix,
    classes: Classes | str | None = None,
    against: int | None = None,
    names: Names | None = None,
    labels: Sequence[str] | None = None,
    patch: int | None = None,
) -> Chart:
    """Computes the chosen rows only: by default the top three, or the top one less `against`."""
    if classes is None:
        classes = "top3" if against is None else "top1"
    chosen = outputs(matrix, classes, against, names)
    if len(chosen) > MAX_ROWS:
        raise TooLarge(
            f"A picture holds at most {MAX_ROWS} classes, not {len(chosen):,}. Choose fewer."
        )
    extra = [] if against is None else [against]
    rows = _array(matrix.rows([output.index for output in chosen] + extra))[:, :-1]
    if extra:
        rows = rows[:-1] - rows[-1]
    panels = [Panel(o.name, o.caption, row, o.bias) for o, row in zip(chosen, rows, strict=True)]
    return arranged(panels, matrix.input, matrix.provenance, labels, patch)


def displacement_chart(columns: Tensor, input: Tensor, provenance: Mapping[str, Any]) -> Chart:
    """The norms of a difference's columns, (d + 1,). Those of one pixel or token add in squares."""
    squares = _array(columns) ** 2
    total = squares.sum()
    caption = f"{squares[-1] / (total or 1):.0%} of its square is in the bias column"
    panel = Panel(f"Displacement {math.sqrt(total):.3g}", caption, squares[:-1], 0.0)
    chart = arranged([panel], input, provenance)
    root = replace(panel, values=np.sqrt(chart.panels[0].values), bias=math.sqrt(squares[-1]))
    return replace(chart, panels=(root,))


def arranged(
    panels: Sequence[Panel],
    input: Tensor,
    provenance: Mapping[str, Any],
    labels: Sequence[str] | None = None,
    patch: int | None = None,
) -> Chart:
    """Sum each panel's flat values into what suits the input: a map, tokens or bars."""
    if patch is not None:
        patch = whole(patch, "patch", 1, allow_bool=True)
    groups = provenance.get("groups") or {}
    by, shape = groups.get("by"), tuple(groups.get("shape", input.shape))
    labels = provenance.get("tokens", provenance.get("columns")) if labels is None else labels
    if by == "token" or (not groups and len(shape) == 3 and labels is not None):
        tokens = math.prod(shape[:-1])
        summed = [replace(p, values=p.values.reshape(tokens, -1).sum(1)) for p in panels]
        return _labelled(Chart("tokens", "token", tuple(summed)), labels)
    if by in ("pixel", "patch") or (not groups and len(shape) >= 3 and labels is None):
        picture = None if groups else _picture(_array(input), provenance.get("preprocessing"))
        return replace(_heat_maps(panels, shape, groups, patch), picture=picture)
    return _labelled(Chart("bars", "group" if groups else "feature", tuple(panels)), labels)


def _labelled(chart: Chart, labels: Sequence[str] | None) -> Chart:
    count, unit = len(chart.panels[0].values), chart.unit
    if labels is None:
        labels = [f" {i}" if chart.kind == "tokens" else f"{unit} {i}" for i in range(count)]
    if isinstance(labels, str) or len(labels) != count:
        raise InvalidInput(f"labels must be a list of {count:,} names, one a {unit}.")
    return replace(chart, labels=tuple(map(str, labels)))


def _heat_maps(
    panels: Sequence[Panel], shape: tuple[int, ...], groups: Mapping[str, Any], patch: int | None
) -> Chart:
    cell = groups.get("patch", 16) if groups.get("by") == "patch" else 1
    planes = _planes(np.stack([p.values for p in panels]), shape, cell, summed=bool(groups))
    if patch is None:
        # Neighbouring pixels of a photograph nearly cancel, and single ones show only noise.
        side = max(1, round(max(planes.shape[1:]) / 56)) if len(shape) == 4 else 1
    else:
        side = max(1, patch // cell)
    for axis in (1, 2):
        planes = np.add.reduceat(planes, np.arange(0, planes.shape[axis], side), axis)
    cell *= side
    entry = "pixel" if len(shape) == 4 else "position"
    maps = tuple(replace(panel, values=plane) for panel, plane in zip(panels, planes, strict=True))
    return Chart("map", entry if cell == 1 else f"{cell} × {cell} patch", maps, cell=cell)


def bars(
    chart: Chart, count: int = 20, signed: bool = True, in_order: bool = False
) -> tuple[list[str], np.ndarray]:
    """Names and values, (panels, names), of the `count` largest entries, the rest, and the bias."""
    values = np.stack([panel.values for panel in chart.panels])
    shown = np.argsort(-np.abs(values).max(0), kind="stable")[:count]
    shown = np.sort(shown) if in_order else shown
    names, columns = [chart.labels[i] for i in shown], [values[:, shown]]
    if rest := len(chart.labels) - len(shown):
        others = np.delete(values, shown, 1)
        names.append(f"the other {rest:,}")
        columns.append(others.sum(1) if signed else np.linalg.norm(others, axis=1))
    return [*names, "bias"], np.column_stack([*columns, [panel.bias for panel in chart.panels]])


def aligned(*numbers: float) -> list[str]:
    """The numbers with the same decimals, enough for at least three digits of the largest."""
    top = max(map(abs, numbers)) or 1.0
    if not 1e-3 <= top < 1e6:
        return [f"{number:.2e}".replace("-", "−") for number in numbers]
    decimals = 0 if top >= 1000 else max(2, 2 - math.floor(math.log10(top)))
    return [f"{number:z.{decimals}f}".replace("-", "−") for number in numbers]


def _output(matrix: KnowledgeMatrix, index: int, names: Names | None) -> Output:
    row = int(row_positions(matrix, [index]))
    if names is None:
        name = matrix.provenance.get("class_names", {}).get(str(index))
    elif isinstance(names, Mapping):
        name = names.get(index)
    elif isinstance(names, str) or index >= len(names):
        raise InvalidInput(
            f"names has no entry for output {index}. Give a list with a name for every output of "
            "the model, or a dict from output index to name."
        )
    else:
        name = names[index]
    name = f"class {index}" if name is None else str(name)
    if name != name.strip() or not any(map(str.isalnum, name)):
        name = f"“{name}”"  # A language model's " the" differs from its "the".
    return Output(index, name, float(matrix.logits[row]), float(matrix.bias[row]))


def _one_index(against: Any) -> int:
    try:
        return output_indices([against])[0]
    except InvalidInput:
        raise InvalidInput(f"against is one output index, such as 285, not {against!r}.") from None


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def _channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[3] in (1, 3) and shape[1] > 4


def _planes(values: np.ndarray, shape: tuple[int, ...], cell: int, summed: bool) -> np.ndarray:
    """(panels, height, width), summed over channels and any other leading axis."""
    if _channels_last(shape) and not summed:
        return values.reshape(len(values), *shape[1:]).sum(3)
    if len(shape) == 3 and summed:
        return values[:, None]
    height, width = (math.ceil(side / cell) for side in shape[-2:])
    return values.reshape(len(values), -1, height, width).sum(1)


def _picture(x: np.ndarray, preprocessing: Mapping[str, Any] | None) -> np.ndarray | None:
    if x.ndim != 4 or len(x) != 1:
        return None
    image = x[0] if _channels_last(x.shape) else x[0].transpose(1, 2, 0)
    if preprocessing and len(preprocessing["mean"]) in (1, image.shape[2]):
        image = image * preprocessing["std"] + preprocessing["mean"]
    if image.shape[2] != 3:
        image = image.mean(2, keepdims=True).repeat(3, 2)
    if image.min() < -0.01 or image.max() > 1.01:
        # Normalised by statistics that we were not told: stretch each channel.
        image = (image - image.min((0, 1))) / np.maximum(np.ptp(image, (0, 1)), 1e-30)
    return image.clip(0, 1)

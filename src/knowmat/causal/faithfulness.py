"""`faithfulness`: whether the parts that a heat map ranks first are those that the model uses."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.causal.one_input import OneInput
from knowmat.core.arguments import check_input, check_options, whole
from knowmat.core.errors import InvalidInput, TrainingMode
from knowmat.core.given import Inputs, Key
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model, Position, logits_of, own_model
from knowmat.core.pytorch import exact
from knowmat.inside.depth import axes_by_shape, position_axes
from knowmat.trace.batching import Pass, in_passes
from knowmat.trace.freeze import trace

_STEPS = 10
_SCORED_STEP = 3
_GRID_CELLS = 14 * 14
_MOST_SINGLE_ENTRIES = 512


@dataclass(frozen=True, eq=False)
class Faithfulness:
    """The target's probability as the cells that a heat map ranks first are removed, or kept.

    Attributes:
        fractions: (11,), the share of the cells at each step: tenths, rounded to whole cells.
        deletion: (11,), the probability with those cells removed. A good map's falls fast.
        insertion: (11,), the probability with only those cells kept. A good map's rises fast.
        random: the same for a random map. The control's own is None.
    """

    fractions: Tensor
    deletion: Tensor
    insertion: Tensor
    random: "Faithfulness | None" = None

    @property
    def removed(self) -> float:
        """The probability with the top 30% of the cells removed."""
        return float(self.deletion[_SCORED_STEP])

    @property
    def kept(self) -> float:
        """The probability with only the top 30% of the cells kept."""
        return float(self.insertion[_SCORED_STEP])

    @property
    def score(self) -> float:
        """`kept` less `removed`, from −1 to 1. Higher is better."""
        return self.kept - self.removed

    def __repr__(self) -> str:
        control = "" if self.random is None else f"; a random map scores {self.random.score:.2f}"
        parts = f"kept {self.kept:.2f}, removed {self.removed:.2f}"
        return f"<Faithfulness score {self.score:.2f} ({parts}){control}>"


@leaves_as_found
def faithfulness(
    model: Model,
    x: Inputs,
    heatmap: Tensor | np.ndarray | Mapping[Key, Any],
    target: int,
    *,
    baseline: float | Tensor | None = None,
    axes: Sequence[int] | None = None,
    seed: int = 0,
    batch_size: int = 8,
    hold: Iterable[Key] = (),
    at: Position | None = None,
) -> Faithfulness:
    """Deletion and insertion curves of any heat map, with a random map as control.

    An image has 14 × 14 cells, and each token or column is one. Cells are ranked by the map's mean
    over them, highest first. It takes about 40 forward passes.

    Args:
        model: what `matrix` takes. It gives one logit for each class, or a single one.
        x: what `matrix` takes. Of several inputs, one is changed. Padding is left out.
        heatmap: one class's map, by position, in the input's whole shape, or on a coarse grid.
        target: the index of that class.
        baseline: what a removed entry becomes: a number, or a tensor that broadcasts against `x`.
            By default 0. Token ids have no default.
        axes: which axes of `x` are positions. By default those of `KnowledgeMatrix.heatmap`.
        seed: draws the random map, which also breaks ties.
        batch_size: how many inputs the model gets at once, if it takes batches.
        hold: the inputs that stay as they are, where several have a heat map.
        at: a position of the output, as in `matrix`.
    """
    check_options(model, None, "chord", None)
    model = own_model(model)
    if isinstance(x, tuple | Mapping) or (isinstance(x, Tensor) and at is not None):
        one = OneInput.of(model, x, hold, at)
        if not isinstance(x, Tensor):  # The other inputs are those of one sample.
            batch_size = min(whole(batch_size, "batch_size", 1), 1)
        model, x, heatmap = one, one.x, one.own_map(heatmap)
        baseline = one.without_padding(baseline)
    is_ids = isinstance(x, Tensor) and not x.is_floating_point()
    check_input(x.float() if is_ids else x, single=not isinstance(model, OneInput))
    if is_ids and baseline is None:
        raise InvalidInput(
            f"The input is {x.dtype}, so it is not clear what a removed entry becomes. Pass "
            "baseline=, such as tokenizer.mask_token_id, or its unk_token_id if it has no mask."
        )
    found = _axes_of(model, x)
    axes = found if axes is None else _checked_axes(axes, x)
    trial = Trial(model, x, target, axes, 0 if baseline is None else baseline, seed, batch_size)
    ranks = [trial.ranks(heatmap), trial.random_ranks]
    counts = trial.counts()
    (deletion, insertion), control = trial.probabilities(torch.stack(ranks), counts)
    result = Faithfulness(counts.double() / len(ranks[0]), deletion, insertion)
    return replace(result, random=Faithfulness(result.fractions, *control))


class Trial:
    """One input, cut into cells, that any number of heat maps can be scored on."""

    def __init__(
        self,
        model: Model,
        x: Tensor,
        target: int,
        axes: Sequence[int],
        baseline: float | Tensor = 0,
        seed: int = 0,
        batch_size: int = 1,
    ) -> None:
        if isinstance(target, Tensor | np.ndarray) and math.prod(target.shape) == 1:
            target = target.item()
        self._model, self._x, self._axes = model, x.detach(), sorted(axes)
        self._target = whole(target, "target", 0)
        self._batch_size = whole(batch_size, "batch_size", 1) if x.ndim > 1 else 1
        self._baseline = _checked_baseline(baseline, self._x)
        self._lengths = [x.shape[axis] for axis in self._axes]
        self._grid = _grid_for(self._lengths)
        self._cells = torch.zeros((1,) * x.ndim, dtype=torch.long)
        for axis, count in zip(self._axes, self._grid, strict=True):
            along = _cell_of_entry(x.shape[axis], count)
            self._cells = self._cells * count + along.view(-1, *(1,) * (x.ndim - axis - 1))
        generator = torch.Generator().manual_seed(whole(seed, "seed", 0, 2**64 - 1))
        self.random_ranks = torch.randperm(math.prod(self._grid), generator=generator)

    def counts(self) -> Tensor:
        """How many cells are removed, or kept, at each step."""
        return (torch.arange(_STEPS + 1) * len(self.random_ranks) + _STEPS // 2) // _STEPS

    def ranks(self, heatmap: Any) -> Tensor:
        """Each flat cell's place in the map's order, from 0."""
        heat = _by_position(_as_numbers(heatmap), tuple(self._x.shape), self._axes)
        for axis, count in enumerate(self._grid):
            heat = _on_cells(heat.movedim(axis, -1), count).movedim(-1, axis)
        shuffled = self.random_ranks.argsort()
        # In float32, so that the rounding of the means breaks no tie.
        values = (heat / heat.abs().max().clamp(min=1e-300)).flatten().float()
        return shuffled[values[shuffled].argsort(descending=True, stable=True)].argsort()

    def scores(self, ranks: Tensor) -> Tensor:
        """`Faithfulness.score` for each row of `ranks`, from the two passes that it needs."""
        removed, kept = self.probabilities(ranks, self.counts()[[_SCORED_STEP]])[..., 0].T
        return kept - removed

    def probabilities(self, ranks: Tensor, counts: Tensor) -> Tensor:
        """(maps, 2, steps): with each map's first `counts` cells removed, and with them kept."""
        first = ranks[:, None] < counts[:, None]
        wanted = torch.stack([~first, first], 1)
        masks, repeats = wanted.flatten(0, 2).unique(dim=0, return_inverse=True)
        found = torch.empty(len(masks), dtype=torch.float64)

        def use(done: Pass, part: slice) -> None:
            logits = done.output.cpu().double().reshape(len(found[part]), -1)
            found[part] = _probability(logits, self._target)

        alone = self._run(masks[:1])
        _check_logits(alone.output, self._target)
        in_passes(masks, self._batch_size, alone, self._run, use)
        return found[repeats].view(wanted.shape[:3])

    def _run(self, masks: Tensor) -> Pass:
        x = self._x
        batch = torch.where(masks[:, self._cells].to(x.device), x, self._baseline).flatten(0, 1)
        with exact(x.device):
            logits = logits_of(self._model(batch))
        return Pass(logits, torch.finfo(logits.dtype).eps, branched=False, apart=True)


def _axes_of(model: Model, x: Tensor) -> list[int]:
    """The axes that are positions. It also refuses a model that is in training mode."""
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about a matrix.
            frozen = trace(model, x, "chord")
    except TrainingMode:
        raise
    except Exception:  # The model need not be one that can be recorded.
        return axes_by_shape(x)
    return position_axes(frozen.quiver, frozen.x)[0]


def _checked_axes(axes: Sequence[int], x: Tensor) -> list[int]:
    if not isinstance(axes, Sequence) or not axes:
        raise InvalidInput(f"axes lists the input's axes that are positions, as [1], not {axes!r}.")
    return list({whole(axis, "Each of axes", -x.ndim, x.ndim - 1) % x.ndim for axis in axes})


def _checked_baseline(baseline: float | Tensor, x: Tensor) -> Tensor:
    try:
        filled = torch.as_tensor(baseline, dtype=x.dtype).detach().to(x.device).expand_as(x)
    except (TypeError, ValueError, RuntimeError):
        filled = None
    if filled is None or not filled.isfinite().all():
        raise InvalidInput(
            "baseline must be a finite number, or a tensor of them that broadcasts against the "
            f"input's shape {tuple(x.shape)}."
        )
    return filled


def _grid_for(lengths: list[int]) -> list[int]:
    if math.prod(lengths) < 2:
        raise InvalidInput("The input has one position, so a heat map has nothing to rank.")
    if len(lengths) == 1 and lengths[0] <= _MOST_SINGLE_ENTRIES:
        return lengths
    return [min(length, round(_GRID_CELLS ** (1 / len(lengths)))) for length in lengths]


def _cell_of_entry(length: int, count: int) -> Tensor:
    return (2 * torch.arange(length) + 1) * count // (2 * length)


def _on_cells(heat: Tensor, count: int) -> Tensor:
    """Along the last axis: the mean over each of `count` cells, or a coarser map enlarged."""
    if heat.shape[-1] < count:
        lines = F.interpolate(heat.reshape(-1, 1, heat.shape[-1]), count, mode="linear")
        return lines.view(*heat.shape[:-1], count)
    cells = _cell_of_entry(heat.shape[-1], count)
    return heat.new_zeros(*heat.shape[:-1], count).index_add_(-1, cells, heat) / cells.bincount()


def _as_numbers(heatmap: Any) -> Tensor:
    if isinstance(heatmap, Tensor) and not heatmap.is_complex():
        heatmap = heatmap.detach().cpu().double()
    try:
        numbers = np.asarray(heatmap).astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError):
        raise InvalidInput(
            f"The heat map must be a tensor or an array of real numbers, and this "
            f"{type(heatmap).__name__} is not."
        ) from None
    if not np.isfinite(numbers).all():
        raise InvalidInput("The heat map holds NaN or infinity. Fill them in, as with nan_to_num.")
    return torch.from_numpy(numbers)


def _by_position(heat: Tensor, shape: tuple[int, ...], axes: list[int]) -> Tensor:
    """The map with one axis for each axis of positions, summed over any channels."""
    given, heat = tuple(heat.shape), heat.squeeze()
    lengths = [shape[axis] for axis in axes]
    sides = [length for length in lengths if length > 1]
    channels = math.prod(shape) // math.prod(lengths)
    if list(heat.shape) == [size for size in shape if size > 1]:
        placed = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        return heat.reshape(shape).sum_to_size(placed).reshape(lengths)
    for axis, layout in ((0, [channels, *sides]), (-1, [*sides, channels])):
        if list(heat.shape) == layout:
            return heat.sum(axis).reshape(lengths)
    # A map that is only a little short has lost some positions, such as special tokens.
    if heat.ndim == len(sides) and all(
        size == side or 0 < size <= math.ceil(side / 2)
        for size, side in zip(heat.shape, sides, strict=True)
    ):
        sizes = iter(heat.shape)
        return heat.reshape([next(sizes) if length > 1 else 1 for length in lengths])
    raise InvalidInput(
        f"A heat map of shape {given} does not fit an input of shape {shape}, whose positions are "
        f"the axes {axes}. Give one class's map, in the input's shape, in the shape "
        f"{tuple(lengths)}, or on a grid at most half as fine. If other axes are the positions, "
        "name them with axes=."
    )


def _check_logits(logits: Tensor, target: int) -> None:
    if logits.squeeze().ndim > 1:
        raise InvalidInput(
            f"The model's output has shape {tuple(logits.shape)}, where one logit for each class "
            "is needed. Choose a position with at=, such as at=-1 for the last token."
        )
    whole(target, "target", 0, logits.numel() - 1)


def _probability(logits: Tensor, target: int) -> Tensor:
    found = logits[:, 0].sigmoid() if logits.shape[1] == 1 else logits.softmax(1)[:, target]
    if found.isnan().any():
        raise InvalidInput(
            "The model gives NaN once parts of the input are removed. Choose a baseline= that it "
            "can take."
        )
    return found

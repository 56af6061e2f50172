"""The least change in ℓ1 that lifts a target class above the predicted one."""

import math
import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from knowmat.analysis.pattern import distance, same_graph
from knowmat.analysis.programmes import least_l1, shrunk
from knowmat.core.arguments import check_input, check_options, whole
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model, own_model
from knowmat.core.pytorch import exact
from knowmat.trace.freeze import trace
from knowmat.trace.result import Trace

_WALK_STEPS = 60
_SHRINK_STEPS = 16
# Shrinking steps, first and last, as shares of a typical changed coordinate.
_STRIDES = 0.3, 0.04
# An input may lie this far outside its bounds, as a share of its size, through rounding.
_SLACK = 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Counterfactual:
    """A changed input, and what the model itself makes of it.

    Attributes:
        input: in x's shape, within the bounds. If the search failed, its best attempt.
        flipped: the model, run on `input`, puts the target's logit above the source's. A third
            class may be higher still; see `logits`.
        region_ok: `input` has the activation pattern of x. None unless the model is ReLU-like.
        l1, linf: norms of `input - x`.
        source, target: the class that the model predicts at x, and the class asked for.
        logits: (C,), the model's outputs at `input`.
    """

    input: Tensor
    flipped: bool
    region_ok: bool | None
    l1: float
    linf: float
    source: int
    target: int
    logits: Tensor

    def __repr__(self) -> str:
        return (
            f"<Counterfactual from class {self.source} to {self.target}: flipped={self.flipped}, "
            f"region_ok={self.region_ok}, l1={self.l1:.4g}, linf={self.linf:.4g}>"
        )


@leaves_as_found
def counterfactual(
    model: Model,
    x: Tensor,
    target: int,
    bounds: tuple[Any, Any] | None = None,
    max_change: Any = None,
    regions: str = "many",
    *,
    margin: float = 0.1,
) -> Counterfactual:
    """Search for a change of x, small in ℓ1, that puts `target` above the predicted class.

    Args:
        model, x: as for `matrix`.
        target: the output index of the class to reach.
        bounds: (low, high) for the result, in x's units. Each broadcasts against x, or is None.
        max_change: the most that each coordinate may move, likewise. Zero holds one fixed.
        regions: "one" solves the linear programme of x's own region, once. "many" solves it
            again as it crosses walls, and then shrinks the change.
        margin: the lead of the target's logit over the source's that the search aims for.
    """
    check_input(x, single=True)
    check_options(model, None, "tangent", None)
    if regions not in ("one", "many"):
        raise InvalidInput(f"regions is 'one' or 'many', not {regions!r}.")
    if not isinstance(margin, numbers.Real) or not 0 < margin < math.inf:
        raise InvalidInput(f"margin is a positive difference of logits, not {margin!r}.")
    model, x = own_model(model), x.detach()
    low, high = _allowed_changes(x, bounds, max_change)
    first = trace(model, x, "tangent")
    source = int(first.output.argmax())
    target = _target(target, source, first.output.numel())

    search = _Search(model, x, low, high, source=source, target=target, margin=float(margin))
    start = _Point(search, x, first)
    if regions == "one":
        end = search.at(least_l1(start.slope, margin - start.lead, low, high))
    else:
        end = search.walk(start)
        end = end if end.lead > 0 else search.walk(end, separately=True)
        end = search.shrink(end) if end.lead > 0 else end
    region_ok = None
    if first.not_relu_like is None:
        region_ok = same_graph(first, end.frozen) and not distance(first, end.frozen)
    return Counterfactual(
        input=end.input,
        flipped=end.lead > 0,
        region_ok=region_ok,
        l1=end.l1,
        linf=float(end.change.abs().max()),
        source=source,
        target=target,
        logits=end.frozen.output.flatten(),
    )


@dataclass(frozen=True, eq=False)
class _Point:
    """The model at one input. `lead` is the target's logit less the source's."""

    search: "_Search"
    input: Tensor
    frozen: Trace

    @cached_property
    def change(self) -> Tensor:
        return _flat(self.input) - self.search.origin

    @cached_property
    def l1(self) -> float:
        return float(self.change.abs().sum())

    @cached_property
    def lead(self) -> float:
        logits = self.frozen.output.flatten()
        return float(logits[self.search.target]) - float(logits[self.search.source])

    @cached_property
    def slope(self) -> Tensor:
        """The target's row of J less the source's, (d,)."""
        with exact(self.input.device):
            seed = self.frozen.output.new_zeros(self.frozen.output.numel())
            seed[self.search.target], seed[self.search.source] = 1, -1
            return _flat(self.frozen.quiver.pull(seed.view(1, *self.frozen.output.shape)))


@dataclass(frozen=True, eq=False)
class _Search:
    """Changes are flat float64 vectors between `low` and `high`, which are relative to `origin`."""

    model: Model
    x: Tensor
    low: Tensor
    high: Tensor
    source: int
    target: int
    margin: float

    @cached_property
    def origin(self) -> Tensor:
        return _flat(self.x)

    def at(self, change: Tensor) -> _Point:
        moved = self.origin + change.clamp(self.low, self.high)
        input = moved.view(self.x.shape).to(self.x.dtype).to(self.x.device)
        return _Point(self, input, trace(self.model, input, "tangent"))

    def walk(self, here: _Point, separately: bool = False) -> _Point:
        """Solve each region's programme in turn, in shorter steps where it mispredicts.

        With `separately`, only the coordinates at fault get shorter steps. A table's columns have
        their own units, and one limit would let a wall in a small column stop a large one.
        """
        reach, boost = torch.full_like(self.origin, math.inf), 1.0
        for _ in range(_WALK_STEPS):
            if self._arrived(here):
                break
            low, high = ((end - here.change).clamp(-reach, reach) for end in (self.low, self.high))
            step = least_l1(here.slope, boost * (self.margin - here.lead), low, high)
            promised = float(here.slope @ step)
            if promised <= 0:
                break
            there = self.at(here.change + step)
            kept = (there.lead - here.lead) / promised
            if kept < 0.2 and separately:
                lost = step * (here.slope - there.slope)
                at_fault = step != 0
                if lost.max() > 0:
                    at_fault &= lost >= lost.max() / 4
                reach = torch.where(at_fault, step.abs() / 4, reach)
            elif kept < 0.2:
                reach.fill_(step.abs().max() / 2)
            elif kept > 0.6:
                reach *= 2
            if kept > 0:
                here, boost = there, 1 if separately else 1 / min(1, max(0.4, kept))
        return here

    def shrink(self, best: _Point) -> _Point:
        """Slide along the decision boundary towards x, and keep the smallest change that holds."""
        here, loss = best, 0.0
        stride = _STRIDES[0] * float(best.change.square().sum()) / best.l1
        decay = (_STRIDES[1] / _STRIDES[0]) ** (1 / (_SHRINK_STEPS - 1))
        for _ in range(_SHRINK_STEPS):
            # Walls take back part of each step's promise, so the next asks for that much more.
            gain = self.margin + loss - here.lead
            there = self.at(shrunk(here.change, stride, here.slope, gain, self.low, self.high))
            promised = here.lead + float(here.slope @ (there.change - here.change))
            loss = max(0.0, promised - there.lead) * decay**2
            here, best, stride = there, self._better(best, there), stride * decay
        return self._trimmed(self._better(best, self.walk(here)))

    def _trimmed(self, best: _Point) -> _Point:
        """Scale the change down, by Newton's method, while it leads by more than the margin."""
        for _ in range(3):
            excess, rate = best.lead - self.margin, float(best.slope @ best.change)
            if not 0.01 * rate < excess < rate:
                break
            scaled = self.at(best.change * (1 - excess / rate))
            if not self._arrived(scaled):
                break
            best = scaled
        return best

    def _arrived(self, point: _Point) -> bool:
        return point.lead >= 0.9 * self.margin

    def _better(self, best: _Point, other: _Point) -> _Point:
        if self._arrived(best):
            return other if self._arrived(other) and other.l1 < best.l1 else best
        return other if other.lead > best.lead else best


def _flat(tensor: Tensor) -> Tensor:
    return tensor.cpu().double().flatten()


def _target(target: Any, source: int, count: int) -> int:
    index = target.item() if hasattr(target, "item") and math.prod(target.shape) == 1 else target
    if count < 2:
        raise InvalidInput(
            "The model has one output, and a counterfactual needs two classes. For a binary score "
            "pass `lambda x: torch.cat([-model(x), model(x)], -1) / 2`."
        )
    index = whole(index, "target", 0, count - 1)
    if index == source:
        raise InvalidInput(f"The model already predicts class {index}. Choose another target.")
    return index


def _allowed_changes(x: Tensor, bounds: Any, max_change: Any) -> tuple[Tensor, Tensor]:
    """The least and the greatest change of each coordinate, to values that x's dtype can hold."""
    if bounds is None:
        bounds = None, None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise InvalidInput(f"bounds is a pair (low, high), not {bounds!r}.")
    origin = _flat(x)
    low, high = (
        _broadcast(bounds[0], -math.inf, x, "bounds"),
        _broadcast(bounds[1], math.inf, x, "bounds"),
    )
    limit = _broadcast(max_change, math.inf, x, "max_change")
    if (low > high).any() or (limit < 0).any():
        raise InvalidInput("bounds need low ≤ high, and max_change cannot be negative.")
    outside = torch.maximum(low - origin, origin - high)
    size = origin.abs().clamp(min=min(1.0, float(origin.abs().max())))
    outside -= max(_SLACK, torch.finfo(x.dtype).eps) * size
    if outside.max() > 0:
        at = int(outside.argmax())
        raise InvalidInput(
            f"x holds {origin[at]:.4g} at flat index {at}, outside its bounds {low[at]:.4g} to "
            f"{high[at]:.4g}. Bounds are in x's units: if x is normalised, normalise them too."
        )
    ends = []
    for end in (
        low.maximum(origin - limit).minimum(origin),
        high.minimum(origin + limit).maximum(origin),
    ):
        held = end.to(x.dtype)
        beyond = (held.double() - origin).abs() > (end - origin).abs().minimum(limit)
        ends.append(torch.where(beyond, held.nextafter(origin.to(x.dtype)), held).double() - origin)
    return ends[0], ends[1]


def _broadcast(value: Any, default: float, x: Tensor, name: str) -> Tensor:
    try:
        given = value.detach().cpu() if isinstance(value, Tensor) else value
        limit = torch.as_tensor(default if given is None else given, dtype=torch.float64)
        limit = limit.expand(x.shape).flatten()
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"{name} must be numbers that broadcast against x, of shape {tuple(x.shape)}; one "
            f"value for each channel of an image has shape (channels, 1, 1). {error}"
        ) from None
    if limit.isnan().any():
        raise InvalidInput(f"{name} holds NaN. Use infinity, or None, for no limit.")
    return limit

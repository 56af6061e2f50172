"""The two small programmes that a counterfactual search solves, on flat float64 vectors.

Both keep a change between `low` ≤ 0 and `high` ≥ 0, and come as near to `gain` as that allows.
"""

import torch
from torch import Tensor

_BISECTIONS = 24


def least_l1(slope: Tensor, gain: float, low: Tensor, high: Tensor) -> Tensor:
    """Minimise ‖δ‖₁ subject to slope·δ ≥ gain: saturate coordinates, steepest first."""
    steepness, order = slope.abs().sort(descending=True, stable=True)
    order, steepness = order[steepness > 0], steepness[steepness > 0]
    room = torch.where(slope > 0, high, -low)[order]
    before = torch.cat([slope.new_zeros(1), (room * steepness).cumsum(0)])[:-1]
    change = torch.zeros_like(slope)
    change[order] = ((gain - before).clamp(min=0) / steepness).minimum(room)
    return change * slope.sign()


def shrunk(
    start: Tensor, step: float, slope: Tensor, gain: float, low: Tensor, high: Tensor
) -> Tensor:
    """Minimise ‖δ‖₁ + ‖δ − start‖²/(2·step) subject to slope·(δ − start) ≥ gain.

    The answer is a soft threshold of start + λ·slope, whose gain grows with the multiplier λ.
    """

    def at(multiplier: float) -> Tensor:
        moved = torch.add(start, slope, alpha=multiplier)
        return moved.sub_(moved.clamp(-step, step)).clamp_(low, high)

    wanted = gain + float(slope @ start)
    if not slope.any() or float(slope @ at(0)) >= wanted:
        return at(0)
    below, above = 0.0, step / float(slope.abs().max())
    for _ in range(_BISECTIONS):
        if float(slope @ at(above)) >= wanted:
            break
        below, above = above, 2 * above
    for _ in range(_BISECTIONS // 2):
        middle = (below + above) / 2
        below, above = (below, middle) if float(slope @ at(middle)) >= wanted else (middle, above)
    return at(above)

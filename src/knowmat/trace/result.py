"""`Trace`: what freezing gives, by any rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.quiver import Quiver
from knowmat.quiver.packing import Packing
from knowmat.trace.assemble import Forms
from knowmat.trace.batching import Pass
from knowmat.trace.layers import Layers
from knowmat.trace.tape import Place, Tape


@dataclass(frozen=True, eq=False)
class Trace(Pass):
    """A model frozen at one input.

    Attributes:
        quiver: from the input's shape to the output's, in `x.dtype`.
        x, output: in float64 if the input is, and in float32 otherwise.
        not_germ: why the linear part is not the Jacobian, if it is not.
        not_relu_like: the first operation that depends on the input in another way than a `Scale`
            with `sides` or a `Gather` with `windows` does.
        steepest: the layer with the largest chord slope near zero, and that slope.
        weights: the bytes of every tensor that existed before the pass and took part in it.
        layers: where the modules, attentions and biases are in the quiver.
        again: records the same model at the same input once more, given `end=` or `aliased=`.
        aliased: as in `record`.
        operations: how many the pass recorded.
        start: the output at the baseline, if there is one. Then `x` is the input's change from it,
            each vertex holds a change, and the last one adds `start` as its bias.
        ends: the input and the baseline.
        levels: with a baseline, how large some vertices' own numbers are. Rounding follows that.
        fingerprint: that of the weights, if the quiver has copies of them, which cannot change.
        packing: has quicker arrows for those copies.
    """

    quiver: Quiver
    x: Tensor
    not_germ: str | None
    not_relu_like: Place | None
    steepest: tuple[Place, float] | None
    weights: list[Tensor]
    layers: Layers
    again: Callable[..., "Trace"]
    aliased: frozenset[int]
    operations: int
    start: Tensor | None = None
    ends: tuple[Tensor, Tensor] | None = None
    levels: Mapping[int, Tensor] = field(default_factory=dict)
    fingerprint: str | None = None
    packing: Packing | None = None


def working_dtype(x: Tensor) -> torch.dtype:
    """That of the quiver, for this input."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def coarsest(tape: Tape, forms: Forms) -> float:
    return max(torch.finfo(value.dtype).eps for value in (tape.input, *(v for _, v, _ in forms)))


def check_finite(tape: Tape) -> None:
    if tape.output.tensor.isfinite().all():
        return
    for call in tape.calls:
        constants = [v.tensor for v in call.values if not v.varying and v.dtype.is_floating_point]
        # Attention masks are added, and are infinite on purpose.
        if call.name != "add" and any(not t.to_dense().isfinite().all() for t in constants):
            raise InvalidInput(
                f"The weights of {call.place} hold NaN or infinity, and so does the model's "
                "output. Load a checkpoint with finite weights."
            )
    raise InvalidInput(
        "The model's output holds NaN or infinity at this input. Check its weights and the "
        "input's scale; half precision overflows early, so try float32. Outputs that are masked "
        "on purpose can be left out with a lambda."
    )

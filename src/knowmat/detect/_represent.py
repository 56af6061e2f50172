"""The representations that the detectors are compared on."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from knowmat.analysis.arguments import check_plain_rule
from knowmat.analysis.germ import (
    germ_statistics,
    logit_statistics,
    part_size,
    statistics_without_slopes,
)
from knowmat.api.functions import features, matrices, matrix
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.memory import allocate
from knowmat.core.outputs import Model, own_model
from knowmat.models.pixels import require_eval
from knowmat.trace.replay.jobs import as_job

REPRESENTATIONS = ("penultimate", "activations", "matrix", "germ", "biases", "logits", "no_slopes")

_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish"),
    *("softplus", "sigmoid", "tanh", "hardtanh", "hardswish", "hardsigmoid"),
}


@leaves_as_found
def represent(
    model: Callable[[Tensor], Any],
    x: Tensor,
    representation: str,
    *,
    batch_size: int = 64,
    rule: str = "chord",
) -> Tensor:
    """One row of features for each input of the batch x: (N, ...) -> (N, p).

    Args:
        representation: one of these.
            "germ": a few statistics of the largest logits and their slopes in the input.
            "logits": the largest logits, and the logarithm of the first gap.
            "no_slopes": the logits' gaps, and how noisy the input is.
            "penultimate": the input of the last weight layer.
            "activations": the outputs of every activation function.
            "matrix": the flattened knowledge matrix.
            "biases": the top class's lead, split by the layer whose bias adds it.
        rule: as in `matrix`, for "matrix" and "biases".
    """
    check_plain_rule(rule, "represent")
    if representation not in REPRESENTATIONS:
        raise InvalidInput(
            f"representation must be one of {', '.join(REPRESENTATIONS)}, not {representation!r}."
        )
    makers: dict[str, Callable[[Any, Tensor], Tensor]] = {
        "penultimate": features,
        "activations": _joined_activations,
        "matrix": partial(matrices, rule=rule),
        "germ": germ_statistics,
        "biases": _LeadByLayer(rule),
        "logits": logit_statistics,
        "no_slopes": statistics_without_slopes,
    }
    next(batches(x, batch_size))  # Refuses a bad x or size.

    def features_by(model: Model) -> Tensor:
        out, first = None, 0
        for batch in batches(x, batch_size):
            rows = makers[representation](model, batch)
            if out is None:
                like = x.new_empty(0, dtype=torch.promote_types(rows.dtype, torch.float32))
                ways_out = "Use fewer inputs, or the penultimate representation."
                out = allocate((len(x), rows[0].numel()), like, ways_out)
            out[first : first + len(rows)] = rows.detach().flatten(1)
            first += len(rows)
        assert out is not None
        return out

    at_once = {"matrix": batch_size, "germ": min(batch_size, part_size(x)), "biases": 1}
    if representation not in at_once:
        return features_by(own_model(model))
    return as_job(features_by, model, len(x) // at_once[representation])


class _LeadByLayer:
    """(N, ...) -> (N, 1 + layers): the input's share of the top class's lead, then each layer's.

    It remembers the layers, so that the rows of all its calls have the same columns.
    """

    def __init__(self, rule: str) -> None:
        self._rule = rule
        self._layers: list[str] | None = None

    def __call__(self, model: Model, x: Tensor) -> Tensor:
        return torch.stack([self._shares(model, single) for single in x.split(1)])

    def _shares(self, model: Model, x: Tensor) -> Tensor:
        found = matrix(model, x, "top2", self._rule)
        biases = found.biases()
        if self._layers not in (None, list(biases)):
            raise InvalidInput(
                "The model runs different layers on different inputs, so their biases do not "
                "line up. Use the germ representation."
            )
        self._layers = list(biases)
        shares = torch.stack([found.logits - sum(biases.values()), *biases.values()], 1)
        return shares[0] - shares[1:].sum(0)


def _joined_activations(model: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    return torch.cat([layer.flatten(1) for layer in activations(model, x)], 1)


def batches(x: Tensor, size: int) -> Iterator[Tensor]:
    """x in batches. The first is one input, so that a result too large is refused at once."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.ndim < 2 or not x.numel():
        raise InvalidInput("x must be a floating-point tensor of shape (N, ...), with N ≥ 1.")
    size = whole(size, "batch_size", 1)
    yield x[:1]
    for first in range(1, len(x), size):
        yield x[first : first + size]


def activations(model: Callable[[Tensor], Any], x: Tensor) -> list[Tensor]:
    """The output of each activation function that the model calls, in order, each (N, ...).

    One with three axes is (N, positions, channels), also after a 1-D convolution.
    """
    model = own_model(model)
    require_eval(model, x)
    with torch.no_grad(), _Recorder() as recorder:
        model(x.clone())
    if not recorder.outputs:
        raise InvalidInput(
            "The model calls no activation function that knowmat can see (ReLU, GELU, tanh and "
            "the like; TorchScript hides them). Use the penultimate or the matrix representation."
        )
    if any(layer.shape[:1] != x.shape[:1] for layer in recorder.outputs):
        # Some layer is not batch-first, so only a batch of one can be told apart.
        if len(x) == 1:
            return [layer if layer.shape[:1] == (1,) else layer[None] for layer in recorder.outputs]
        singles = [activations(model, single) for single in x.split(1)]
        return [torch.cat(layer) for layer in zip(*singles, strict=True)]
    return recorder.outputs


class _Recorder(TorchFunctionMode):
    """Sees calls, not modules: `F.relu`, a module used twice and in-place forms all count."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []
        self._channels_first = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0].rstrip("_")
        if name in ("conv1d", "conv_transpose1d", "linear"):
            self._channels_first = name != "linear"
        elif name in _ACTIVATIONS:
            transpose = result.ndim == 3 and self._channels_first
            self.outputs.append((result.mT if transpose else result).clone())
        return result

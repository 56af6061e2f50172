"""What counts as a model, and where its logits are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput

Model = Callable[..., Any]
Position = int | tuple[int, ...]


def logits_of(output: Any) -> Tensor:
    """The tensor in what a model returned."""
    found = output
    if isinstance(found, Mapping) and {"start_logits", "end_logits"} <= found.keys():
        found = torch.stack([found["start_logits"], found["end_logits"]], 1)
    elif isinstance(found, Mapping):
        found = found.get("logits")
    elif hasattr(found, "logits"):
        found = found.logits
    elif isinstance(found, tuple | list) and found:
        found = found[0]
    if not isinstance(found, Tensor):
        keys = f" with keys {list(output)}" if isinstance(output, Mapping) else ""
        raise InvalidInput(
            f"The model returned a {type(output).__name__}{keys}, which holds no logits. Choose "
            "the output with a lambda, such as `lambda x: model(x)['out']`."
        )
    if not found.is_floating_point() or not found.numel():
        raise InvalidInput(
            f"The model returned {found.dtype} of shape {tuple(found.shape)}, and a knowledge "
            "matrix needs real-valued outputs. Return the logits, before any argmax."
        )
    return found


def at_position(logits: Tensor, at: Position | None) -> Tensor:
    """The outputs at one position: of (..., positions, classes), or of (1, classes, *positions)."""
    if at is None:
        return logits
    places = at if isinstance(at, tuple) else (at,)
    sizes = logits.shape[-len(places) :] if isinstance(at, tuple) else logits.shape[-2:-1]
    if logits.ndim <= len(places) or not all(
        -size <= place < size for place, size in zip(places, sizes, strict=True)
    ):
        raise InvalidInput(
            f"The model's output has shape {tuple(logits.shape)}, and no position at={at!r}. A "
            "number picks from (1, positions, classes), and a tuple from (1, classes, *positions)."
        )
    index: tuple[Any, ...] = (..., *at) if isinstance(at, tuple) else (..., at, slice(None))
    return logits[index]


class StandIn(ABC):
    """A callable that takes the place of `model`, and gives its results as it once was."""

    model: Model

    @abstractmethod
    def unchanged(self) -> Model:
        """The model, for work that needs it. It is refused if it has changed."""


def model_behind(model: Any) -> Any:
    """The user's own model, for reading its names and settings."""
    return model.model if isinstance(model, StandIn) else model


def own_model(model: Any) -> Any:
    """The user's own model, for running or copying it."""
    return model.unchanged() if isinstance(model, StandIn) else model


class Wrapper(nn.Module):
    """A module that knowmat puts around a user's own. Layers keep their names in `wrapped`."""

    wrapped: Any

"""Which group each input coordinate belongs to, for sums of columns."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from knowmat.api.named_features import Chosen, Features
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput

Groups = (
    Literal["pixel", "patch", "token", "feature", "column"]
    | Tensor
    | np.ndarray
    | Chosen
    | Sequence[str]
    | Features
)


def group_columns(by: Any, x: Tensor, patch: int) -> tuple[Tensor, int]:
    """(d,) group labels in the order of `x.flatten()`, and the number of groups."""
    labels = _named(by, x.shape, patch) if isinstance(by, str) else _given(by)
    try:
        flat = labels.to(x.device).broadcast_to(x.shape).flatten()
    except RuntimeError:
        raise InvalidInput(
            f"Group labels of shape {tuple(labels.shape)} do not broadcast against the input, "
            f"of shape {tuple(x.shape)}. Resize the mask as the input was resized."
        ) from None
    return flat, int(labels.max()) + 1


def _named(by: str, shape: torch.Size, patch: int) -> Tensor:
    if by == "token" and len(shape) >= 2:
        return torch.arange(shape[:-1].numel()).reshape(*shape[:-1], 1)
    if by == "pixel" and len(shape) >= 3:
        return torch.arange(shape[2:].numel()).reshape(shape[2:])
    if by == "patch" and len(shape) == 4:
        patch = whole(patch, "patch", 1)
        down, across = (torch.arange(side) // patch for side in shape[2:])
        return down[:, None] * (across[-1] + 1) + across
    raise InvalidInput(
        f"Cannot group an input of shape {tuple(shape)} by {by!r}. 'pixel' and 'patch' take "
        "(1, channels, height, width), 'token' takes (1, tokens, width) and 'feature' takes named "
        "columns; for any other layout pass integer labels that broadcast against the input."
    )


def _given(by: Tensor | np.ndarray) -> Tensor:
    labels = by if isinstance(by, Tensor) else torch.tensor(np.array(by))
    if labels.is_floating_point() or not labels.numel() or labels.long().min() < 0:
        raise InvalidInput(
            "Group labels must be integers from 0 up. Give the background a label of its own, "
            "and convert a float mask with .long()."
        )
    return labels.long()

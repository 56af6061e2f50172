"""What counts as a model, and where its logits are."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from knowmat.core.errors import InvalidInput

Model = Callable[[Tensor], Any]


def logits_of(output: Any) -> Tensor:
    """The tensor in what a model returned."""
    found = output
    if isinstance(found, Mapping):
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


class Wrapper(nn.Module):
    """A module that knowmat puts around a user's own. Layers keep their names in `wrapped`."""

    wrapped: Any

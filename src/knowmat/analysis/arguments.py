"""Checks on the arguments that several analyses share."""

from torch import Tensor

from knowmat.core.arguments import check_input, check_options, check_rule, whole
from knowmat.core.errors import InvalidInput


def check_seed(seed: object) -> int:
    return whole(seed, "seed", 0, 2**64 - 1)


def check_plain_rule(rule: str, what: str) -> None:
    """Refuse an unknown rule, and the one that needs a baseline, which `what` does not take."""
    if rule == "secant":
        raise InvalidInput(
            f"The rule 'secant' measures from a baseline, and {what} takes none. Use 'chord', "
            "'tangent', 'hybrid' or 'paper'."
        )
    check_rule(rule)


def check_ends(model: object, x: Tensor, y: Tensor, single: bool = True) -> None:
    """Refuse two inputs that are not alike: single samples, or else batches."""
    for end in (x, y):
        check_input(end, single=single, batched=not single)
    check_options(model, None, "chord", None)
    if (x.shape, x.dtype, x.device) != (y.shape, y.dtype, y.device):
        first, second = (f"{tuple(t.shape)}, {t.dtype} on {t.device}" for t in (x, y))
        raise InvalidInput(
            f"The two inputs must have one shape, dtype and device. One is {first}; the other is "
            f"{second}."
        )

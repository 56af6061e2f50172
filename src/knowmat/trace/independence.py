"""Whether a pass on a batch treated each sample as a pass on it alone would."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor


class Pass(Protocol):
    """The part of a `Trace` that tells."""

    @property
    def output(self) -> Tensor: ...
    @property
    def eps(self) -> float: ...
    @property
    def branched(self) -> bool: ...
    @property
    def sizes(self) -> frozenset[int]: ...


def grows_with_batch(together: Pass, alone: Pass, samples: int) -> bool:
    """No branch was taken for all, and nothing has the size of a statistic across samples."""
    return (
        not together.branched
        and together.sizes <= {size * samples for size in alone.sizes}
        and together.output.numel() == samples * alone.output.numel()
    )


def keeps_apart(together: Pass, first: Pass, batch: Tensor, run: Callable[[Tensor], Pass]) -> bool:
    """Also, the first and the last sample give what they give alone, up to rounding."""
    if not grows_with_batch(together, first, len(batch)):
        return False
    outputs = together.output.reshape(len(batch), -1)
    for output, alone in ((outputs[0], first), (outputs[-1], run(batch[-1:]))):
        expected = alone.output.flatten()
        allowed = 64 * alone.eps * expected.abs().max()
        if output.shape != expected.shape or not (output - expected).abs().max() <= allowed:
            return False
    return True

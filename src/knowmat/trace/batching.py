"""Many samples in one pass where that treats each as it would alone, and otherwise one by one."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Pass:
    """What a recorded pass keeps, to show whether its samples affected one another.

    Attributes:
        eps: the precision of the narrowest dtype between the input and `output`.
        branched: Python control flow depended on the input.
        apart: it was a batch, and no operation let one sample affect another.
    """

    output: Tensor
    eps: float
    branched: bool
    apart: bool


P = TypeVar("P", bound=Pass)


def in_passes(
    batch: Tensor,
    step: int,
    alone: P,
    run: Callable[[Tensor], P],
    use: Callable[[P, slice], None],
    repeated: Callable[[int], Callable[[Tensor], P]] | None = None,
) -> None:
    """Call `use(run(batch[part]), part)` on consecutive parts, of `step` samples or else of one.

    Args:
        alone: `run(batch[:1])`.
        run: records with `batched=True`.
        repeated: gives a quicker `run` for so many parts of one size.
    """
    done, repeated = 0, repeated or (lambda _: run)
    run_whole = repeated(len(batch) // max(1, step))
    # The model may need a fixed batch size. Any real fault shows again one by one.
    with suppress(Exception):
        while not alone.branched and len(part := batch[done : done + step]) > 1:
            together = run_whole(part) if len(part) == step else run(part)
            is_stack = together.output.numel() == len(part) * alone.output.numel()
            if together.branched or not together.apart or not is_stack:
                break
            if done == 0 and not _ends_agree(together, alone, run(part[-1:])):
                break
            use(together, slice(done, done + len(part)))
            done += len(part)
    run_one = repeated(len(batch) - done)
    for sample in range(done, len(batch)):
        one = slice(sample, sample + 1)
        use(run_one(batch[one]) if sample else alone, one)


def _ends_agree(together: Pass, first: Pass, last: Pass) -> bool:
    """The first and the last sample give what they give alone, so their places do not count."""
    outputs = together.output.detach().reshape(-1, first.output.numel())
    for output, alone in ((outputs[0], first), (outputs[-1], last)):
        expected = alone.output.detach().flatten()
        allowed = 64 * alone.eps * expected.abs().max()
        if output.shape != expected.shape or not (output - expected).abs().max() <= allowed:
            return False
    return True

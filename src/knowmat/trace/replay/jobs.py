"""Jobs over many inputs prepare their model by themselves, where that pays."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from knowmat.core import pytorch
from knowmat.core.memory import free_memory
from knowmat.core.outputs import Model
from knowmat.trace.replay.original import Original
from knowmat.trace.replay.replay import Replay
from knowmat.trace.replay.replayer import Kind, Replayer
from knowmat.trace.replay.weights import COPIES
from knowmat.trace.tape import Tape

T = TypeVar("T")

# Preparing costs about as much as it saves in half as many passes.
_LEAST_PASSES = 8
# For more rows of one sample, the pass is a small part of the work.
MOST_PREPARED_ROWS = 64
# The copies of the weights take at most this, and at most a quarter of what is free.
_ROOM = 1 << 31
# Making a replay has to be earned by this many recordings, or a quarter as many replayed inputs.
_PRICE, _WORTH_OF_A_REPLAY = 16, 4
_MOST_MISSES = 8
_LARGEST_TAPE = 1 << 28


class _ForJob(Replayer):
    """It never raises or warns where the model would not. `made` starts its count of replays."""

    def __init__(self, model: Model, made: int) -> None:
        super().__init__(model, Original())
        self._made, self._recordings = made, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def unchanged(self) -> Model:
        return self.model

    def _may_add(self, kind: Kind) -> bool:
        """A job whose inputs keep needing new replays loses little."""
        if kind.lead < -_MOST_MISSES:
            self._give_up(kind, "its inputs take many different branches")
            return False
        earned = self._recordings + _WORTH_OF_A_REPLAY * self.served
        self._recordings += 1
        if earned < _PRICE * self._made:
            return False
        self._made += 1
        return not self._original.has_changed()

    def _obstacle_in(self, tape: Tape, x: Tensor) -> str | None:
        if tape.has_hooks or pytorch.has_global_hooks():
            return "a replay would not run its hooks"
        kept = {value for call in tape.calls for value in call.outputs if value.held is not None}
        if sum(value.tensor.nbytes for value in kept) > _LARGEST_TAPE:
            return "its arithmetic takes far longer than recording does"
        if COPIES * sum(map(len, tape.weights)) > min(_ROOM, free_memory(x.device) // 4):
            return "its weights are too large to copy"
        return None

    def _outlives_change(self, kind: Kind, replay: Replay) -> bool:
        self._give_up(kind, "the model has changed")
        return False


def for_job(
    model: Model, passes: int, max_memory: int | None = None, are_alike: bool = True
) -> Model:
    """The model, prepared if that pays over this many passes. A budget has no room for copies.

    The caller must ask `must_redo` when it has finished.

    Args:
        are_alike: the inputs have one shape, and are read at one position. Otherwise the first
            replay has to be earned too.
    """
    if passes < _LEAST_PASSES or max_memory is not None or isinstance(model, Replayer):
        return model
    return _ForJob(model, 0 if are_alike else 1)


def must_redo(job: Model) -> bool:
    """Whether its earlier results are in doubt. From then on it records every input."""
    return isinstance(job, _ForJob) and job.has_failed


def as_job(
    work: Callable[[Model], T],
    model: Model,
    passes: int,
    max_memory: int | None = None,
    are_alike: bool = True,
) -> T:
    """`work(for_job(...))`, and once more if a replay turns out not to follow the model."""
    job = for_job(model, passes, max_memory, are_alike)
    result = work(job)
    if job is model or not must_redo(job):  # Whoever made it will ask.
        return result
    del result
    return work(job)

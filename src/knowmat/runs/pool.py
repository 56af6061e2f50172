"""Running named tasks, in this process or on Dask. One task's failure does not stop the rest."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from knowmat.core.atomic import WriteFailed
from knowmat.core.errors import InvalidInput, KnowmatError, TrainingMode
from knowmat.runs.workplace import Workplace

if TYPE_CHECKING:
    from knowmat.runs.cluster import Cluster

Setup = Callable[[torch.device | None], Any]
"""Builds what tasks share, such as models, once in each process. It gets the device, if any."""

Work = Callable[[Any, Any], Any]
"""Carries out one task: (what `Setup` built, the task's argument) -> its result."""


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of a task that raised."""

    reason: str


class TasksFailed(KnowmatError):
    """Some tasks failed, and all the others were finished. `failures` maps name to reason."""

    def __init__(self, message: str, failures: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})


def tasks_failed(failures: Mapping[str, str], total: int, noun: str) -> TasksFailed:
    lines = [f"  {name}: {reason}" for name, reason in list(failures.items())[:20]]
    if len(failures) > len(lines):
        lines.append(f"  and {len(failures) - len(lines):,} more")
    rest = "The others are finished. " if len(failures) < total else ""
    head = f"{len(failures):,} of {total:,} {noun} failed. {rest}Running again retries only these:"
    return TasksFailed("\n".join([head, *lines]), failures)


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result or a `Failure`. Errors that every task would meet are raised."""
    try:
        return function(*arguments)
    except (WriteFailed, TrainingMode):
        raise
    except KnowmatError as error:
        return Failure(str(error))
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")


def usable_device(name: str | torch.device | None) -> torch.device | None:
    """The device of that name, if this process can use it."""
    if name is None:
        return None
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        reason = "PyTorch has none of that name" if "Expected one of" in reason else reason
        raise InvalidInput(
            f"The device {str(name)!r} is not usable here ({reason}). Choose one that this "
            "machine has: 'cpu', or a GPU such as 'cuda' or 'mps'."
        ) from None
    return device


class Pool:
    """Runs stages of tasks. A cluster starts with the first task and stops at `close`."""

    def __init__(self, where: Workplace) -> None:
        self._where = where
        self._device = None if where.uses_dask else usable_device(where.device)
        self._cluster: Cluster | None = None
        self._setup: Setup | None = None
        self._state: Any = None

    def run(
        self, work: Work, tasks: Iterable[tuple[Any, Any]], setup: Setup | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """(name, argument) pairs in, read lazily; (name, result or `Failure`) out, as they finish.

        Stages that pass the same `setup` one after another share what it built.
        """
        if self._where.uses_dask:
            from knowmat.runs.cluster import Cluster

            self._cluster = self._cluster or Cluster(self._where)
            yield from self._cluster.run(work, tasks, setup)
            return
        for name, argument in tasks:
            if setup != self._setup:
                self._setup = self._state = None  # Free the last stage's models first.
                self._state, self._setup = setup(self._device) if setup else None, setup
            yield name, attempt(work, self._state, argument)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()
        self._cluster = self._setup = self._state = None

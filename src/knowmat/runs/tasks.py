"""What a task is, and how its failure is recorded so that it does not stop the others."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from knowmat.core.atomic import WriteFailed
from knowmat.core.errors import KnowmatError, TrainingMode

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


def first_success(function: Callable[[Any], Any], items: Iterable[Any]) -> Any:
    """The result for the first item on which `function` does not fail, or None."""
    results = (attempt(function, item) for item in items)
    return next((result for result in results if not isinstance(result, Failure)), None)

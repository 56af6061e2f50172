"""What a task is, and the error that names those that failed."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from knowmat.core.errors import KnowmatError

Setup = Callable[[torch.device | None], Any]
"""Builds what tasks share, such as models, once in each process. It gets the device, if any."""

Work = Callable[[Any, Any], Any]
"""Carries out one task: (what `Setup` built, the task's argument) -> its result."""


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

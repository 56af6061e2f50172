"""Trying one of many inputs, so that its failure does not stop the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from knowmat.core.atomic import WriteFailed
from knowmat.core.errors import KnowmatError, TrainingMode


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of a task that raised."""

    reason: str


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

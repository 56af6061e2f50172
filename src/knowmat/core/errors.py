"""The errors that knowmat raises. Each message names the cause, the place and the fix."""

import contextlib
import os
import sys
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class KnowmatError(Exception):
    """Base class of every error that knowmat raises on purpose."""


class UnsupportedOperation(KnowmatError):
    """An operation between the input and the output cannot be frozen."""


class TrainingMode(KnowmatError):
    """The model draws random numbers or updates running statistics."""


class InvalidInput(KnowmatError, ValueError):
    """An argument, an input file or a weight is not usable as given."""


class Inexact(KnowmatError):
    """The self-check found an error that rounding cannot explain."""


class TooLarge(KnowmatError):
    """The request is past a stated limit, or past the memory or disk that is free."""


class StoreError(KnowmatError):
    """A stored result is damaged, from a newer format, or from another run."""


def first_line(error: BaseException) -> str:
    """Another library's message, cut to stand inside a sentence of knowmat's."""
    return str(error).strip().partition("\n")[0][:300].rstrip(". ")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the line of the user's code that called into knowmat."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(
        (_PACKAGE, contextlib.__file__)
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

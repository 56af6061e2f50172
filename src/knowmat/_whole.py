"""Options that count something."""

from numbers import Integral
from typing import Any

from knowmat._errors import InvalidInput


def whole(value: Any, name: str, least: int) -> int:
    """`value` if it is a whole number from `least` up, or an error that names the option."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InvalidInput(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)

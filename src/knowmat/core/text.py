"""Users' text and numbers, made safe to show."""

import math
from collections.abc import Callable, Mapping
from typing import Any

# What prose holds beside its letters: other spaces, joiners, soft hyphens and marks of direction.
OF_PROSE = "\xa0\xad\u2002\u2003\u2007\u2009\u200a\u200b\u200c\u200d\u200e\u200f\u202f\u2060\u3000"


def printable(text: object, keep: str = "\n") -> str:
    """`text` with control codes spelled out, so that a file name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in str(text))


def visible(text: str, longest: int = 200, keep: str = "") -> str:
    """`text` on one printable line of at most `longest` characters."""
    text = printable(text[: longest + 1], keep)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def json_values(value: Any, convert: Callable[[Any], Any] = str) -> Any:
    """`value` as strict JSON values: NaN and infinity become None, and arrays become lists.

    Objects that JSON has no form for, such as paths, go through `convert` first.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): json_values(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_values(item, convert) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else json_values(convert(value), convert)

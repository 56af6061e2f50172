"""Long names, shortened so that they can still be told apart."""

import re
from collections.abc import Iterable

from knowmat.core.text import printable

EQUALS = " = "
"""Stands between a feature's name and its value."""

_LONGEST_VALUE = 18


def shortened(names: Iterable[str], longest: int) -> list[str]:
    """Each on one line, with its middle left out. A value is shortened apart from its name."""
    parts = [printable(name, keep="").partition(EQUALS) for name in names]
    own = _cut_alike([name for name, _, _ in parts], longest)
    return [
        name + equals + _cut(value, _LONGEST_VALUE, _LONGEST_VALUE // 2)
        for name, (_, equals, value) in zip(own, parts, strict=True)
    ]


def as_title(name: str) -> str:
    """A long text is named by its start and a hash, which only a store needs."""
    return re.sub(r"\.\.\. [0-9a-f]{8}$", "…", name)


def _cut_alike(names: list[str], longest: int) -> list[str]:
    """The gap moves from the middle, and then narrows, until different names stay different."""
    for length in (longest, 3 * longest // 2):
        for kept in sorted(range(length), key=lambda kept: abs(kept - length // 2)):
            cut = [_cut(name, length, kept) for name in names]
            if len(set(cut)) == len(set(names)):
                return cut
    return [_cut(name, 2 * longest, longest) for name in names]


def _cut(name: str, length: int, kept: int) -> str:
    """`kept` characters stay before the gap."""
    return name if len(name) <= length else f"{name[:kept]}…{name[len(name) + kept + 1 - length :]}"

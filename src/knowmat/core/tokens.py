"""Names for tokens that are shown one by one."""

from collections.abc import Sequence


def named_apart(tokens: Sequence[str]) -> list[str]:
    """A character of several tokens is spelled by its last. This names the others after it."""
    names, following = [], "a character"
    for token in reversed(tokens):
        names.append(token or f"(start of {following})")
        following = token.strip()[:1] or following
    return names[::-1]

"""Users' text and numbers, made safe to show."""


def printable(text: object) -> str:
    """`text` with control codes spelled out, so that a file name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))

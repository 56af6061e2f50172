"""Which jobs take the random probe.

The probe costs a push, and guards the code that computes rows, not the sample. So a job of few rows
goes without it once the same back end has passed it, on as many rows of a quiver of that structure.
"""

from collections import deque

from knowmat.quiver import Adjoint, Operator, Quiver

# Beside this many rows a push is cheap.
_MANY_ROWS = 32
_passed: deque[int] = deque(maxlen=256)


def job_key(quiver: Quiver, backend: object, rows: int) -> int | None:
    """What jobs that run the same code share. None for a job that is always probed."""
    if rows >= _MANY_ROWS:
        return None
    arrows = [e.arrow.arrow if isinstance(e.arrow, Adjoint) else e.arrow for e in quiver.edges]
    if any(isinstance(arrow, Operator) for arrow in arrows):  # Its shapes do not name its code.
        return None
    links = tuple((edge.source, edge.target, type(edge.arrow)) for edge in quiver.edges)
    return hash((type(backend), rows, quiver.shapes, links, tuple(map(type, arrows))))


def has_passed(key: int | None) -> bool:
    return key in _passed


def note_passed(key: int | None) -> None:
    if key is not None and key not in _passed:
        _passed.append(key)


def forget() -> None:
    _passed.clear()

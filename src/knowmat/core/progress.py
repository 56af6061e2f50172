"""Progress and time left on stderr: a bar in a terminal, an occasional line in a log."""

import sys
import time

from rich import progress
from rich.console import Console

from knowmat.core.text import printable

_LOG_SECONDS = 30


def say(text: object) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 1):.0f} s"


class Progress:
    """Counts up to `total` inside a `with` block."""

    def __init__(self, label: str, total: int, shown: bool = True) -> None:
        self._label, self._total, self._done = printable(label), total, 0
        self._shown = shown and total > 0
        self._start = self._logged = time.monotonic()
        self._bar = None
        if self._shown and sys.stderr.isatty():
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.fields[left]}"),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(self._label, total=total, left="")

    def __enter__(self) -> "Progress":
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, count: int = 1) -> None:
        first, now = not self._done, time.monotonic()
        self._done += count
        seconds = (now - self._start) / max(self._done, 1) * (self._total - self._done)
        left = f"about {duration(seconds)} left"
        if self._bar:
            self._bar.update(self._task, completed=self._done, left=left)
        elif self._shown and seconds and (first or now - self._logged >= _LOG_SECONDS):
            self._logged = now
            say(f"{self._label}: {self._done:,} of {self._total:,}, {left}")

"""Running named tasks, in this process or on Dask."""

from collections.abc import Iterable, Iterator
from typing import Any

from knowmat.core.attempts import attempt
from knowmat.runs.options import RunOptions
from knowmat.runs.tasks import Setup, Work


class Pool:
    """Runs stages of tasks. A cluster starts with the first task and stops at `close`."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._device = options.local_device()
        self._cluster: Any = None
        self._setup: Setup | None = None
        self._state: Any = None

    def run(
        self, work: Work, tasks: Iterable[tuple[Any, Any]], setup: Setup | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """(name, argument) pairs in, read lazily; (name, result or `Failure`) out, as they finish.

        Stages that pass the same `setup` one after another share what it built.

        A task whose name is its argument, a list, is a bundle. If a worker dies on it, each item
        is tried in a list of its own, so that only the item that kills workers fails.
        """
        if self._options.uses_dask:
            from knowmat.runs.cluster import Cluster

            self._cluster = self._cluster or Cluster(self._options)
            yield from self._cluster.run(work, tasks, setup)
            return
        for name, argument in tasks:
            if setup != self._setup:
                self._setup = self._state = None  # Free the last stage's models first.
                self._state = setup(self._device) if setup else None
                self._setup = setup
            yield name, attempt(work, self._state, argument)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()
        self._cluster = self._setup = self._state = None

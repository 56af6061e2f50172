"""Seeing a stage's tasks through a Dask cluster whose workers may die.

Dask holds a death against every task that was queued on the worker. So each worker notes on the
scheduler which task it is running, and only that one is blamed.
"""

import contextlib
import queue
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import dask
import distributed
from dask.utils import parse_timedelta
from distributed.utils import sync

from knowmat.core.attempts import Failure
from knowmat.core.errors import KnowmatError
from knowmat.core.progress import duration, say

_DEATHS = 3
"""A task is given up when it has killed this many workers."""

_PATIENCE = "distributed.scheduler.no-workers-timeout"
_RESUME = "Finished results are kept; run the same command to resume."
LOST = f"The Dask scheduler stopped, cancelled the work or cannot be reached. {_RESUME}"
_NO_WORKERS = (
    "The Dask scheduler has no workers left, and none has come. Start some; their logs say why "
    f"the others ended. {_RESUME} To wait longer, set Dask's {_PATIENCE}."
)
_NO_RESTART = (
    "The workers died and did not start again, most often for lack of memory. Use fewer of them. "
    f"{_RESUME}"
)
_NO_START = (
    "Workers keep dying before they begin a task, most often because the model does not fit in "
    f"their memory. Give them more, or use fewer of them. {_RESUME}"
)
_KILLER = (
    "Every worker that tried it died, most often for lack of memory. Give the workers more, or "
    "use fewer of them."
)

_RESTART_SECONDS = 600
"""How long a worker of a local cluster may take to start again."""

Mark = tuple[str, str]
"""A key of the scheduler's metadata, and the task's token to put under it."""


@dataclass(frozen=True)
class _Task:
    name: Any
    argument: Any
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def parts(self) -> list["_Task"]:
        """A task for each item of a bundle, so that only the item that kills workers fails."""
        is_bundle = self.name is self.argument and isinstance(self.name, list)
        return [_Task(part, part) for part in ([item] for item in self.name)] if is_bundle else []


@contextlib.contextmanager
def running(worker: distributed.Worker, mark: Mark) -> Iterator[None]:
    """On a worker: a note on the scheduler, which stays only if the worker dies in this block."""
    key, token = mark
    sync(worker.loop, worker.scheduler.set_metadata, keys=[key, worker.id], value=token)
    try:
        yield
    finally:
        sync(worker.loop, worker.scheduler.set_metadata, keys=[key, worker.id], value=None)


class Dispatcher:
    """Submits tasks to `client`. `local` is the cluster behind it, if this process started one."""

    def __init__(
        self, client: distributed.Client, local: distributed.LocalCluster | None, progress: bool
    ) -> None:
        self._client, self._local, self._progress = client, local, progress
        self._key = f"knowmat-running-{uuid.uuid4().hex}"
        self._false_starts: Counter[str] = Counter()
        self._had_workers = local is not None
        self._deserted_since: float | None = None

    def run(
        self, submit: Callable[[Any, Mark], distributed.Future], tasks: Iterable[tuple[Any, Any]]
    ) -> Generator[tuple[Any, Any], None, None]:
        """(name, argument) pairs in; (name, what the future gave or a `Failure`) out."""
        fresh = (_Task(*task) for task in tasks)
        again: deque[_Task] = deque()
        submitted: dict[distributed.Future, _Task] = {}
        finished: queue.SimpleQueue[tuple[distributed.Future, Any]] = queue.SimpleQueue()

        def fetch(future: distributed.Future) -> None:
            # In Dask's callback thread: a result that dies with its worker blocks until another
            # worker has computed it again, and there may be no other.
            try:
                finished.put((future, future.result()))
            except Exception as error:
                finished.put((future, error))

        try:
            while True:
                # Only a window is submitted: arguments may be tensors of a large data set.
                for _ in range(2 * self._slots() + 8 - len(submitted)):
                    if not (task := again.popleft() if again else next(fresh, None)):
                        break
                    future = submit(task.argument, (self._key, task.token))
                    submitted[future] = task
                    future.add_done_callback(fetch)
                if not submitted:
                    return
                try:
                    future, outcome = finished.get(timeout=1)
                except queue.Empty:
                    self._check_patience()
                    continue
                task = submitted.pop(future)
                if isinstance(outcome, distributed.KilledWorker):
                    if retries := self._retries(task, outcome):
                        again += retries
                        continue
                    outcome = Failure(_KILLER)
                elif isinstance(outcome, distributed.CancelledError):
                    raise KnowmatError(LOST)
                elif isinstance(outcome, distributed.scheduler.NoWorkerError):
                    raise KnowmatError(_NO_WORKERS)
                elif isinstance(outcome, Exception):
                    raise outcome
                self._false_starts.clear()
                yield task.name, outcome
        finally:
            with contextlib.suppress(Exception):
                self._client.cancel(list(submitted))
                self._client.set_metadata(self._key, {})

    def _retries(self, task: _Task, error: distributed.KilledWorker) -> list[_Task]:
        """What to submit in place of a task that Dask gave up. Nothing, if it is to blame."""
        notes = self._client.get_metadata(self._key, {})
        if not notes.get(error.last_worker.server_id):
            self._false_starts[task.token] += 1
            if self._false_starts[task.token] == _DEATHS:
                raise KnowmatError(_NO_START)
        deaths = list(notes.values()).count(task.token)
        if deaths and len(parts := task.parts()) > 1:
            return parts
        return [task] if deaths < _DEATHS else []

    def _slots(self) -> int:
        try:
            slots = sum(self._client.nthreads().values())
        except Exception as error:
            raise KnowmatError(LOST) from error
        if slots:
            self._had_workers, self._deserted_since = True, None
        elif self._deserted_since is None:
            self._deserted_since = time.monotonic()
            if self._progress and self._had_workers:
                say(f"No worker is left. Waiting up to {duration(self._patience())} for one.")
            elif self._progress:
                say("Waiting for a worker to join the scheduler.")
        return slots

    def _patience(self) -> float:
        """Seconds to wait once all workers are lost. The first may take any time, in a queue."""
        if self._local is not None:
            return _RESTART_SECONDS
        return parse_timedelta(dask.config.get(_PATIENCE, None) or "60s")

    def _check_patience(self) -> None:
        if self._deserted_since is None or not self._had_workers:
            return
        spent = time.monotonic() - self._deserted_since > self._patience()
        if self._local is not None:
            nannies = list(self._local.workers.values())
            if spent or all(nanny.status != distributed.Status.running for nanny in nannies):
                raise KnowmatError(_NO_RESTART)
        elif spent:
            raise KnowmatError(_NO_WORKERS)

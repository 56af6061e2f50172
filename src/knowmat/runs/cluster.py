"""The Dask side of `Run`: a stage's code and models go to each worker once, tasks one by one."""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import tempfile
import threading
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from knowmat.core.attempts import Failure, attempt
from knowmat.core.devices import usable_device
from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.limits import share_among
from knowmat.runs.options import RunOptions
from knowmat.runs.tasks import Setup, Work

try:
    import cloudpickle
    import dask
    import distributed
    from dask.system import CPU_COUNT

    from knowmat.runs.dispatch import LOST, Dispatcher, Mark, running
except ImportError:
    raise KnowmatError(
        "Workers and schedulers need Dask, which is not installed. In a clone of knowmat, run: "
        'pip install ".[cluster]"'
    ) from None

_LOOPBACK = "127.0.0.1"

# A worker's threads would share one model and one random generator, so they take turns.
_ONE_TASK_AT_A_TIME = threading.Lock()
_GPU_CLAIMS: dict[int, FileLock] = {}


class Cluster:
    """A connection to a scheduler, and the local cluster behind it if `options` asks for one."""

    def __init__(self, options: RunOptions) -> None:
        self._device, self._workers = options.device, int(options.workers or 0)
        self._shipped: dict[str, tuple[Any, str]] = {}
        with contextlib.ExitStack() as stack:
            local = _start(self._workers, stack) if self._workers else None
            target: Any = options.scheduler if local is None else local
            if self._workers or isinstance(target, str):
                target = stack.enter_context(_connect(target))
            self._client = target
            self._dispatcher = Dispatcher(target, local, options.progress)
            self._owned = stack.pop_all()

    def run(
        self, work: Work, tasks: Iterable[tuple[Any, Any]], setup: Setup | None
    ) -> Iterator[tuple[Any, Any]]:
        try:
            shipped = self._ship("setup", setup), self._ship("work", work)
        except OSError as error:
            raise KnowmatError(LOST) from error

        def submit(argument: Any, mark: Mark) -> distributed.Future:
            arguments = (*shipped, _pickled(argument), mark, self._device, self._workers)
            return self._client.submit(_run_task, *arguments, pure=False)

        with contextlib.closing(self._dispatcher.run(submit, tasks)) as outcomes:
            for name, outcome in outcomes:
                yield name, outcome if isinstance(outcome, Failure) else _result(outcome)

    def close(self) -> None:
        with self._owned, contextlib.suppress(Exception):  # The scheduler may be gone by now.
            for _, name in self._shipped.values():
                self._client.unregister_worker_plugin(name)

    def _ship(self, role: str, function: Any) -> str:
        if role in self._shipped:
            if self._shipped[role][0] == function:
                return self._shipped[role][1]
            self._client.unregister_worker_plugin(self._shipped.pop(role)[1])
        name = f"knowmat-{role}-{uuid.uuid4().hex}"
        self._client.register_plugin(_SharedFunction(_pickled(function)), name=name)
        self._shipped[role] = function, name
        return name


class _SharedFunction(distributed.WorkerPlugin):
    """A pickled function. As a plugin it also reaches workers that join or restart later."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled
        self.loaded: list[Any] = []

    def function(self) -> Any:
        try:
            return pickle.loads(self.pickled)
        except (ImportError, AttributeError) as error:
            raise InvalidInput(
                f"A worker cannot import the code of the model or the data ({error}). Install it "
                "on the workers, or put its folder on their PYTHONPATH."
            ) from None


def _run_task(
    setup_name: str, work_name: str, argument: bytes, mark: Mark, device: str | None, workers: int
) -> bytes:
    """`workers` share this machine's cores and memory. It is 0 on a cluster that was joined."""
    worker = distributed.get_worker()
    setup: Any = worker.plugins[setup_name]
    work: Any = worker.plugins[work_name]
    with _ONE_TASK_AT_A_TIME, warnings.catch_warnings(record=True) as caught:
        before = torch.get_num_threads()
        torch.set_num_threads(max(1, CPU_COUNT // workers) if workers else worker.state.nthreads)
        share_among(workers)
        try:
            if not setup.loaded:
                build = setup.function()
                setup.loaded.append(build(_own_device(device)) if build else None)
            if not work.loaded:
                work.loaded.append(work.function())
            with running(worker, mark):
                result = attempt(work.loaded[0], setup.loaded[0], pickle.loads(argument))
        except KnowmatError as error:
            result = error  # Raised by the driver; raised here, Dask would log a traceback too.
        finally:
            torch.set_num_threads(before)
    return cloudpickle.dumps((result, [(str(w.message), w.category) for w in caught]))


def _result(pickled: bytes) -> Any:
    result, caught = pickle.loads(pickled)
    for message, category in caught:
        warnings.warn(message, category, stacklevel=1)
    if isinstance(result, KnowmatError):
        raise result
    return result


def _own_device(name: str | None) -> torch.device | None:
    if name == "cuda" and torch.cuda.is_available():
        name = f"cuda:{claim_gpu()}"
    return usable_device(name)


def claim_gpu() -> int:
    """The index of a visible GPU that no other worker on this machine has, while there is one.

    The claim is a file lock, so it ends with the process and a restarted worker takes it over.
    """
    if _GPU_CLAIMS:
        return next(iter(_GPU_CLAIMS))
    count = torch.cuda.device_count()
    for index in range(count):
        name = f"knowmat-gpu-{torch.cuda.get_device_properties(index).uuid}.lock"
        lock = FileLock(Path(tempfile.gettempdir(), name), mode=0o666, thread_local=False)
        with contextlib.suppress(OSError):
            lock.acquire(blocking=False)
            _GPU_CLAIMS[index] = lock
            return index
    return os.getpid() % count


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise InvalidInput(
            f"The model or the data cannot be sent to the workers ({error}). Name the model by a "
            "spec such as 'file.py:factory', or run without workers."
        ) from None


def _start(workers: int, stack: contextlib.ExitStack) -> distributed.LocalCluster:
    # By default Dask drops a worker that takes 15 s to start again, as one may on a busy machine.
    stack.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "1000d"}))
    # Workers inherit an ignored Ctrl-C, which leaves it to this process to stop them in order.
    main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if main else None
    try:
        cluster = distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            host=_LOOPBACK,
            dashboard_address=None,
            worker_dashboard_address=None,
            scheduler_kwargs={
                "dashboard": False,
                "dashboard_address": f"{_LOOPBACK}:0",
                "allowed_failures": 0,  # `Dispatcher` hears of each death, and decides.
            },
        )
        stack.enter_context(cluster)
        stack.callback(cluster.sync, _close_workers, cluster)
        return cluster
    finally:
        if handler is not None:
            signal.signal(signal.SIGINT, handler)


async def _close_workers(cluster: distributed.LocalCluster) -> None:
    """Closing one that is just starting again raises an error, which would hide the run's own."""
    closing = [nanny.close() for nanny in cluster.workers.values()]
    await asyncio.gather(*closing, return_exceptions=True)


def _connect(target: Any) -> distributed.Client:
    try:
        return distributed.Client(target, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InvalidInput(
            f"Cannot reach a Dask scheduler at {target} ({error}). Give the address that "
            "`dask scheduler` prints, such as tcp://node17:8786."
        ) from None

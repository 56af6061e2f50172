"""`Run`: the one engine that resumes. A `Keeper` says what is finished, and keeps what is new."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from knowmat.core.atomic import remove_abandoned
from knowmat.core.attempts import Failure, attempt
from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.progress import Progress
from knowmat.runs.options import RunOptions
from knowmat.runs.tasks import Setup, Work, tasks_failed
from knowmat.store.manifest import Manifest


class Unfinished(KnowmatError):
    """This shard has done its part and others have not. The command line exits with 0."""

    exit_code = 0


class Keeper(ABC):
    """Where a run's results are kept. A folder that was begun with another manifest is refused.

    Attributes:
        results: the subfolder that holds them; None if there is no folder.
    """

    def __init__(self, folder: Path | None, manifest: Manifest, subfolder: str) -> None:
        self.folder, self.manifest, self._is_claimed = folder, manifest, False
        self.results = folder and folder.absolute() / subfolder
        if folder is not None:
            manifest.check(folder)

    def claim(self) -> None:
        if self.results is not None and not self._is_claimed:
            self.manifest.claim(self.results.parent)
            self._is_claimed = True

    def wrapped(self, work: Work) -> Work:
        """`work` with its result in the form that `put` takes."""
        return work

    def label(self, stage: str, name: Any) -> str:
        """What the user calls a task."""
        return f"{stage}: {name}"

    @abstractmethod
    def status(self, stage: str, name: Any) -> bool | Failure:
        """True for a sound result, a `Failure` that every shard should report, or False."""

    @abstractmethod
    def put(self, stage: str, task: Any, outcome: Any) -> Mapping[Any, str]:
        """Keep the result or `Failure` of a task or a bundle. Returns name -> why it failed."""

    @abstractmethod
    def get(self, stage: str, name: Any) -> Any:
        """A finished task's result."""


K = TypeVar("K", bound=Keeper)


class Run(Generic[K]):
    """Carries out the tasks that `keeper` lacks, in a `with` block.

        with Run(TaskFolder(folder, "coherence", settings), options) as run:
            pairs = run.map("attack", attack_one, {name: argument, ...}, setup=load_models)
            run.require_all_shards()
        ...write the report from `pairs`...
        run.raise_failures()

    Attributes:
        failures: for each task that failed, its label -> the reason.
        pending: the number of tasks that other shards have yet to do.
    """

    def __init__(self, keeper: K, options: RunOptions | None = None) -> None:
        self.keeper = keeper
        self.failures: dict[str, str] = {}
        self.pending = self._total = 0
        self._options = options or RunOptions()
        self._device = self._options.local_device()
        self._cluster: Any = None
        self._setup: Setup | None = None
        self._state: Any = None
        if keeper.folder is None and self._options.shard is not None:
            raise InvalidInput("Shards meet in a folder. Give all of them the same output folder.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._cluster:
            self._cluster.close()
        self._cluster = self._setup = self._state = None

    def lacking(self, stage: str, names: Sequence[Any]) -> list[Any]:
        """Those of this shard's tasks that have no result. What a killed run left is removed."""
        if self.keeper.results is not None:
            remove_abandoned(self.keeper.results)
        return [n for n in self._options.share(names) if self.keeper.status(stage, n) is not True]

    def map(
        self,
        stage: str,
        work: Work,
        tasks: Mapping[Any, Any],
        setup: Setup | None = None,
        bundle: int | None = None,
    ) -> Mapping[Any, Any]:
        """Call `work(setup(device), argument)` for each task that has no result yet.

        Args:
            stage: a label, different for each call in one run.
            tasks: name -> argument, in the same order in every shard. An argument is looked up
                only when its task starts.
            setup: see `Setup`. Without one, `work` gets None. Stages that pass the same one in a
                row share what it built.
            bundle: give `work` lists of up to so many names, in place of arguments.

        Returns:
            name -> result in the order of `tasks`, read on access, with tensors on the CPU. Tasks
            that failed, or that another shard has yet to do, are left out.
        """
        names, done = list(tasks), []
        todo = self.lacking(stage, names)
        calls: Iterable[tuple[Any, Any]] = ((name, tasks[name]) for name in todo)
        if bundle:
            bundles = (todo[first : first + bundle] for first in range(0, len(todo), bundle))
            calls = ((part, part) for part in bundles)
        known: dict[Any, bool | Failure] = dict.fromkeys(self._options.share(names), True)
        if todo:
            with Progress(stage, len(todo), self._options.progress) as progress:
                for task, outcome in self._outcomes(self.keeper.wrapped(work), calls, setup):
                    if not isinstance(outcome, Failure):  # A false start leaves the folder free.
                        self.keeper.claim()
                    failed = self.keeper.put(stage, task, outcome)
                    known |= {name: Failure(reason) for name, reason in failed.items()}
                    progress.advance(len(task) if bundle else 1)
        for name in names:
            status = known.get(name) or self.keeper.status(stage, name)
            if isinstance(status, Failure):
                self.failures[self.keeper.label(stage, name)] = status.reason
            elif status:
                done.append(name)
            else:
                self.pending += 1
        self._total += len(names)
        return LazyMapping(done, partial(self.keeper.get, stage))

    def require_all_shards(self) -> None:
        """Call this before using results from all shards. The last shard to arrive gets past it."""
        if self.pending:
            self.raise_failures()
            raise Unfinished(
                f"This shard is done, and {self.pending:,} of {self._total:,} tasks are left to "
                "the others. When they have ended, run the same command with no shard to finish."
            )

    def raise_failures(self) -> None:
        """Raise one error that names the failed tasks, if there are any."""
        if self.failures:
            raise tasks_failed(self.failures, self._total, "tasks")

    def _outcomes(
        self, work: Work, calls: Iterable[tuple[Any, Any]], setup: Setup | None
    ) -> Iterator[tuple[Any, Any]]:
        """(name, argument) pairs in, read lazily; (name, result or `Failure`) out, as they end."""
        if self._options.uses_dask:
            from knowmat.runs.cluster import Cluster

            self._cluster = self._cluster or Cluster(self._options)
            yield from self._cluster.run(work, calls, setup)
            return
        for name, argument in calls:
            if setup != self._setup:
                self._setup = self._state = None  # Free the last stage's models first.
                self._state = setup(self._device) if setup else None
                self._setup = setup
            yield name, attempt(work, self._state, argument)


class LazyMapping(Mapping[str, Any]):
    """Maps each of `names` to `read(name)`, which is called on every access."""

    def __init__(self, names: list[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

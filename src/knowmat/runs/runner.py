"""`Run`: stages of named tasks with small results, kept in a folder so that a study resumes."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from knowmat.core.atomic import remove_abandoned
from knowmat.core.attempts import Failure
from knowmat.core.errors import InvalidInput, KnowmatError, StoreError
from knowmat.core.hashing import digest
from knowmat.core.progress import Progress
from knowmat.runs.options import RunOptions
from knowmat.runs.pool import Pool
from knowmat.runs.tasks import Setup, Work, tasks_failed
from knowmat.runs.values import Packed, pack, unpack
from knowmat.store import tensor_file
from knowmat.store.manifest import Manifest, foreign, format_of
from knowmat.store.tensor_file import Damaged, TensorFile

_KIND = "a task's result"
_NOTES = "notes"
_REMEDY = "Run the same command again to recompute it."


class Unfinished(KnowmatError):
    """This shard has done its part and others have not. The command line exits with 0."""

    exit_code = 0


class Run:
    """One study's work, in a `with` block.

        with Run(folder, "coherence", settings, options) as run:
            pairs = run.map("attack", attack_one, {name: argument, ...}, setup=load_models)
            run.require_all_shards()
        ...write the report from `pairs`...
        run.raise_failures()

    Args:
        folder: where results are kept, in `tasks/`. None keeps them in memory.
        kind: the study's name.
        settings: JSON values for all that the results depend on. A folder that was made with
            other settings is refused.
        version: the folder's format; by default, the one that it was begun in.

    Attributes:
        failures: for each task that failed, in any shard, "stage: name" -> reason.
        pending: the number of tasks that other shards have yet to do.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        kind: str,
        settings: Mapping[str, Any],
        options: RunOptions | None = None,
        version: int | None = None,
    ) -> None:
        self.folder = folder
        self.failures: dict[str, str] = {}
        self.pending = 0
        self._total = 0
        self._notes: dict[str, Packed] = {}
        self._options = options or RunOptions()
        self._pool = Pool(self._options)
        if folder is None and self._options.shard is not None:
            raise InvalidInput("Shards meet in a folder. Give all of them the same output folder.")
        self._kept: _Memory | _Folder = _Memory()
        if folder is not None:
            path = Path(folder).expanduser()
            self._kept = _Folder(path, Manifest(kind, settings, version or format_of(path)))

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.close()

    def map(
        self, stage: str, work: Work, tasks: Mapping[str, Any], setup: Setup | None = None
    ) -> Mapping[str, Any]:
        """Call `work(setup(device), argument)` for each task that has no result yet.

        Args:
            stage: a label, different for each call in one run.
            work: returns nested dicts, lists and tuples of numbers, text, tensors and arrays.
            tasks: name -> argument, in the same order in every shard. An argument is looked up
                only when its task starts.
            setup: see `Setup`. Without one, `work` gets None.

        Returns:
            name -> result in the order of `tasks`, read on access, with tensors on the CPU. Tasks
            that failed, or that another shard has yet to do, are left out.
        """
        names = list(tasks)
        done = {name for name in self._options.share(names) if self._finished(stage, name)}
        todo = [name for name in self._options.share(names) if name not in done]
        reasons: dict[str, str] = {}
        if todo:
            outcomes = self._pool.run(partial(_packed, work), ((n, tasks[n]) for n in todo), setup)
            with Progress(stage, len(todo), self._options.progress) as progress:
                for name, outcome in outcomes:
                    if isinstance(outcome, Failure):
                        reasons[name] = outcome.reason
                    else:
                        done.add(name)
                        self.keep_notes()
                    self._kept.put(stage, name, outcome)
                    progress.advance()
        for name in names:
            if name in done:
                continue
            found = Failure(reasons[name]) if name in reasons else self._kept.status(stage, name)
            if isinstance(found, Failure):
                self.failures[f"{stage}: {name}"] = found.reason
            elif found:
                done.add(name)
            else:
                self.pending += 1
        self._total += len(names)
        return LazyMapping([name for name in names if name in done], partial(self._kept.get, stage))

    def finished(self, stage: str, names: Iterable[str]) -> Mapping[str, Any]:
        """name -> result, for those of these tasks that have one. Nothing is computed."""
        done = [name for name in names if self._finished(stage, name)]
        return LazyMapping(done, partial(self._kept.get, stage))

    def finished_note(self, name: str) -> Any:
        """An earlier run's note `name`, or None."""
        return self.finished(_NOTES, [name]).get(name)

    def note(self, name: str, value: Any) -> Any:
        """An earlier run's note `name`. If it has none, `value` is saved with the next result."""
        if self._finished(_NOTES, name):
            return self._kept.get(_NOTES, name)
        self._notes[name] = pack(value)
        return None

    def keep_notes(self) -> None:
        while self._notes:
            self._kept.put(_NOTES, *self._notes.popitem())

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

    def _finished(self, stage: str, name: str) -> bool:
        return self._kept.status(stage, name) is True


def _packed(work: Work, state: Any, argument: Any) -> Packed:
    return pack(work(state, argument))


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


class _Memory:
    def __init__(self) -> None:
        self._results: dict[tuple[str, str], Packed] = {}

    def status(self, stage: str, name: str) -> bool | Failure:
        return (stage, name) in self._results

    def put(self, stage: str, name: str, outcome: Packed | Failure) -> None:
        if not isinstance(outcome, Failure):
            self._results[stage, name] = outcome

    def get(self, stage: str, name: str) -> Any:
        tree, tensors = self._results[stage, name]
        return unpack(tree, lambda key: tensors[key].clone())


class _Folder:
    """One file a task. The first result claims the folder, so a false start leaves it free."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder.absolute()
        self._manifest = manifest
        self._identity = self._manifest.identity
        self._claimed = False
        self._manifest.check(folder)
        remove_abandoned(folder / "tasks")

    def status(self, stage: str, name: str) -> bool | Failure:
        """True for a sound result, the `Failure` of the last attempt, or False."""
        if not self._path(stage, name).exists():
            return False
        try:
            file = self._open(stage, name)
            file.verify()
        except Damaged:
            return False
        ours = file.content["run"] == self._identity
        if "failure" in file.content:
            return Failure(file.content["failure"]) if ours else False
        if not ours:
            raise foreign(file.path)
        return True

    def put(self, stage: str, name: str, outcome: Packed | Failure) -> None:
        content = {"run": self._identity, "stage": stage, "name": name}
        tensors: dict[str, Any] = {}
        if isinstance(outcome, Failure):
            with contextlib.suppress(StoreError):
                if self.status(stage, name) is True:  # Another process has finished it meanwhile.
                    return
            content["failure"] = outcome.reason
        else:
            content["result"], tensors = outcome
            if not self._claimed:
                self._manifest.claim(self._folder)
                self._claimed = True
        layout = tensor_file.layout_of(tensors)
        tensor_file.write(self._path(stage, name), _KIND, content, layout, tensors.values())

    def get(self, stage: str, name: str) -> Any:
        file = self._open(stage, name)
        return unpack(file.content["result"], file.read)

    def _open(self, stage: str, name: str) -> TensorFile:
        return TensorFile(self._path(stage, name), _KIND, _REMEDY)

    def _path(self, stage: str, name: str) -> Path:
        return self._folder / "tasks" / f"{digest([stage, name])}.safetensors"

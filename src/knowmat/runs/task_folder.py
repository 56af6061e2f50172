"""The keeper of a study: tasks with small results, one file each in the folder's `tasks/`."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from knowmat.core.attempts import Failure
from knowmat.core.errors import StoreError
from knowmat.core.hashing import digest
from knowmat.runs.runner import Keeper, LazyMapping
from knowmat.runs.tasks import Work
from knowmat.runs.values import Packed, pack, unpack
from knowmat.store import tensor_file
from knowmat.store.manifest import Manifest, foreign, format_of
from knowmat.store.tensor_file import VERSION, Damaged, TensorFile

_KIND = "a task's result"
_NOTES = "notes"
_REMEDY = "Run the same command again to recompute it."


class TaskFolder(Keeper):
    """A result is nested dicts, lists and tuples of numbers, text, tensors and arrays.

    Args:
        folder: None keeps the results in memory.
        kind: the study's name.
        settings: JSON values for all that the results depend on.
        version: the folder's format; by default, the one that it was begun in.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        kind: str,
        settings: Mapping[str, Any],
        version: int | None = None,
    ) -> None:
        path = None if folder is None else Path(folder).expanduser()
        version = version or (format_of(path) if path else VERSION)
        super().__init__(path, Manifest(kind, settings, version), "tasks")
        self._identity = self.manifest.identity
        self._memory: dict[tuple[str, str], Packed] = {}
        self._notes: dict[str, Packed] = {}

    def status(self, stage: str, name: str) -> bool | Failure:
        if self.results is None or not self._path(stage, name).exists():
            return (stage, name) in self._memory
        try:
            file = TensorFile(self._path(stage, name), _KIND, _REMEDY)
            file.verify()
        except Damaged:
            return False
        ours = file.content["run"] == self._identity
        if "failure" in file.content:
            return Failure(file.content["failure"]) if ours else False
        if not ours:
            raise foreign(file.path)
        return True

    def wrapped(self, work: Work) -> Work:
        return partial(_packed, work)

    def put(self, stage: str, task: str, outcome: Packed | Failure) -> dict[str, str]:
        if not isinstance(outcome, Failure):
            self.keep_notes()
            self._keep(stage, task, outcome)
            return {}
        with contextlib.suppress(StoreError):
            if self.status(stage, task) is True:  # Another process has finished it meanwhile.
                return {}
        if self.results is not None:
            self._write(stage, task, {"failure": outcome.reason}, {})
        return {task: outcome.reason}

    def get(self, stage: str, name: str) -> Any:
        if self.results is None:
            tree, tensors = self._memory[stage, name]
            return unpack(tree, lambda key: tensors[key].clone())
        file = TensorFile(self._path(stage, name), _KIND, _REMEDY)
        return unpack(file.content["result"], file.read)

    def finished(self, stage: str, names: Iterable[str]) -> Mapping[str, Any]:
        """name -> result, for those of these tasks that have one."""
        done = [name for name in names if self.status(stage, name) is True]
        return LazyMapping(done, partial(self.get, stage))

    def noted(self, name: str) -> Any:
        """An earlier run's note `name`, or None."""
        return self.finished(_NOTES, [name]).get(name)

    def note(self, name: str, value: Any) -> None:
        """It is saved with the next result."""
        self._notes[name] = pack(value)

    def keep_notes(self) -> None:
        while self._notes:
            self._keep(_NOTES, *self._notes.popitem())

    def _keep(self, stage: str, name: str, result: Packed) -> None:
        if self.results is None:
            self._memory[stage, name] = result
        else:
            self._write(stage, name, {"result": result[0]}, result[1])

    def _write(self, stage: str, name: str, fields: Any, tensors: Mapping[str, Any]) -> None:
        content = {"run": self._identity, "stage": stage, "name": name} | fields
        layout = tensor_file.layout_of(tensors)
        tensor_file.write(self._path(stage, name), _KIND, content, layout, tensors.values())

    def _path(self, stage: str, name: str) -> Path:
        assert self.results is not None
        return self.results / f"{digest([stage, name])}.safetensors"


def _packed(work: Work, state: Any, argument: Any) -> Packed:
    return pack(work(state, argument))

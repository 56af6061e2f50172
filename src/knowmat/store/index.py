"""Which input's matrix is in which of a store's files.

Each file's header lists its inputs. The index repeats that, so that a store opens without touching
each file. Every run appends to a journal of its own, so shards need no lock.
"""

import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from knowmat.core.atomic import writing
from knowmat.core.errors import StoreError
from knowmat.core.hashing import digest
from knowmat.core.memory import without_collections
from knowmat.store.manifest import foreign
from knowmat.store.matrix_file import KIND
from knowmat.store.tensor_file import Damaged, TensorFile

FILES = "matrices"
Place = tuple[str, int, str]  # An input's file, its number there, and its name.

# Only a file that is named as `file_name` names them is ever read, or deleted as damaged.
_OWN_NAME = re.compile(r"[A-Za-z0-9_]+-[0-9a-f]{16}\.safetensors")
_REMEDY = "Delete it if it is there, and run the same `compute` again to recompute what it held."


class Item(NamedTuple):
    """An input that has a result: its name, its place among the inputs, and its content's hash."""

    name: str
    position: int
    digest: str


def file_name(items: Sequence[Item]) -> str:
    """Readable, legal on every file system, and different for different inputs."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", items[0].name)[-60:].strip("_") or "matrix"
    return f"{stem}-{digest([(item.name, item.digest) for item in items])[:16]}.safetensors"


@dataclass
class Index:
    """The journals of the store in `folder`, whose manifest has the checksum `run`.

    Attributes:
        labels, class_names: corrections by later runs, which stand above what the files say.
    """

    folder: Path
    run: str
    files: dict[str, list[Item]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    planned: int = 0
    labels: dict[str, Any] = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)
    _corrections: int = 0
    _clearings: int = 0
    _orders: dict[int, list[str]] = field(default_factory=dict)
    _stamps: set[tuple[str, int, int]] = field(default_factory=set)
    _journal: str = field(default_factory=lambda: f"{secrets.token_hex(8)}.jsonl")

    @without_collections()
    def read(self) -> "Index":
        # Entries are numbered where their order matters, since copying loses the journals' times.
        entries = sorted(self._entries(), key=lambda entry: entry.get("correction", 0))
        self._clearings = max((entry.get("clearings", 0) for entry in entries), default=0)
        for entry in entries:
            if "file" in entry:
                self.files[entry["file"]] = list(map(Item._make, entry["items"]))
                self._stamps.add((entry["file"], entry["size"], entry["modified"]))
            if entry.get("clearings", 0) == self._clearings:
                self.failures |= entry.get("failures", {})
                self.planned = max(self.planned, entry.get("planned", 0))
            if "order" in entry:
                self._orders[entry["turn"]] = entry["order"]
            if "correction" in entry:
                self._corrections = entry["correction"]
                self.labels |= entry["labels"]
                self.class_names = entry.get("class_names", self.class_names)
        return self

    def ranks(self) -> dict[str, int]:
        """Each name's place in the orders that runs have noted, by the last run that named it."""
        names = (name for _, order in sorted(self._orders.items()) for name in order)
        return {name: rank for rank, name in enumerate(names)}

    def present(self) -> list[str]:
        """The result files on the disk, indexed or not."""
        paths = (self.folder / FILES).glob("*.safetensors")
        return sorted(path.name for path in paths if _OWN_NAME.fullmatch(path.name))

    @without_collections()
    def places(self) -> list[Place]:
        """Where each indexed input lies, in the files that are on the disk."""
        return [
            (file, number, item.name)
            for file in self.present()
            for number, item in enumerate(self.files.get(file, ()))
        ]

    def open(self, name: str) -> TensorFile:
        file = TensorFile(self.folder / FILES / name, KIND, _REMEDY)
        if file.content.get("run") != self.run:
            raise foreign(file.path)
        return file

    def finished(self) -> dict[str, Item]:
        """The inputs that a resumed run can skip. Damaged files are deleted, to be made again.

        A file is read whole unless it has the size and the time that the index has for it.
        """
        sound: dict[str, Item] = {}
        damaged = []
        for name in self.present():
            path = self.folder / FILES / name
            stamp = _stamp(path)
            if stamp not in self._stamps:
                try:
                    file = TensorFile(path, KIND, _REMEDY)
                    file.verify()
                except StoreError as error:
                    if path.exists() and not isinstance(error, Damaged):
                        raise
                    damaged.append((path, stamp))
                    continue
                self.add(name, items_of(self.open(name)))
            sound |= {item.name: item for item in self.files[name]}
        for path, stamp in damaged:
            if _stamp(path) == stamp:  # Otherwise another shard has made it again already.
                with writing(path):
                    path.unlink(missing_ok=True)
        return sound

    def add(self, name: str, items: Sequence[Item]) -> None:
        self.files[name] = list(items)
        if stamp := _stamp(self.folder / FILES / name):
            self.note(file=name, size=stamp[1], modified=stamp[2], items=items)

    def note_order(self, names: list[str], finished: Mapping[str, Item]) -> None:
        """Record this run's order of inputs, if the positions in the files would not give it."""
        positions = {name: position for position, name in enumerate(names)}
        moved = any(positions.get(item.name) != item.position for item in finished.values())
        last = max(self._orders, default=0)
        if (moved or last) and self._orders.get(last) != names:
            self.note(order=names, turn=last + 1)

    def correct(self, labels: Mapping[str, Any], class_names: Sequence[str]) -> None:
        """Record new labels, and new names for the classes if any are given."""
        is_renamed = list(class_names) not in ([], self.class_names)
        names = {"class_names": class_names} if is_renamed else {}
        if labels or names:
            self._corrections += 1
            self.note(correction=self._corrections, labels=labels, **names)

    def clear_failures(self, kept: Mapping[str, str], planned: int) -> None:
        """Replace all that earlier runs noted about failures and the number of inputs."""
        self._clearings += 1
        self.note(failures=kept, planned=planned)

    def note(self, **entry: Any) -> None:
        if self._clearings:
            entry["clearings"] = self._clearings
        path = self.folder / "index" / self._journal
        line = json.dumps({"checksum": digest([self.run, entry]), **entry})
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            with open(path, "a") as journal:
                journal.write(line + "\n")

    def _entries(self) -> Iterator[dict[str, Any]]:
        """Every sound line. A kill can cut one; what it said is then read from the file itself."""
        for path in sorted((self.folder / "index").glob("*.jsonl"), key=os.path.getmtime):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError, AttributeError):
                    entry = json.loads(line)
                    if entry.pop("checksum") == digest([self.run, entry]):
                        yield entry


def items_of(file: TensorFile) -> list[Item]:
    return [Item(*item) for item in file.content["items"]]


def _stamp(path: Path) -> tuple[str, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return path.name, status.st_size, status.st_mtime_ns

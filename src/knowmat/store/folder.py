"""`open_store`: the folder that `compute` wrote, as a lazy mapping from names to matrices."""

import difflib
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from knowmat.api.columns import is_by_feature, shared_features
from knowmat.api.groups import Groups
from knowmat.api.labelled import table_of
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.to_shap import shap_of_stacks
from knowmat.core.about import MANIFEST_NAME
from knowmat.core.classes import Classes, Outputs, top_count
from knowmat.core.errors import InvalidInput, StoreError, TooLarge
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.memory import free_memory, readable, without_collections
from knowmat.core.records import About, Columns, Sums
from knowmat.store.index import Index, items_of
from knowmat.store.manifest import Manifest
from knowmat.store.matrix_file import KIND, read_matrix
from knowmat.store.one_hot import stored_one_hot
from knowmat.store.stacks import Stacks

if TYPE_CHECKING:
    from pandas import DataFrame


@leaves_as_found
def open_store(folder: str | os.PathLike[str]) -> "Store":
    """What `compute` wrote: a mapping from each input's name to its matrix, in the inputs' order.

    Only the index is read now. A store that is still being written gives what is finished so far.

    Raises:
        StoreError: the folder is not a store, is damaged, or is from a newer version.
    """
    return Store(Path(folder).expanduser())


class Store(Mapping[str, KnowledgeMatrix]):
    """Made by `open_store` and `compute`.

    Attributes:
        folder: where it is.
        settings: the model, weights' fingerprint, rule and so on that every matrix was made with.
        failures: name -> reason, for the inputs that were tried and have no matrix.
        pending: how many inputs have not been tried yet.
    """

    @without_collections()
    def __init__(self, folder: Path) -> None:
        manifest = _manifest(folder)
        self.folder = folder.absolute()
        self.settings: Mapping[str, Any] = manifest.settings
        index = Index(self.folder, manifest.identity).read()
        self._open = lru_cache(maxsize=32)(index.open)
        self._labels, self._class_names = index.labels, index.class_names
        present = index.present()
        for file in present:
            if file not in index.files:
                index.files[file] = items_of(index.open(file))
        # A file that has gone stays listed, so that its loss raises and is not passed over.
        places = {
            item.name: (item.position, file, number)
            for file in (*index.files, *present)
            for number, item in enumerate(index.files[file])
        }
        ranks = index.ranks()
        in_order = sorted(places, key=places.__getitem__)
        if ranks:
            in_order.sort(key=lambda name: ranks.get(name, -1))
        self._places = {name: places[name] for name in in_order}
        # Runs that start together cannot see each other's inputs, nor can stores that are merged.
        digests: dict[str, str] = {}
        self._ambiguous = {
            item.name
            for file in present
            for item in index.files[file]
            if digests.setdefault(item.name, item.digest) != item.digest
        }
        self.failures = {name: why for name, why in index.failures.items() if name not in places}
        self.pending = max(0, index.planned - len(places) - len(self.failures))
        self._one_hot: dict[tuple[str, ...], Sums | None] = {}  # For each header.

    def __getitem__(self, name: str) -> KnowledgeMatrix:
        if name not in self._places:
            raise _NoSuchName(self, name)
        self._refuse_ambiguous(name)
        _, file, number = self._places[name]
        matrix = read_matrix(self._open(file), number)
        about = matrix.about
        if name in self._labels:
            about = replace(about, origin=replace(about.origin, label=self._labels[name]))
        if names := self._class_names:
            about |= About(outputs=Outputs(names=names).of_rows(matrix.classes))
        if (header := about.columns.names) and not about.columns.groups:
            if header not in self._one_hot:
                places = [place[1:] for place in self._places.values()]
                self._one_hot[header] = stored_one_hot(matrix, places, self._open)
            about |= About(Columns(one_hot=self._one_hot[header]))
        return matrix.replaced(about=about)

    @leaves_as_found
    @without_collections()
    def to_pandas(self, by: Groups | None = None) -> "DataFrame":
        """Every matrix's `to_pandas(by)`, with rows indexed by input and class.

        Where inputs have different columns, as texts do, a row holds NaN in those that it lacks.
        `by="feature"` finds one-hot columns from all the inputs, so each has the same features.
        """
        first, stacks = self._first(), self._stacks()
        if by is None:
            self._check_room(2 * math.prod(first.shape) * first.logits.element_size())
        elif is_by_feature(by):
            by = shared_features(by, stacks)[0]
        return table_of(stacks, list(self), by)

    @leaves_as_found
    @without_collections()
    def to_shap(self, by: Groups | None = None, classes: Classes | str | None = None) -> Any:
        """All the matrices as one `shap.Explanation`, with the inputs along its first axis.

        Args:
            by: as in `KnowledgeMatrix.to_shap`.
            classes: output indices or names, for which every matrix has a row. By default all.
        """
        first = self._first()
        chosen = self._shared_classes(first, classes)
        if by is None or is_by_feature(by):
            self._check_room(2 * 8 * (len(chosen) + 1) * first.shape[1])
        return shap_of_stacks(self._stacks(), by, chosen)

    def _stacks(self) -> Stacks:
        for name in sorted(self._ambiguous):
            self._refuse_ambiguous(name)
        return Stacks(self, self._places, self._open)

    def _refuse_ambiguous(self, name: str) -> None:
        if name in self._ambiguous:
            raise StoreError(
                f"{self.folder} holds several matrices named {name!r}, made from different inputs "
                "by different runs. Compute each set of inputs into a folder of its own."
            )

    def _first(self) -> KnowledgeMatrix:
        if not self:
            raise StoreError(f"{self.folder} holds no matrix yet.")
        return self[next(iter(self))]

    def _check_room(self, each: int) -> None:
        if (needed := len(self) * each) > free_memory(torch.device("cpu")):
            raise TooLarge(
                f"A table of all {len(self):,} matrices needs {readable(needed)}. Sum columns "
                "with by=, or take one matrix at a time."
            )

    def _shared_classes(self, first: KnowledgeMatrix, classes: Classes | str | None) -> list[int]:
        if top_count(classes):
            raise InvalidInput(
                f"{classes!r} differs from input to input, and the same outputs are needed for "
                "all. Give output indices or names."
            )
        classes = None if isinstance(classes, str) and classes == "all" else classes
        if not top_count(kept := self.settings.get("classes")):
            return [first.classes[row] for row in first.positions(classes).tolist()]
        held = []
        names: dict[int, str] = {}
        for matrix in (stack.first for stack in self._stacks()):
            held.append(set(matrix.classes))
            names |= matrix.about.outputs.named()
        shared, outputs = set.intersection(*held), Outputs(first.about.outputs.shape, names)
        wanted = sorted(set.union(*held)) if classes is None else outputs.indices(classes)
        if missing := [index for index in wanted if index not in shared]:
            choice = f"Choose among classes={sorted(shared)}, or compute" if shared else "Compute"
            raise InvalidInput(
                f"{self.folder} holds each input's own {kept} classes, and not every input has a "
                f"row for class {missing[0]}. {choice} it again with fixed classes."
            )
        return wanted

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder,)

    def __repr__(self) -> str:
        counts = (("failed", len(self.failures)), ("pending", self.pending))
        rest = "".join(f", {count:,} {state}" for state, count in counts if count)
        return f"<Store of {len(self):,} matrices{rest}, in {str(self.folder)!r}>"


class _NoSuchName(KeyError):
    """Searches for a near name only if shown, since `Mapping.get` raises and catches it."""

    def __init__(self, store: Store, name: str) -> None:
        super().__init__(name)
        self._store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyError, (str(self),)

    def __str__(self) -> str:
        name, store = self.args[0], self._store
        if name in store.failures:
            return f"{name!r} has no matrix: {store.failures[name]}"
        near = difflib.get_close_matches(str(name), list(store), n=3, cutoff=0)
        return f"{store.folder} has no matrix named {name!r}. The nearest names are {near}."


def _manifest(folder: Path) -> Manifest:
    if folder.is_file():
        raise StoreError(f"{folder} is a file, not a store. Read one matrix with knowmat.load.")
    manifest = Manifest.read(folder)
    if manifest is None:
        problem = f"has no {MANIFEST_NAME}" if folder.is_dir() else "does not exist"
        raise StoreError(f"{folder} {problem}. Give the folder that `compute` wrote.")
    if manifest.kind != KIND:
        raise StoreError(
            f"{folder} holds a study ({manifest.kind}), not {KIND}. Open its report.html, or give "
            "the folder that `compute` wrote."
        )
    return manifest

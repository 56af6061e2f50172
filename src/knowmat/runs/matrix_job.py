"""One task of `compute`: a few inputs in, their files written to the store."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from knowmat.api.batch_matrices import BatchMatrices
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.attempts import Failure, attempt
from knowmat.core.memory import return_freed_memory, without_collections
from knowmat.core.outputs import Model
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel, Prepared
from knowmat.runs.members import Members, plain_members
from knowmat.runs.recipe import BUNDLE_BYTES, Recipe, dense_size, in_memory, is_small
from knowmat.store.batch_file import write_batch
from knowmat.store.index import FILES, Item, file_name
from knowmat.store.inside_file import inside_size
from knowmat.store.matrix_file import is_same, write_matrices
from knowmat.trace.replay.jobs import for_job, must_redo

_FEWEST_HALVED = 16


@dataclass
class Written:
    """A task's report: file name -> the inputs in it, and input's name -> why it failed."""

    files: dict[str, list[Item]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


@dataclass
class _Worker:
    """What one process keeps between tasks: the module, prepared if that pays, and its tasks."""

    model: Model
    done: list[Sequence[int]] = field(default_factory=list)


@dataclass(frozen=True)
class MatrixJob:
    """Sent to each worker once, so that a task is only a list of positions.

    Attributes:
        run: the checksum of the store's manifest.
        samples: by position among the inputs.
        batch_shape: inputs of this shape are computed together; any other, one by one.
        passes: about how many each worker will make. 0 if they are a small part of the work.
        are_alike: as in `for_job`.
    """

    folder: Path
    run: str
    recipe: Recipe
    samples: Mapping[int, Sample]
    batch_shape: torch.Size | None
    per_task: int
    per_file: int
    passes: int = 0
    are_alike: bool = True
    _workers: dict[int, _Worker] = field(default_factory=dict, init=False, compare=False)

    def __call__(self, model: LoadedModel, positions: Sequence[int]) -> Written:
        return_freed_memory()
        written = Written()
        self._bundle(self._matrices(model, positions, written), written)
        worker = self._worker(model)
        if worker.model is not model.module and must_redo(worker.model):
            # Its earlier tasks are in doubt too. Their files are written over.
            worker.model, earlier, written = model.module, Written(), Written()
            for own in worker.done:
                self._bundle(self._matrices(model, own, earlier), earlier)
            self._bundle(self._matrices(model, positions, written), written)
            written.files |= earlier.files
        worker.done.append(positions)
        return written

    def _matrices(
        self, model: LoadedModel, positions: Sequence[int], written: Written
    ) -> Iterator[tuple[Item, KnowledgeMatrix]]:
        """Those that are still to be written."""
        # Matrices that are computed together keep no pass to look inside.
        shape = None if self.recipe.inside else self.batch_shape
        batch = []
        if shape is not None:
            batch = plain_members(model, {at: self.samples[at] for at in positions}, shape)
        taken = {item.position for members in batch for item in members.items}
        for position in positions:
            if position in taken:
                continue
            read = attempt(self._read, model, position)
            if isinstance(read, Failure):
                written.failures[self.samples[position].name] = read.reason
                continue
            item, sample = read
            if sample.x.shape == shape and sample.arguments is None:
                batch.append(Members.of(item, sample))
            else:
                yield from self._singly(model, item, sample, written)
        for members in Members.joined(batch):
            yield from self._together(model, members, written)

    def _worker(self, model: LoadedModel) -> _Worker:
        if (key := id(model.module)) not in self._workers:
            options = self.passes, self.recipe.max_memory, self.are_alike
            self._workers[key] = _Worker(for_job(model.module, *options))
        return self._workers[key]

    def _read(self, model: LoadedModel, position: int) -> tuple[Item, Prepared]:
        sample = self.samples[position]
        return Item(sample.name, position, sample.digest()), model.prepare(sample, several=True)

    def _together(
        self, model: LoadedModel, members: Members, written: Written
    ) -> Iterator[tuple[Item, KnowledgeMatrix]]:
        """A batch that fails is halved, so that one bad input does not slow all the others."""
        count = len(members)
        done = attempt(self.recipe.together, model, members.x, self._worker(model).model)
        if not isinstance(done, Failure):
            if self.recipe.stores_as_computed:
                self._write_batch(model, members, done, written)
                return
            stored = attempt(self._stored, model, members, done)
            if not isinstance(stored, Failure):
                yield from zip(members.items, stored, strict=True)
                return
        del done
        if count >= _FEWEST_HALVED:
            yield from self._together(model, members[: count // 2], written)
            yield from self._together(model, members[count // 2 :], written)
        else:
            for number, item in enumerate(members.items):
                yield from self._singly(model, item, members.prepared(number), written)

    def _stored(
        self, model: LoadedModel, members: Members, done: BatchMatrices
    ) -> list[KnowledgeMatrix]:
        abouts = self.recipe.abouts(model, done)
        return [
            self.recipe.to_store(done[n].replaced(about=about | members.about(n)))
            for n, about in enumerate(abouts)
        ]

    def _alone(self, model: LoadedModel, item: Item, sample: Prepared) -> KnowledgeMatrix:
        recipe = self.recipe.for_sample(model, self.samples[item.position], sample.inputs)
        return recipe.to_store(recipe.trace(model, sample, self._worker(model).model))

    def _singly(
        self, model: LoadedModel, item: Item, sample: Prepared, written: Written
    ) -> Iterator[tuple[Item, KnowledgeMatrix]]:
        matrix = attempt(self._alone, model, item, sample)
        if isinstance(matrix, Failure):
            written.failures[item.name] = matrix.reason
        else:
            yield item, matrix

    @without_collections()
    def _write_batch(
        self, model: LoadedModel, members: Members, done: BatchMatrices, written: Written
    ) -> None:
        provenances = members.provenances(self.recipe.abouts(model, done))
        for first in range(0, len(members), self.per_file):
            part = slice(first, first + self.per_file)
            items = members.items[part]
            name, notes = file_name(items), {"run": self.run, "items": items}
            write_batch(self.folder / FILES / name, done, part, provenances[part], notes)
            written.files[name] = items

    def _bundle(self, matrices: Iterable[tuple[Item, KnowledgeMatrix]], written: Written) -> None:
        bundle, size, baseline = {}, 0, None
        for item, matrix in matrices:
            if is_same(baseline, matrix.baseline):
                matrix = matrix.replaced(baseline=baseline)  # A bundle holds one copy.
            baseline = matrix.baseline
            if not is_small(matrix):
                self._write({item: matrix}, written)
                continue
            outcome = attempt(in_memory, matrix)
            if isinstance(outcome, Failure):
                written.failures[item.name] = outcome.reason
            else:
                bundle[item] = outcome
                size += dense_size(matrix) + (inside_size(matrix) if self.recipe.inside else 0)
            # These inputs may be larger than the task was sized for.
            if len(bundle) == self.per_file or size > 2 * BUNDLE_BYTES:
                self._write(bundle, written)
                bundle, size = {}, 0
        if bundle:
            self._write(bundle, written)

    def _write(self, bundle: Mapping[Item, KnowledgeMatrix], written: Written) -> None:
        items = list(bundle)
        name, notes = file_name(items), {"run": self.run, "items": items}
        path, matrices = self.folder / FILES / name, list(bundle.values())
        half, inside = self.recipe.half, self.recipe.inside
        outcome = attempt(
            lambda: write_matrices(path, matrices, half=half, inside=inside, notes=notes)
        )
        if not isinstance(outcome, Failure):
            written.files[name] = items
        elif len(items) == 1:
            written.failures[items[0].name] = outcome.reason
        else:  # One bad matrix must not cost the others in its bundle.
            for part in (items[: len(items) // 2], items[len(items) // 2 :]):
                self._write({item: bundle[item] for item in part}, written)

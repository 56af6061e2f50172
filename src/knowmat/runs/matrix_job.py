"""One task of `compute`: a few inputs in, their files written to the store."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.attempts import Failure, attempt
from knowmat.core.memory import return_freed_memory
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel, Prepared
from knowmat.runs.recipe import BUNDLE_BYTES, Recipe, dense_size, in_memory, is_small
from knowmat.store.index import FILES, Item, file_name
from knowmat.store.inside_file import inside_size
from knowmat.store.matrix_file import is_same, write_matrices


@dataclass
class Written:
    """A task's report: file name -> the inputs in it, and input's name -> why it failed."""

    files: dict[str, list[Item]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class MatrixJob:
    """Sent to each worker once, so that a task is only a list of positions.

    Attributes:
        run: the checksum of the store's manifest.
        samples: by position among the inputs.
        batch_shape: inputs of this shape are computed together; any other, one by one.
    """

    folder: Path
    run: str
    recipe: Recipe
    samples: Mapping[int, Sample]
    batch_shape: torch.Size | None
    per_task: int

    def __call__(self, model: LoadedModel, positions: Sequence[int]) -> Written:
        return_freed_memory()
        written, bundle, size = Written(), {}, 0
        baseline = None
        for item, matrix in self._matrices(model, positions, written):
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
            if size > 2 * BUNDLE_BYTES:  # These inputs are larger than the task was sized for.
                self._write(bundle, written)
                bundle, size = {}, 0
        if bundle:
            self._write(bundle, written)
        return written

    def _matrices(
        self, model: LoadedModel, positions: Sequence[int], written: Written
    ) -> Iterator[tuple[Item, KnowledgeMatrix]]:
        batch: dict[Item, Prepared] = {}
        for position in positions:
            read = attempt(self._read, model, position)
            if isinstance(read, Failure):
                written.failures[self.samples[position].name] = read.reason
                continue
            item, sample = read
            # Matrices that are computed together keep no pass to look inside.
            if sample.x.shape == self.batch_shape and not self.recipe.inside:
                batch[item] = sample
            else:
                yield from self._singly(model, {item: sample}, written)
        together = attempt(self._together, model, list(batch.values())) if batch else []
        if isinstance(together, Failure):
            yield from self._singly(model, batch, written)
        else:
            yield from zip(batch, together, strict=True)

    def _read(self, model: LoadedModel, position: int) -> tuple[Item, Prepared]:
        sample = self.samples[position]
        return Item(sample.name, position, sample.digest()), model.prepare(sample, several=True)

    def _together(self, model: LoadedModel, samples: list[Prepared]) -> list[KnowledgeMatrix]:
        return [self.recipe.to_store(matrix) for matrix in self.recipe.together(model, samples)]

    def _alone(self, model: LoadedModel, item: Item, sample: Prepared) -> KnowledgeMatrix:
        recipe = self.recipe.for_sample(model, self.samples[item.position], sample.inputs)
        return recipe.to_store(recipe.trace(model, sample))

    def _singly(
        self, model: LoadedModel, samples: Mapping[Item, Prepared], written: Written
    ) -> Iterator[tuple[Item, KnowledgeMatrix]]:
        for item, sample in samples.items():
            matrix = attempt(self._alone, model, item, sample)
            if isinstance(matrix, Failure):
                written.failures[item.name] = matrix.reason
            else:
                yield item, matrix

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

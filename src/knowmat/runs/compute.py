"""`compute`: the matrices of many inputs, into a store, here or on a cluster."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from knowmat.api.groups import Groups
from knowmat.core.about import MANIFEST_NAME
from knowmat.core.atomic import remove_abandoned
from knowmat.core.classes import Classes, output_indices
from knowmat.core.errors import InvalidInput, StoreError, TooLarge
from knowmat.core.memory import readable
from knowmat.core.progress import Progress, duration, say
from knowmat.core.sample import Sample
from knowmat.inputs import Inputs, open_inputs
from knowmat.models import LoadedModel
from knowmat.runs import resume
from knowmat.runs.cost import Cost, estimate_cost
from knowmat.runs.labels import own_labels
from knowmat.runs.matrix_job import MatrixJob, Written
from knowmat.runs.options import RunOptions
from knowmat.runs.pool import Pool
from knowmat.runs.recipe import WAYS_OUT, Recipe
from knowmat.runs.source import Source
from knowmat.runs.tasks import Failure, Setup, tasks_failed
from knowmat.store.folder import Store
from knowmat.store.index import FILES, Index
from knowmat.store.matrix_file import free_disk


def compute(
    model: Any,
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    classes: Classes | str | None = None,
    rule: str = "chord",
    group: Groups | None = None,
    patch: int = 16,
    half: bool = False,
    inside: bool = False,
    text: str | Sequence[str] = (),
    layout: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    size: int | Sequence[int] | str | None = None,
    mean: float | Sequence[float] | str | None = None,
    std: float | Sequence[float] | str | None = None,
    backend: str = "auto",
    max_memory: int | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    shard: tuple[int, int] | str | None = None,
    progress: bool = True,
) -> Store:
    """Store each input's matrix in the folder `out`, and open it. A second call resumes.

    Args:
        model: what `matrix` takes, or a name such as "timm:resnet50.a1_in1k".
        inputs: paths, a tensor or array with samples along its first axis, or a `Dataset`.
        classes: "all", "top5" and the like, or output indices. The default is all, and the top
            five for a language model.
        group, patch: store sums of columns, as `KnowledgeMatrix.grouped` gives them.
        half: store slopes in float16, with a scale for each row.
        inside: also keep the heat maps and the bias column by layer, at two more passes a row.
        text: texts for a language model, beside or in place of `inputs`.
        layout: the axes of arrays, such as "NHWC"; "raw" skips all preprocessing.
        weights: a checkpoint for a model that is given by name.
        size, mean, std: how images are resized and normalised, in place of the model's own.
        workers: start this many Dask workers on this machine.
        scheduler: a Dask `Client`, or a scheduler's address.
        shard: (I, N), to do only the inputs at I, I + N, ... All shards write one store.
        progress: report the estimate and the time left on stderr.

    Raises:
        StoreError: `out` holds another run, or the disk is full.
        TooLarge: the results would not fit on the disk.
        KnowmatError: some inputs failed, after all the others were stored.
    """
    device = None if device is None else str(device)
    options = RunOptions(device, workers, scheduler, shard, progress)
    samples = open_inputs(inputs, text=text, layout=layout)
    chosen = classes if classes is None or isinstance(classes, str) else output_indices(classes)
    recipe = Recipe(
        chosen,
        rule,
        group,
        patch,
        half,
        layout,
        backend=backend,
        max_memory=max_memory,
        inside=bool(inside),
    )
    source = Source.of(model, weights=weights, size=size, mean=mean, std=std)
    outcome = fill_store(source, samples, Path(out), recipe, options)
    outcome.raise_failures()
    return outcome.store


@dataclass(frozen=True)
class Outcome:
    """What one call did. `names` are its inputs: those of its shard, if it is one."""

    store: Store
    names: list[str]
    computed: int
    failures: dict[str, str]

    def raise_failures(self) -> None:
        if self.failures:
            raise tasks_failed(self.failures, len(self.names), "inputs")


def fill_store(
    source: Source, inputs: Inputs, out: Path, recipe: Recipe, options: RunOptions
) -> Outcome:
    """Compute what the store lacks. Nothing is written until every check has passed."""
    if inputs.skipped and options.progress:
        count, names = len(inputs.skipped), [path.name for path in inputs.skipped[:3]]
        some = ", ".join([*names, "..."] if count > 3 else names)
        say(f"Passed over {_counted(count, 'file', 'files')} that cannot be input: {some}")
    writer = _StoreWriter(source, inputs, out, recipe, options)
    todo = writer.remaining()
    failures: dict[str, str] = {}
    if todo:
        failures = writer.run(writer.plan(todo))
    else:
        writer.claim()
    names = [sample.name for sample in writer.share.values()]
    return Outcome(Store(writer.folder), names, len(todo) - len(failures), failures)


class _StoreWriter:
    """The steps of `fill_store`. `share` holds this shard's inputs, by position among them all."""

    def __init__(
        self, source: Source, inputs: Inputs, out: Path, recipe: Recipe, options: RunOptions
    ) -> None:
        self.source, self.options, self.folder = source, options, out.expanduser().absolute()
        self.model = source.load(options.local_device())
        self.recipe = _recipe_for(self.model, recipe)
        self.samples = own_labels(self.model, inputs.samples)
        self.share = dict(options.share(list(enumerate(self.samples))))
        self.manifest = resume.manifest_of(self.model, self.recipe)
        self.recipe.check_inside(self.folder)
        self.manifest.check(self.folder)
        self.index = Index(self.folder, self.manifest.identity).read()
        self.finished = self.index.finished()

    def remaining(self) -> dict[int, Sample]:
        """This shard's unfinished inputs, once the finished ones are known to be of this run."""
        resume.check_inputs(self.folder, list(self.share.values()), self.finished)
        resume.check_columns(self.index, self.samples)
        if self.finished:
            resume.check_stored_model(self.index, self.model, self.recipe, self.samples)
        remove_abandoned(self.folder / FILES)
        todo = {at: sample for at, sample in self.share.items() if sample.name not in self.finished}
        resume.warn_of_repeats(self.folder, self.samples, todo.values(), self.finished)
        done = len(self.share) - len(todo)
        if done and self.options.progress:
            say(f"Resuming: {done:,} of {len(self.share):,} inputs are already done.")
        return todo

    def claim(self) -> None:
        self.manifest.claim(self.folder)
        self.index.note_order([sample.name for sample in self.samples], self.finished)

    def plan(self, todo: dict[int, Sample]) -> MatrixJob:
        """Check that the results fit, claim the folder, and size the tasks."""
        cost = estimate_cost(self.model, self.recipe, self.samples)
        lacking = sum(sample.name not in self.finished for sample in self.samples)
        _check_cost(cost, self.folder, len(todo), lacking, self.options)
        self.claim()
        defaults = self.source.defaults(images=cost.sample.x.ndim == 4)
        if defaults and self.options.progress:
            say(defaults)
        self.index.note(planned=len(self.finished) + lacking)
        if self.recipe.group is not None:
            resume.keep_probe(self.folder, cost.matrix)
        run = self.manifest.identity
        return MatrixJob(self.folder, run, self.recipe, todo, cost.batch_shape, cost.per_task)

    def run(self, job: MatrixJob) -> dict[str, str]:
        """Compute the job's matrices. Returns name -> reason for the inputs that failed."""
        positions, step = list(job.samples), job.per_task
        tasks = (positions[first : first + step] for first in range(0, len(positions), step))
        on_worker = partial(_on_worker, self.source, self.model.fingerprint, self.folder)
        setup: Setup = on_worker if self.options.uses_dask else lambda device: self.model
        failures: dict[str, str] = {}
        with (
            contextlib.closing(Pool(self.options)) as pool,
            Progress("matrices", len(positions), self.options.progress) as progress,
        ):
            for task, written in pool.run(job, ((task, task) for task in tasks), setup):
                if isinstance(written, Failure):
                    written = Written({}, {job.samples[at].name: written.reason for at in task})
                for name, items in written.files.items():
                    self.index.add(name, items)
                if written.failures:
                    self.index.note(failures=written.failures)
                    failures |= written.failures
                progress.advance(len(task))
        return failures


def _recipe_for(model: LoadedModel, recipe: Recipe) -> Recipe:
    """The recipe with this model's default classes filled in."""
    if model.tokenizer is not None:
        if isinstance(recipe.group, str) and recipe.group == "pixel":
            raise InvalidInput("A text has no pixels to group by. Group by 'token'.")
        is_classifier = 2 * len(model.class_names) < len(model.tokenizer)
        if recipe.classes is None and not is_classifier:
            return replace(recipe, classes="top5")
    return replace(recipe, classes=None) if recipe.classes == "all" else recipe


def _check_cost(cost: Cost, folder: Path, todo: int, lacking: int, options: RunOptions) -> None:
    """Refuse what cannot fit, counting every shard's results, and say what this process needs."""
    needed, free = cost.bytes_each * lacking, free_disk(folder)
    shape = "{:,} × {:,}".format(*cost.matrix.shape)
    if needed > free:
        raise TooLarge(
            f"{_counted(lacking, 'matrix', 'matrices')} of {shape} would take about "
            f"{readable(needed)}, and {readable(free)} is free at {folder}. {WAYS_OUT}"
        )
    if options.progress:
        size = cost.bytes_each * todo
        line = f"{_counted(todo, 'matrix', 'matrices')} of {shape}: about {readable(size)} of disk"
        line += f" ({readable(free)} free)"
        # Timing one small matrix would take about as long as computing it.
        if todo > 1 or cost.matrix.shape[0] * cost.matrix.shape[1] > 1 << 28:
            line += f" and {duration(cost.seconds(todo))} of computing"
            if options.uses_dask:
                line += " on this machine alone"
            if cost.recipe.inside:
                line += ", and more to look inside"
        say(f"{line}.")


def _on_worker(source: Source, fingerprint: str, folder: Path, device: Any) -> LoadedModel:
    if not (folder / MANIFEST_NAME).exists():
        raise StoreError(
            f"A worker cannot see {folder}. Workers write their matrices themselves, so choose a "
            "folder on a file system that all of them share."
        )
    model = source.load(device)
    if model.fingerprint != fingerprint:
        raise StoreError(
            f"A worker loaded other weights or code for {model.name} than this process did. Give "
            "every machine the same files and the same package versions."
        )
    return model


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"

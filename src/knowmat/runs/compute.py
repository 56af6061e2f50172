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
from knowmat.inputs import Inputs, open_inputs
from knowmat.models import LoadedModel
from knowmat.runs import resume
from knowmat.runs.labels import own_labels
from knowmat.runs.matrix_job import MatrixJob, Written
from knowmat.runs.pilot import Pilot, fly
from knowmat.runs.pool import Failure, Pool, Setup, tasks_failed, usable_device
from knowmat.runs.recipe import WAYS_OUT, Recipe
from knowmat.runs.source import Source
from knowmat.runs.workplace import Workplace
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
    where = Workplace(None if device is None else str(device), workers, scheduler, shard, progress)
    samples = open_inputs(inputs, text=text, layout=layout)
    chosen = classes if classes is None or isinstance(classes, str) else output_indices(classes)
    recipe = Recipe(chosen, rule, group, patch, half, backend, max_memory)
    source = Source.of(model, weights=weights, size=size, mean=mean, std=std)
    outcome = fill_store(source, samples, Path(out), recipe, where, layout)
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
    source: Source, inputs: Inputs, out: Path, recipe: Recipe, where: Workplace, layout: str | None
) -> Outcome:
    """Compute what the store lacks. Nothing is written until every check has passed."""
    folder, tell = out.expanduser().absolute(), say if where.progress else lambda text: None
    if inputs.skipped:
        count = len(inputs.skipped)
        some = ", ".join(path.name for path in inputs.skipped[:3]) + ", ..." * (count > 3)
        tell(f"Passed over {_counted(count, 'file', 'files')} that cannot be input: {some}")
    model = source.load(None if where.uses_dask else usable_device(where.device))
    if model.tokenizer is not None and isinstance(recipe.group, str) and recipe.group == "pixel":
        raise InvalidInput("A text has no pixels to group by. Group by 'token'.")
    inputs = replace(inputs, samples=tuple(own_labels(model, inputs.samples)))
    recipe = replace(recipe, classes=_classes_for(model, recipe.classes))
    manifest = resume.manifest_of(model, recipe, layout)
    manifest.check(folder)

    index = Index(folder, manifest.identity).read()
    finished = index.finished()
    share = where.share(range(len(inputs)))
    resume.check_inputs(folder, [inputs[at] for at in share], finished)
    resume.check_columns(index, inputs.samples)
    if finished:
        resume.check_function(index, model, recipe, inputs.samples)
    remove_abandoned(folder / FILES)
    todo = {at: inputs[at] for at in share if inputs[at].name not in finished}
    resume.warn_of_repeats(folder, inputs.samples, todo.values(), finished)
    if len(todo) < len(share):
        tell(f"Resuming: {len(share) - len(todo):,} of {len(share):,} inputs are already done.")

    pilot = fly(model, recipe, inputs.samples) if todo else None
    lacking = sum(sample.name not in finished for sample in inputs)
    if pilot:
        _estimate(pilot, folder, len(todo), lacking, where)
    manifest.claim(folder)
    index.note_order([sample.name for sample in inputs], finished)
    if pilot and (defaults := source.defaults(images=pilot.sample.x.ndim == 4)):
        tell(defaults)
    failures: dict[str, str] = {}
    if pilot:
        index.note(planned=len(finished) + lacking)
        if recipe.group is not None:
            resume.keep_probe(folder, pilot.matrix)
        job = MatrixJob(folder, manifest.identity, recipe, todo, pilot.batch_shape)
        per_task, pilot = pilot.per_task, None  # Lets go of the pilot's forward pass.
        on_worker = partial(_on_worker, source, model.fingerprint, folder)
        setup: Setup = on_worker if where.uses_dask else lambda device: model
        failures = _run(job, per_task, setup, index, where)
    names = [inputs[at].name for at in share]
    return Outcome(Store(folder), names, len(todo) - len(failures), failures)


def _classes_for(model: LoadedModel, classes: list[int] | str | None) -> list[int] | str | None:
    if classes is None and model.tokenizer is not None:
        is_classifier = 2 * len(model.class_names) < len(model.tokenizer)
        return None if is_classifier else "top5"
    return None if classes == "all" else classes


def _estimate(pilot: Pilot, folder: Path, todo: int, lacking: int, where: Workplace) -> None:
    """Refuse what cannot fit, counting every shard's results, and say what this process needs."""
    needed, free = pilot.bytes_each * lacking, free_disk(folder)
    shape = "{:,} × {:,}".format(*pilot.matrix.shape)
    if needed > free:
        raise TooLarge(
            f"{_counted(lacking, 'matrix', 'matrices')} of {shape} would take about "
            f"{readable(needed)}, and {readable(free)} is free at {folder}. {WAYS_OUT}"
        )
    if where.progress:
        size = pilot.bytes_each * todo
        line = f"{_counted(todo, 'matrix', 'matrices')} of {shape}: about {readable(size)} of disk"
        line += f" ({readable(free)} free)"
        # Timing one small matrix would take about as long as computing it.
        if todo > 1 or pilot.matrix.shape[0] * pilot.matrix.shape[1] > 1 << 28:
            line += f" and {duration(pilot.seconds(todo))} of computing"
            line += " on this machine alone" * where.uses_dask
        say(f"{line}.")


def _run(
    job: MatrixJob, per_task: int, setup: Setup, index: Index, where: Workplace
) -> dict[str, str]:
    positions = list(job.samples)
    failures: dict[str, str] = {}
    tasks = (positions[first : first + per_task] for first in range(0, len(positions), per_task))
    with (
        contextlib.closing(Pool(where)) as pool,
        Progress("matrices", len(positions), where.progress) as progress,
    ):
        for task, written in pool.run(job, ((task, task) for task in tasks), setup):
            if isinstance(written, Failure):
                written = Written({}, {job.samples[at].name: written.reason for at in task})
            for name, items in written.files.items():
                index.add(name, items)
            if written.failures:
                index.note(failures=written.failures)
                failures |= written.failures
            progress.advance(len(task))
    return failures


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

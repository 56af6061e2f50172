"""The keeper of `compute`: a store of matrices, which the tasks write themselves."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from knowmat.core.about import MANIFEST_NAME, WITNESS_NAME
from knowmat.core.atomic import WriteFailed
from knowmat.core.attempts import Failure
from knowmat.core.baseline import rule_with
from knowmat.core.classes import Outputs, top_count
from knowmat.core.errors import InvalidInput, StoreError, TooLarge
from knowmat.core.memory import readable, without_collections
from knowmat.core.progress import duration, say
from knowmat.core.sample import Sample, at_any_scale
from knowmat.models import LoadedModel
from knowmat.models.labels import own_labels, with_names
from knowmat.models.source import Source
from knowmat.runs import resume
from knowmat.runs.cost import Cost, estimate_cost
from knowmat.runs.matrix_job import MatrixJob, Written
from knowmat.runs.options import RunOptions
from knowmat.runs.recipe import WAYS_OUT, Recipe, background_count
from knowmat.runs.rereading import reread
from knowmat.runs.runner import Keeper
from knowmat.runs.same_model import Witness
from knowmat.runs.store_baseline import StoreBaseline
from knowmat.runs.tasks import Setup
from knowmat.store import format_1
from knowmat.store.index import FILES, Index, Item
from knowmat.store.manifest import format_of
from knowmat.store.matrix_file import free_disk
from knowmat.trace.replay.jobs import MOST_PREPARED_ROWS


class StoreKeeper(Keeper):
    """A task's name is its input's position. `share` holds this shard's inputs."""

    folder: Path

    def __init__(
        self,
        source: Source,
        samples: Sequence[Sample],
        out: Path,
        recipe: Recipe,
        options: RunOptions,
        *,
        class_names: Sequence[str],
        clears: bool,
        baseline: Any,
        reading: Mapping[str, Any],
    ) -> None:
        recipe = replace(recipe, rule=rule_with(recipe.rule, baseline))
        self.source, self.options, self.folder = source, options, out.expanduser().absolute()
        self.class_names, self.clears = class_names, clears
        model = source.load(options.local_device())
        self.model, self.own_names = with_names(model, samples, class_names), model.class_names
        if baseline is not None:
            recipe = replace(recipe, baseline=StoreBaseline.read(model, baseline, samples, reading))
        version = format_of(self.folder)
        rule = format_1.rule_in(version, recipe.rule)
        self.recipe = _recipe_for(self.model, replace(recipe, rule=rule, inputs=len(samples)))
        self.samples = own_labels(self.model, at_any_scale(samples) if version == 1 else samples)
        self.share = options.share(self.samples)
        self.recipe.check_inside(self.folder)
        super().__init__(self.folder, resume.manifest_of(self.model, self.recipe, version), FILES)
        if rule != recipe.rule and options.progress:
            say(format_1.resuming(self.folder, rule))
        self.index = Index(self.folder, self.manifest.identity).read()
        self.finished = self.index.finished()
        self.new_labels, self.unreadable = reread(self.index, self.share, self.finished)
        self.kept = Witness.read(self.folder / WITNESS_NAME, self.manifest.identity)
        self.witness: Witness | None = None

    def status(self, stage: str, name: int) -> bool:
        return self.samples[name].name in self.finished

    def label(self, stage: str, name: int) -> str:
        return self.samples[name].name

    @without_collections()
    def put(self, stage: str, task: list[int], outcome: Written | Failure) -> dict[int, str]:
        names = {at: self.samples[at].name for at in task}
        if isinstance(outcome, Failure):
            outcome = Written({}, dict.fromkeys(names.values(), outcome.reason))
        for file, items in outcome.files.items():
            self.index.add(file, items)
            self.finished |= {item.name: item for item in items}
        if failures := outcome.failures:
            self.index.note(failures=failures)
        return {at: failures[name] for at, name in names.items() if name in failures}

    def get(self, stage: str, name: int) -> Item:
        return self.finished[self.samples[name].name]

    def check(self) -> None:
        """Refuse a store whose finished inputs had other columns, or another model."""
        resume.check_columns(self.index, self.samples)
        if self.finished:
            given = self.model, self.recipe, self.samples, self.options.progress
            self.witness = resume.StoredModel(self.index, *given).check(self.kept)

    def begin(self) -> None:
        """Claim the folder, which workers need, and bring its index up to date."""
        self.claim()
        if self.witness is not None and self.witness is not self.kept:
            with contextlib.suppress(WriteFailed):  # A finished store may be read-only.
                self.witness.write(self.folder / WITNESS_NAME, self.manifest.identity)
        self.index.note_order([sample.name for sample in self.samples], self.finished)
        self.index.correct(self.new_labels, self.class_names)
        if self.new_labels and self.options.progress:
            say(f"Updated {counted(len(self.new_labels), 'label', 'labels')}.")
        if self.clears:
            named = {sample.name for sample in self.samples}
            kept = {name: why for name, why in self.index.failures.items() if name in named}
            if kept != self.index.failures:
                self.index.clear_failures(kept, planned=len(named | self.finished.keys()))

    def plan(self, todo: Sequence[int]) -> MatrixJob:
        """Check that the results fit, claim the folder, and size the tasks."""
        cost = estimate_cost(self.model, self.recipe, self.samples, self.options.uses_dask)
        lacking = sum(sample.name not in self.finished for sample in self.samples)
        _check_cost(cost, self.folder, len(todo), lacking, self.options)
        self.witness = self.witness or Witness.of(self.model, cost.sample.inputs)
        self.begin()
        defaults = self.model.defaults.notes(images=cost.sample.x.ndim == 4)
        if defaults and self.options.progress:
            say(" ".join(defaults))
        self.index.note(planned=len(self.finished) + lacking)
        has_probe = not cost.matrix.about.columns.inputs and not self.recipe.needs_texts
        if self.recipe.group is not None and has_probe:
            resume.keep_probe(self.folder, cost.matrix)
        run, samples = self.manifest.identity, {at: self.samples[at] for at in todo}
        sizes = cost.batch_shape, cost.per_task, cost.per_file
        passes = len(todo) // (self.options.workers or 1)
        if cost.batch_shape is not None and not self.recipe.inside:
            passes //= cost.per_task
        elif cost.matrix.shape[0] > MOST_PREPARED_ROWS:
            passes = 0
        are_alike = cost.sample.arguments is None
        return MatrixJob(self.folder, run, self.recipe, samples, *sizes, passes, are_alike)

    def setup(self) -> Setup:
        """How the process that carries out the tasks gets the model."""
        if not self.options.uses_dask:
            return lambda device: self.model
        # A worker has the names that the model brings, and is sent any others.
        names = () if self.model.class_names is self.own_names else self.model.class_names
        known = self.model.fingerprint, self.witness
        return partial(_on_worker, self.source, *known, self.folder, names)


def _recipe_for(model: LoadedModel, recipe: Recipe) -> Recipe:
    """The recipe with this model's default classes filled in, and with indices for names."""
    named = recipe.classes
    if isinstance(named, str) and named != "all" and not top_count(named):
        named = [named]
    if isinstance(named, list):
        outputs = Outputs(names=model.class_names)
        indices = [outputs.indices(item)[0] if isinstance(item, str) else item for item in named]
        recipe = replace(recipe, classes=indices)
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
    if (count := background_count(cost.matrix)) > 1:
        shape += f" from a background of {count:,}"
    if needed > free:
        raise TooLarge(
            f"{counted(lacking, 'matrix', 'matrices')} of {shape} would take about "
            f"{readable(needed)}, and {readable(free)} is free at {folder}. {WAYS_OUT}"
        )
    if options.progress:
        size = cost.bytes_each * todo
        line = f"{counted(todo, 'matrix', 'matrices')} of {shape}: about {readable(size)} of disk"
        line += f" ({readable(free)} free)"
        # Timing one small matrix would take about as long as computing it.
        if todo > 1 or cost.matrix.shape[0] * cost.matrix.shape[1] * count > 1 << 28:
            line += f" and {duration(cost.seconds(todo))} of computing"
            if options.uses_dask:
                line += " on this machine alone"
            if cost.recipe.inside:
                line += ", and more to look inside"
        say(f"{line}.")


def _on_worker(
    source: Source,
    fingerprint: str,
    witness: Witness | None,
    folder: Path,
    names: Sequence[str],
    device: Any,
) -> LoadedModel:
    if not (folder / MANIFEST_NAME).exists():
        raise StoreError(
            f"A worker cannot see {folder}. Workers write their matrices themselves, so choose a "
            "folder on a file system that all of them share."
        )
    model = source.load(device)
    change = witness and witness.change(model)
    if model.fingerprint != fingerprint or (change and change.is_in_the_code):
        raise StoreError(
            f"A worker loaded other weights or code for {model.name} than this process did. Give "
            "every machine the same files and the same package versions, and restart the workers "
            "after an edit."
        )
    return replace(model, class_names=names) if names else model


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"

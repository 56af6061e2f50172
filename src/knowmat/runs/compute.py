"""`compute`: the matrices of many inputs, into a store, here or on a cluster."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from knowmat.api.groups import Groups
from knowmat.core.arguments import whole
from knowmat.core.classes import Classes, class_items
from knowmat.core.given import Key
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Position
from knowmat.core.progress import say
from knowmat.inputs import Inputs, open_inputs
from knowmat.inputs.output_names import read_names
from knowmat.inputs.reading import Columns
from knowmat.inputs.several import required_arguments
from knowmat.models.source import Source
from knowmat.runs.options import RunOptions
from knowmat.runs.recipe import Recipe
from knowmat.runs.rereading import warn_of_lost_rows
from knowmat.runs.resume import warn_of_repeats
from knowmat.runs.runner import Run
from knowmat.runs.store_keeper import StoreKeeper, counted
from knowmat.runs.tasks import tasks_failed
from knowmat.store.folder import Store


@leaves_as_found
def compute(
    model: Any,
    inputs: Any,
    out: str | os.PathLike[str],
    *,
    classes: Classes | str | None = None,
    rule: str = "chord",
    baseline: Any = None,
    group: Groups | None = None,
    patch: int = 16,
    half: bool = False,
    inside: bool = False,
    hold: Sequence[Key] = (),
    at: Position | None = None,
    text: str | Sequence[str] = (),
    layout: str | None = None,
    label: str | int | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    features: Columns | None = None,
    ignore: Columns | None = None,
    count: int | None = None,
    names: str | os.PathLike[str] | Sequence[str] | None = None,
    clear_failures: bool = False,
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
        inputs: paths, a tensor or array with samples along its first axis, a tuple or mapping of
            such tensors, a `DataFrame`, or a `Dataset`.
        classes: "all", "top5" and the like, output indices or names. The default is all, and the
            top five for a language model.
        baseline: what to measure from: a number, "blur", one input or a background of several, in
            any form that `inputs` takes and with the same preprocessing. For texts, a token.
        group, patch: store sums of columns, as `KnowledgeMatrix.grouped` gives them.
        half: store slopes in float16, with a scale for each row.
        inside: also keep the heat maps and the bias column by layer, at two more passes a row.
        hold, at: as in `matrix`.
        text: texts for a language model, beside or in place of `inputs`.
        layout: the axes of arrays, such as "NHWC"; "raw" skips all preprocessing.
        label: a table's label column: its name, its number from 1, or "none".
        header: whether a table's first row names its columns, where that is in doubt.
        encoding: that of tables and texts, if not UTF-8.
        sheet: a workbook's sheet: its name, or its number from 1.
        features, ignore: a table's columns that go to the model, in order; those to leave out.
        count: do only the first so many inputs. A larger count resumes.
        names: the outputs' names, or a file with one on each line.
        clear_failures: forget the failures of inputs that this call does not name.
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
    is_function = callable(model) and not isinstance(model, torch.nn.Module)
    if device is None and is_function and isinstance(inputs, torch.Tensor) and not inputs.is_cpu:
        device = inputs.device
    device = None if device is None else str(device)
    options = RunOptions(device, workers, scheduler, shard, progress)
    reading: dict[str, Any] = {
        "layout": layout,
        "label": label,
        "header": header,
        "encoding": encoding,
        "sheet": sheet,
        "features": features,
        "ignore": ignore,
        "arguments": required_arguments(model),
    }
    samples = open_inputs(inputs, text=text, **reading)
    chosen = classes if classes is None or isinstance(classes, str) else class_items(classes)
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
        hold=(hold,) if isinstance(hold, int | str) else tuple(hold),
        at=at,
    )
    source = Source.of(model, weights=weights, size=size, mean=mean, std=std)
    outcome = fill_store(
        source,
        samples,
        Path(out),
        recipe,
        options,
        count=count,
        names=names,
        clear_failures=clear_failures,
        baseline=baseline,
        reading=reading,
    )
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
    source: Source,
    inputs: Inputs,
    out: Path,
    recipe: Recipe,
    options: RunOptions,
    *,
    count: int | None = None,
    names: str | os.PathLike[str] | Sequence[str] | None = None,
    clear_failures: bool = False,
    baseline: Any = None,
    reading: Mapping[str, Any],
) -> Outcome:
    """Compute what the store lacks. Nothing is written until every check has passed.

    Args:
        baseline: as the user gave it. It is read with `reading`, the options of `open_inputs`.
    """
    if inputs.skipped and options.progress:
        first = [path.name for path in inputs.skipped[:3]]
        some = ", ".join([*first, "..."] if len(inputs.skipped) > 3 else first)
        files = counted(len(inputs.skipped), "file", "files")
        say(f"Passed over {files} that cannot be input: {some}")
    samples = inputs.samples[: None if count is None else whole(count, "count", 1)]
    class_names = () if names is None else read_names(names)
    keeper = StoreKeeper(
        source,
        samples,
        out,
        recipe,
        options,
        class_names=class_names,
        clears=clear_failures,
        baseline=baseline,
        reading=reading,
    )
    warn_of_lost_rows(keeper.index, inputs.samples, keeper.finished)
    keeper.check()
    tasks, share = dict(enumerate(keeper.samples)), [sample.name for sample in keeper.share]
    with Run(keeper, options) as run:
        todo = run.lacking("matrices", list(tasks))
        warn_of_repeats(keeper.folder, keeper.samples, (tasks[at] for at in todo), keeper.finished)
        if (done := len(share) - len(todo)) and options.progress:
            say(f"Resuming: {done:,} of {len(share):,} inputs are already done.")
        if todo:
            job = keeper.plan(todo)
            run.map("matrices", job, tasks, keeper.setup(), job.per_task)
        else:
            keeper.begin()
    computed = len(todo) - len(run.failures)
    return Outcome(Store(keeper.folder), share, computed, keeper.unreadable | run.failures)

"""`knowmat compute`."""

import contextlib
import tempfile
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

from knowmat.cli import options
from knowmat.core.errors import InvalidInput


@options.reads_inputs
def compute(
    model: options.ModelName,
    inputs: options.Inputs = None,
    out: options.Out = None,
    text: options.Text = None,
    count: Annotated[
        int | None, Option("--count", "-n", metavar="N", min=1, help="Only the first N inputs.")
    ] = None,
    names: options.Names = None,
    classes: Annotated[
        str | None,
        Option(
            metavar="all|top5|281,285",
            help="The outputs that get a row. Default: all; top5 for a language model.",
        ),
    ] = None,
    rule: options.Rule = "chord",
    baseline: options.Baseline = None,
    group: Annotated[
        str | None,
        Option(metavar="pixel|patch|token", help="Store sums of columns. Rows keep their sums."),
    ] = None,
    patch: Annotated[
        int | None, Option(metavar="N", min=1, help="The side for --group patch. Default: 16.")
    ] = None,
    half: Annotated[bool, Option("--half", help="Store float16: half the disk.")] = False,
    inside: Annotated[
        bool, Option("--inside", help="Also keep heat maps and the bias by layer, for `show`.")
    ] = False,
    weights: options.Weights = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    clear_failures: Annotated[
        bool, Option("--clear-failures", help="Forget failed inputs that this run leaves out.")
    ] = False,
    device: options.Device = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    shard: options.Shard = None,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Compute each input's knowledge matrix, into a folder. Run it again to resume."""
    if out is None and (inputs or workers or scheduler or shard):
        raise InvalidInput("Name a folder for the results with -o DIR.")
    if patch is not None and group != "patch":
        raise InvalidInput("--patch is the side of the squares for --group patch. Give both.")
    chosen = options.parse_classes(classes)

    from knowmat.explain.matrices import outcome_record, print_outcome
    from knowmat.inputs import open_inputs
    from knowmat.models.source import Source
    from knowmat.runs.compute import fill_store
    from knowmat.runs.options import RunOptions
    from knowmat.runs.recipe import Recipe

    where = RunOptions(device, workers, scheduler, shard)
    layout = reading["layout"]
    # Recipe checks the group's name.
    recipe = Recipe(chosen, rule, cast(Any, group), patch or 16, half, layout, inside=inside)
    samples = open_inputs(inputs or (), text=text or (), **reading)
    source = Source.of(model, weights=weights, size=size, mean=mean, std=std)
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory() as folder:
        outcome = fill_store(
            source,
            samples,
            Path(folder),
            recipe,
            where,
            count=count,
            names=names,
            clear_failures=clear_failures,
            baseline=options.parse_baseline(baseline),
            reading=reading,
        )
        if json:
            options.print_json(outcome_record(outcome, out, samples.skipped))
        else:
            print_outcome(outcome, out)
    outcome.raise_failures()

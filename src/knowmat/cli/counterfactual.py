"""`knowmat counterfactual`: change one input until the model prefers another class."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from knowmat.cli import options
from knowmat.core.errors import InvalidInput
from knowmat.core.progress import say


@options.reads_inputs
def counterfactual(
    model: options.ModelName,
    input: Annotated[
        Path, Argument(metavar="INPUT", help="An image, an array, or a table (.csv).")
    ],
    target: Annotated[
        str, Option(metavar="CLASS", help="The class to reach: its index, or its name.")
    ],
    max_change: Annotated[
        str | None,
        Option(metavar="8/255", help="The most that one value may move. Pixels are in [0, 1]."),
    ] = None,
    regions: Annotated[
        str, Option(metavar="many|one", help="'one' solves a single linear programme.")
    ] = "many",
    index: options.Index = None,
    out: Annotated[
        Path, Option("--out", "-o", metavar="FILE", help="Where to draw before, after and change.")
    ] = Path("knowmat-counterfactual.png"),
    save: Annotated[
        Path | None, Option(metavar="FILE.npy", help="Keep the changed input, unrounded.")
    ] = None,
    weights: options.Weights = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = None,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Find a small change of one input that puts a target class above the predicted one."""
    from knowmat.explain.counterfactual import changed
    from knowmat.inputs import open_inputs
    from knowmat.models import ModelSpec
    from knowmat.report.files import check_figure_path, save_array, save_figure

    limit = options.parse_max_change(max_change)
    check_figure_path(out)
    if save is not None and save.suffix != ".npy":
        raise InvalidInput(f"--save writes an array. End the name in .npy, unlike {save}.")
    if input.resolve() in [path.resolve() for path in (out, save) if path]:
        raise InvalidInput(f"That would overwrite the input, {input}. Choose another name.")
    sample = options.one_sample(open_inputs([input], **reading), index, input)
    spec = ModelSpec.parse(model, weights=weights, size=size, mean=mean, std=std)
    found = changed(spec.load(device or "cpu"), sample, target, limit, regions)
    save_figure(found.figure, out)
    if save is not None:
        save_array(found.input, save)
    if json:
        options.print_json(found.record | {"figure": out})
    else:
        print(found.text)
    say(f"Wrote {out}" + (f" and {save}." if save else "."))

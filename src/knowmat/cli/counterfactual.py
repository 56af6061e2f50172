"""`knowmat counterfactual`: change one input until the model prefers another class."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from knowmat.cli import options
from knowmat.core.errors import InvalidInput
from knowmat.core.progress import say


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
    layout: options.Layout = None,
    label: options.Label = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    features: options.Features = None,
    ignore: options.Ignore = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Find a small change of one input that puts a target class above the predicted one."""
    import torch

    from knowmat.analysis.counterfactual import counterfactual as search
    from knowmat.core.classes import named_class
    from knowmat.inputs import open_inputs
    from knowmat.models import ModelSpec
    from knowmat.report import change
    from knowmat.report.files import check_figure_path, save_array, save_figure

    limit = options.parse_max_change(max_change)
    check_figure_path(out)
    if save is not None and save.suffix != ".npy":
        raise InvalidInput(f"--save writes an array. End the name in .npy, unlike {save}.")
    if input.resolve() in [path.resolve() for path in (out, save) if path]:
        raise InvalidInput(f"That would overwrite the input, {input}. Choose another name.")
    samples = open_inputs(
        [input],
        layout=layout,
        label=label,
        header=header,
        encoding=encoding,
        sheet=sheet,
        features=features,
        ignore=ignore,
    )
    sample = options.one_sample(samples, index, input)
    content = sample.read()
    if isinstance(content.data, str):
        raise InvalidInput(f"{input} is a text. A counterfactual needs an image, array or table.")
    spec = ModelSpec.parse(model, weights=weights, size=size, mean=mean, std=std)
    loaded = spec.load(device or "cpu")
    names = loaded.class_names
    aim = named_class(target, names)

    is_image = content.pixels or not isinstance(content.data, torch.Tensor)
    if is_image and limit is not None and limit > 1:
        raise InvalidInput(f"Pixels are in [0, 1]: write --max-change 8/255, not {max_change}.")
    function = loaded.on_pixels() if is_image else loaded.module
    x = loaded.pixels(sample) if is_image else loaded.prepare(sample).x
    found = search(function, x, aim, (0, 1) if is_image else None, limit, regions)
    record: dict[str, Any] = {"name": sample.name, "model": loaded.name}
    record["defaults"] = loaded.defaults.notes(is_image)
    record |= change.change_record(found, function, x, names)
    columns = list(content.columns or ())
    if is_image:
        figure = change.plot_change(x, found, names)
    else:
        figure = change.plot_entries(x, found.input, columns)
    if record["defaults"]:
        figure.supxlabel(" ".join(record["defaults"]), fontsize=9, parse_math=False, usetex=False)
    save_figure(figure, out)
    if save is not None:
        save_array(found.input.to(found.logits.dtype), save)
    if json:
        options.print_json(record | {"figure": out})
    else:
        entries = "" if is_image else change.entries_text(x, found.input, columns)
        print("\n\n".join(filter(None, [change.change_text(record), entries])))
    say(f"Wrote {out}" + (f" and {save}." if save else "."))

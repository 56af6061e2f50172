"""`knowmat counterfactual`: change one input until the model prefers another class."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

import knowmat
from knowmat.cli import options
from knowmat.core.errors import InvalidInput
from knowmat.core.progress import say
from knowmat.core.text import printable

if TYPE_CHECKING:
    from knowmat.core.sample import Sample


def register(app: Typer) -> None:
    app.command()(counterfactual)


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
    index: Annotated[
        int | None, Option(metavar="N", min=0, help="Which sample of INPUT, from 0.")
    ] = None,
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
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Find a small change of one input that puts a target class above the predicted one."""
    import numpy as np
    import torch

    from knowmat.core.atomic import replacing
    from knowmat.core.classes import named_class
    from knowmat.core.outputs import logits_of
    from knowmat.models import ModelSpec
    from knowmat.report import change
    from knowmat.report.files import check_figure_path, save_figure

    limit = options.parse_max_change(max_change)
    check_figure_path(out)
    if save is not None and save.suffix != ".npy":
        raise InvalidInput(f"--save writes an array. End the name in .npy, unlike {save}.")
    if input.resolve() in [path.resolve() for path in (out, save) if path]:
        raise InvalidInput(f"That would overwrite the input, {input}. Choose another name.")
    sample = _sample(input, layout, index)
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
    found = knowmat.counterfactual(function, x, aim, (0, 1) if is_image else None, limit, regions)
    with torch.no_grad():
        logits = logits_of(function(x.clone())).flatten()

    top = int(found.logits.argmax())
    record = {
        "name": sample.name,
        "model": loaded.name,
        **{
            k: getattr(found, k) for k in ("source", "target", "flipped", "region_ok", "l1", "linf")
        },
        "predicted": top,
        "changed": int((found.input != x).count_nonzero()),
        "values": x.numel(),
        "classes": [
            {"class": c, "name": _name(c, names), "before": logits[c], "after": found.logits[c]}
            for c in dict.fromkeys((found.source, aim, top))
        ],
    }
    columns = list(content.columns or ())
    if is_image:
        captions = f"before: {_name(found.source, names)}", f"after: {_name(top, names)}"
        save_figure(change.plot_change(x, found.input, captions), out)
    else:
        save_figure(change.plot_entries(x, found.input, columns), out)
    if save is not None:
        with replacing(save) as file:
            np.save(file, found.input.cpu().to(found.logits.dtype).numpy())
    if json:
        options.print_json(record | {"figure": out})
    else:
        entries = "" if is_image else change.entries_text(x, found.input, columns)
        print("\n\n".join(filter(None, [_text(record), entries])))
    say(f"Wrote {out}" + (f" and {save}." if save else "."))


def _text(record: dict[str, Any]) -> str:
    from knowmat.report.terminal import table
    from knowmat.report.view import aligned, visible

    classes = record["classes"]
    source, target, *third = (entry["name"] for entry in classes)
    verdict = f"Flipped: {target} is now above {source}."
    if not record["flipped"]:
        verdict = f"Not flipped: {target} stays below {source}. This is the best attempt."
    if third:
        verdict += f" The top class is {third[0]}."
    size = (
        f"{record['changed']:,} of {record['values']:,} values changed: ℓ1 {record['l1']:.4g}, "
        f"ℓ∞ {record['linf']:.4g}."
    )
    if record["region_ok"] is not None:
        size += f" It {'stays in' if record['region_ok'] else 'leaves'} the activation region."
    lines = [
        [str(c["class"]), visible(c["name"], 50), *aligned(float(c["before"]), float(c["after"]))]
        for c in classes
    ]
    logits = table(["class", "name", "before", "after"], lines, left={1})
    return f"{printable(verdict)}\n{size}\n\n{logits}"


def _name(index: int, names: Sequence[str]) -> str:
    return names[index].split(",")[0] if index < len(names) else f"class {index}"


def _sample(path: Path, layout: str | None, index: int | None) -> "Sample":
    from knowmat.inputs import open_inputs

    inputs = open_inputs([path], layout=layout)
    if (index is None and len(inputs) != 1) or (index or 0) >= len(inputs):
        raise InvalidInput(
            f"{path} holds {len(inputs):,} samples. Choose one with --index, from 0 to "
            f"{len(inputs) - 1}."
        )
    return inputs[index or 0]

"""`knowmat circuit`: which part of a model feeds which, on a file of pairs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from knowmat.cli import options
from knowmat.core.errors import InvalidInput
from knowmat.core.progress import say


def circuit(
    model: options.ModelName,
    pairs: Annotated[
        Path,
        Argument(
            metavar="PAIRS",
            help="A table with the columns clean, corrupt, target and against; or a folder of "
            "clean images.",
        ),
    ],
    corrupt: Annotated[
        str | None,
        Argument(metavar="CORRUPT", help="For images: a folder with the same names, or blur."),
    ] = None,
    out: Annotated[
        list[Path] | None,
        Option(
            "--out",
            "-o",
            metavar="FILE",
            help="An .html, .png, .svg, .pdf, .dot or .json. May be repeated. "
            "Default: knowmat-circuit.html.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        Option(metavar="CLASS", help="For pairs that have none. Default: the top one at clean."),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="CLASS", help="The output to take off the target.")
    ] = None,
    node: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A layer, NAME[6] or NAME[*], in place of the default nodes. May be repeated.",
        ),
    ] = None,
    most_units: Annotated[
        int, Option(metavar="N", min=1, help="How many neurons and channels get edges.")
    ] = 100,
    count: Annotated[
        int | None, Option(metavar="N", min=1, help="Score at most N pairs. Default: all.")
    ] = None,
    test: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            help="Hold out N pairs for the real runs. Default: a fifth, up to 60.",
        ),
    ] = None,
    edges: Annotated[
        int | None, Option(metavar="N", min=1, help="How many edges are drawn.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")] = False,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of the table, such as cp1251 or shift_jis.")
    ] = None,
    weights: options.Weights = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Score the edges between a model's heads and branches, and test them by real runs."""
    from dataclasses import replace

    from knowmat.core.devices import usable_device
    from knowmat.explain import circuit as steps
    from knowmat.inputs.pairs import text_pairs
    from knowmat.inputs.reading import Reading
    from knowmat.models import ModelSpec
    from knowmat.report.circuit.files import check_circuit_path
    from knowmat.report.circuit.text import circuit_text

    paths = out or [Path("knowmat-circuit.html")]
    for path in paths:
        check_circuit_path(path, edges)
        if path.resolve() in (pairs.resolve(), Path(corrupt or pairs).resolve()):
            raise InvalidInput(f"That would overwrite the input, {path}. Choose another name.")
    if corrupt is None and pairs.is_dir():
        raise InvalidInput(
            f"{pairs} is a folder. Name that of the corrupt images after it, or blur."
        )
    spec = ModelSpec.parse(model, weights=weights, size=size, mean=mean, std=std)
    if corrupt is None:
        rows = text_pairs(pairs, Reading(encoding=encoding).encoding)
        if (target and rows[0].target) or (against and rows[0].against):
            raise InvalidInput(f"{pairs} has its own answers. Leave out --target and --against.")
        rows = [replace(r, target=r.target or target, against=r.against or against) for r in rows]
        rows, held_out = steps.split(rows, count, test)
        loaded = spec.load(usable_device(device) or "cpu")
        found = steps.of_texts(loaded, rows, chat)
    else:
        images = steps.image_pairs(pairs, None if corrupt == "blur" else Path(corrupt))
        images, held_out = steps.split(images, count, test)
        loaded = spec.load(usable_device(device) or "cpu")
        found = steps.of_images(loaded, images, target, against)
    result = steps.tested_circuit(
        loaded, found, held_out, nodes=node or None, most_units=most_units
    )
    for path in paths:
        result.save(path, edges)
    if json:
        curve = result.curve and {"kept": result.curve.kept.to_dict(), "cmd": result.curve.cmd}
        nodes, largest = (
            result.nodes.to_dict("index"),
            result.largest(edges or 100).to_dict("records"),
        )
        options.print_json(
            {
                "effect": result.effect,
                "nodes": nodes,
                "edges": largest,
                "curve": curve,
                "files": paths,
            }
        )
    else:
        print(circuit_text(result))
    say(f"Wrote {' and '.join(map(str, paths))}.")

"""Options that several commands share, as annotations: `def command(device: Device = None)`."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from knowmat.core.errors import InvalidInput
from knowmat.core.text import json_values

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., None])

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, a .pt2 export or TorchScript.",
    ),
]
Weights = Annotated[
    Path | None, Option("--weights", metavar="FILE", help="Weights to load into the model.")
]
Size = Annotated[
    str | None,
    Option("--size", metavar="SIZE", help="The model's input size: 224, HxW or CxHxW."),
]
Mean = Annotated[
    str | None,
    Option("--mean", metavar="R,G,B", help="Subtracted from pixels in [0, 1]; one value will do."),
]
Std = Annotated[str | None, Option("--std", metavar="R,G,B", help="Pixels are then divided by it.")]
Inputs = Annotated[
    list[Path] | None,
    Argument(
        metavar="INPUT",
        help="Images, folders, arrays (.npy, .npz, .safetensors), tables (.csv, .csv.gz, "
        ".parquet, .xlsx), texts (.txt) or sounds (.wav, .flac, .mp3, .ogg).",
        show_default=False,
    ),
]
Text = Annotated[
    list[str] | None,
    Option("--text", metavar="TEXT", help="A text for a language model. May be repeated."),
]
Names = Annotated[
    Path | None,
    Option("--names", metavar="FILE", help="The outputs' names: one on each line, or JSON."),
]
Rule = Annotated[
    str,
    Option(
        "--rule", metavar="chord|tangent|hybrid|paper", help="How smooth operations are frozen."
    ),
]
Baseline = Annotated[
    str | None,
    Option(
        "--baseline",
        metavar="blur|NUMBER|PATH|none",
        help="Measure from this input, or from the mean over a file or folder of them. For a "
        "text, a token such as [MASK].",
    ),
]
Device = Annotated[
    str | None, Option("--device", metavar="NAME", help="cpu (the default), cuda, cuda:1, mps, ...")
]
Out = Annotated[
    Path | None,
    Option("--out", "-o", metavar="DIR", help="Folder for the results. A second run resumes it."),
]
Json = Annotated[bool, Option("--json", help="Print the results as JSON, for scripts.")]
Index = Annotated[
    int | None, Option("--index", metavar="N", min=0, help="Which sample of INPUT, from 0.")
]
Columns = Annotated[
    bool, Option("--columns", help="Draw the matrix's input columns in place of the heat map.")
]
Workers = Annotated[
    int | None,
    Option("--workers", metavar="N", min=1, help="Start N Dask workers on this machine."),
]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler.")
]
Shard = Annotated[
    str | None,
    Option("--shard", metavar="I/N", help="Do share I of N, from 0. All shards use one folder."),
]


def _reading(
    layout: Annotated[
        str | None,
        Option(
            metavar="AXES",
            help="The axes of arrays: NCHW, NHWC, NHW, CHW, HWC, HW, or raw for no preprocessing.",
        ),
    ] = None,
    label: Annotated[
        str | None,
        Option(metavar="COLUMN", help="A table's label: a name, a number from 1, or none."),
    ] = None,
    header: Annotated[
        bool | None, Option(help="Whether a table's first row names its columns.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of tables and texts, such as cp1251 or shift_jis.")
    ] = None,
    sheet: Annotated[
        str | None,
        Option(metavar="NAME", help="A workbook's sheet: its name, or its number from 1."),
    ] = None,
    features: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMNS",
            help="The columns that go to the model, in order, by name or number: age,dose,5-9.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COLUMNS", help="Columns of a table to leave out.")
    ] = None,
) -> None:
    """The options that are keywords of `open_inputs`."""


def reads_inputs(command: Command) -> Command:
    """Give a command the options of `_reading`. It takes them last, as `**reading`."""
    *own, _ = parameters_of(command)
    return with_parameters(command, [*own, *parameters_of(_reading)])


def parameters_of(function: Callable[..., None]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def with_parameters(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Have typer take these for the command's own."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def parse_classes(text: str | None) -> list[Any] | str | None:
    """The value of --classes, as the `classes` argument takes it."""
    if text is None:
        return None
    plain = text.strip().lower()
    if re.fullmatch(r"all|top-?[1-9]\d*", plain):
        return plain.replace("-", "")
    if re.fullmatch(r"\d+([ ,]+\d+)*,?", plain):
        return [int(index) for index in re.findall(r"\d+", plain)]
    if re.fullmatch(r"top-?\d*|[\d\s,.-]*", plain):
        raise InvalidInput(
            "--classes is all, top5 and the like, output indices such as 281,285, or names; "
            f"not {text!r}."
        )
    return [parse_class(name) for name in text.split(",")]


def parse_class(text: str) -> int | str:
    return int(text) if text.strip().isdecimal() else text


def parse_baseline(text: str | None) -> float | str | None:
    """The value of --baseline. A file that is named like a number or a word is ./0 or ./blur."""
    if text is None or text.strip().lower() == "none":
        return None
    if text.strip().lower() in ("blur", "auto"):
        return text.strip().lower()
    if re.fullmatch(r"[+-]?\d+", text.strip()):
        return int(text)  # It may be an id.
    try:
        return float(text)
    except ValueError:
        return text


def parse_max_change(text: str | None) -> float | None:
    """The value of --max-change, which may be a fraction."""
    if text is None:
        return None
    try:
        top, slash, bottom = text.partition("/")
        value = float(top) / float(bottom if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = 0
    if not value > 0:
        raise InvalidInput(
            f"--max-change is a positive number, such as 0.03 or 8/255; not {text!r}."
        )
    return value


def one_sample(samples: Sequence[T], index: int | None, source: object) -> T:
    """The sample that --index picks among those of `source`, or its only one."""
    if (index is None and len(samples) != 1) or (index or 0) >= len(samples):
        raise InvalidInput(
            f"{source} holds {len(samples):,} samples. Choose one with --index, from 0 to "
            f"{len(samples) - 1}."
        )
    return samples[index or 0]


def print_json(value: Any) -> None:
    """Print strict JSON: NaN and infinity become null, arrays lists, and paths text."""
    print(json.dumps(json_values(value), indent=1))

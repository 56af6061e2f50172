"""Options that several commands share, as annotations: `def command(device: Device = None)`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from knowmat.core.errors import InvalidInput
from knowmat.core.text import json_values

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
        ".parquet, .xlsx) or texts (.txt).",
        show_default=False,
    ),
]
Text = Annotated[
    list[str] | None,
    Option("--text", metavar="TEXT", help="A text for a language model. May be repeated."),
]
Layout = Annotated[
    str | None,
    Option(
        "--layout",
        metavar="AXES",
        help="The axes of arrays: NCHW, NHWC, NHW, CHW, HWC, HW, or raw for no preprocessing.",
    ),
]
Label = Annotated[
    str | None,
    Option("--label", metavar="COLUMN", help="A table's label: a name, a number from 1, or none."),
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a table's first row names its columns."),
]
Encoding = Annotated[
    str | None,
    Option("--encoding", metavar="NAME", help="Of tables and texts, such as cp1251 or shift_jis."),
]
Rule = Annotated[
    str, Option("--rule", metavar="chord|tangent|hybrid", help="How smooth operations are frozen.")
]
Device = Annotated[
    str | None, Option("--device", metavar="NAME", help="cpu (the default), cuda, cuda:1, mps, ...")
]
Out = Annotated[
    Path | None,
    Option("--out", "-o", metavar="DIR", help="Folder for the results. A second run resumes it."),
]
Json = Annotated[bool, Option("--json", help="Print the results as JSON, for scripts.")]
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


def parse_classes(text: str | None) -> list[int] | str | None:
    """The value of --classes, as the `classes` argument takes it."""
    if text is None:
        return None
    text = text.strip().lower()
    if re.fullmatch(r"all|top-?[1-9]\d*", text):
        return text.replace("-", "")
    if re.fullmatch(r"\d+([ ,]+\d+)*,?", text):
        return [int(index) for index in re.findall(r"\d+", text)]
    raise InvalidInput(
        f"--classes is all, top5 and the like, or output indices such as 281,285; not {text!r}."
    )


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


def print_json(value: Any) -> None:
    """Print strict JSON: NaN and infinity become null, arrays lists, and paths text."""
    print(json.dumps(json_values(value), indent=1))

"""`knowmat study`: the options that all studies share, and three of the studies."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from knowmat.cli import options
from knowmat.core.progress import say

if TYPE_CHECKING:
    from knowmat.studies import Result

_STUDY = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
_MODEL = re.compile(r"(timm|torchvision|hf):.*|.*\.py(:[\w.]+)?|.*\.pt2", re.DOTALL)

Checkpoints = Annotated[
    list[str] | None,
    Option(
        "--weights",
        metavar="FILE",
        help="One for each model, in order ('-' for its own), or several for one model.",
    ),
]
Count = Annotated[
    int | None,
    Option("--count", "-n", metavar="N", min=1, help="Use at most N inputs, drawn with the seed."),
]
Seed = Annotated[int, Option("--seed", metavar="N", min=0, help="Seeds every random choice.")]
Probes = Annotated[
    int | None,
    Option("--probes", metavar="N", min=0, help="Random probes for a matrix distance; 0 is exact."),
]
Rows = Annotated[
    str | None,
    Option(
        "--classes",
        metavar="all|281,285",
        callback=options.parse_classes,
        help="Compare only these classes' rows.",
    ),
]


def register(app: typer.Typer) -> None:
    app.add_typer(_STUDY, name="study", help="Run one of the paper's studies and write a report.")


def study_command(own: Callable[..., None]) -> Callable[..., None]:
    """Make `knowmat study NAME` from a function's name, docstring and parameters.

    The parameters, which need defaults, join the shared ones and go to `km.studies.NAME` as
    keywords of the same names, unless they are None.
    """

    def command(arguments: list[str], json: bool, out: Path | None, **given: Any) -> None:
        from knowmat import studies

        count = next(
            (i for i, a in enumerate(arguments) if not _MODEL.fullmatch(a)), len(arguments)
        )
        models, inputs = arguments[:count] or None, arguments[count:] or None
        out = out or Path(f"study-{own.__name__}")
        given = {name: value for name, value in given.items() if value is not None}
        show(getattr(studies, own.__name__)(models, inputs, out=out, **given), json, out)

    first, *shared = inspect.signature(_shared).parameters.values()
    parameters = inspect.signature(own).parameters
    merged = [first, *parameters.values(), *(p for p in shared if p.name not in parameters)]
    command.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in merged}
    _STUDY.command(own.__name__, help=own.__doc__)(command)
    return own


def show(result: "Result", json: bool, out: Path | None) -> None:
    """Print a result's tables, or its JSON. Inputs that failed make the exit status non-zero."""
    from knowmat.core.errors import KnowmatError

    if json:
        options.print_json(result._record())
    else:
        _print_tables(result)
    if out is not None:
        say(f"Wrote {out / 'report.html'}, with summary.json and samples.csv beside it.")
    if result.failed:
        lines = [f"  {name}: {reason}" for name, reason in list(result.failed.items())[:20]]
        raise KnowmatError("\n".join(["These failed, and the results leave them out:", *lines]))


def _print_tables(result: "Result") -> None:
    from rich import box, table
    from rich.console import Console

    from knowmat.report.blocks import Table, text

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    for block in result._blocks:
        if isinstance(block, Table):
            grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for column in block.columns:
                grid.add_column(text(column), overflow="fold")
            for row in block.rows:
                grid.add_row(*map(text, row))
            console.print(text(block.title), style="bold")
            console.print(grid, "")


def _shared(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="[MODEL]... INPUT...",
            help="Models (timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, file.pt2), then "
            "files or folders.",
        ),
    ],
    out: Annotated[
        Path | None,
        Option(
            "--out", "-o", metavar="DIR", help="The folder, study-NAME by default. A rerun resumes."
        ),
    ] = None,
    preset: Annotated[
        str | None, Option("--preset", metavar="paper", help="The paper's networks and budgets.")
    ] = None,
    count: Count = None,
    seed: Seed = 0,
    weights: Checkpoints = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    layout: options.Layout = None,
    device: options.Device = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    shard: options.Shard = None,
    json: options.Json = False,
) -> None:
    """The parameters of every study's command."""


@study_command
def invariance(
    draws: Annotated[
        int | None, Option("--draws", metavar="N", min=1, help="Draws of each symmetry.")
    ] = None,
    radius: Annotated[
        float, Option("--radius", metavar="R", help="Teleport by factors in [1 - R, 1 + R].")
    ] = 1.0,
    attack: Annotated[
        str, Option("--attack", metavar="NAME", help="The attack that is the yardstick, or none.")
    ] = "pgd",
    float64: Annotated[bool, Option("--float64", help="Work in double precision.")] = False,
    probes: Probes = None,
    classes: Rows = None,
    rule: options.Rule = "chord",
) -> None:
    """The drift of matrices and of features under teleportation and permutation."""


@study_command
def architectures(
    trajectory: Annotated[
        bool | None,
        Option(
            "--trajectory/--all-pairs",
            help="Plot the models as steps of training (the default for 3 or more --weights).",
        ),
    ] = None,
    probes: Probes = None,
    classes: Rows = None,
    rule: options.Rule = "chord",
) -> None:
    """Distances between models, or checkpoints of one, beside the panel and two controls."""


@study_command
def counterfactual(
    targets: Annotated[
        list[str] | None,
        Option("--target", metavar="CLASS|runner-up|random", help="Index or name. Repeatable."),
    ] = None,
    max_change: Annotated[
        float | None,
        Option(
            "--max-change",
            metavar="8/255",
            parser=options.parse_max_change,
            help="The most that a pixel value may move, out of 1.",
        ),
    ] = None,
) -> None:
    """Counterfactuals from one linear region, beside those from many."""

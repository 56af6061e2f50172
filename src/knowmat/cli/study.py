"""`knowmat study`: the options that all studies share, and each study's own."""

from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from knowmat.cli import options
from knowmat.core.errors import KnowmatError
from knowmat.core.progress import say

if TYPE_CHECKING:
    from knowmat.studies import Result

STUDIES = typer.Typer(
    help="Run one of the paper's studies and write a report.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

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
Attacks = Annotated[
    list[str] | None,
    Option(
        "--attack",
        metavar="NAME[:KEY=VALUE,...]",
        help="An attack, such as fgsm or pgd:eps=4/255,steps=20. Repeat it for several.",
    ),
]
Rtol = Annotated[
    float | None,
    Option("--rtol", metavar="SHARE", help="Error of matrix distances: 0.02, or 0 for exact."),
]
Pairs = Annotated[
    Path | None,
    Option(
        "--pairs",
        metavar="DIR",
        help="Where attacked pairs are kept. coherence and mechanism can share one folder.",
    ),
]


def study_command(own: Callable[..., None]) -> Callable[..., None]:
    """Make `knowmat study NAME` from a function's name, docstring and parameters.

    The parameters, which need defaults, join the shared ones and go to `km.studies.NAME` as
    keywords of the same names, unless they are None.
    """

    def command(arguments: list[str], json: bool, out: Path | None, **given: Any) -> None:
        import knowmat.studies as studies
        from knowmat.models.spec import is_model_name

        count = len(list(takewhile(is_model_name, arguments)))
        models, inputs = arguments[:count] or None, arguments[count:] or None
        out = out or Path(f"study-{own.__name__}")
        given = {name: value for name, value in given.items() if value is not None}
        show(getattr(studies, own.__name__)(models, inputs, out=out, **given), json, out)

    first, *shared = options.parameters_of(_shared)
    merged = [first, *options.parameters_of(own), *shared]
    STUDIES.command(own.__name__, help=own.__doc__)(options.with_parameters(command, merged))
    return own


def show(result: "Result", json: bool, out: Path | None) -> None:
    """Print a result's tables, or its JSON. Inputs that failed make the exit status non-zero."""
    from knowmat.report.terminal import print_tables
    from knowmat.studies import blocks_of, record_of

    if json:
        options.print_json(record_of(result))
    else:
        print_tables(blocks_of(result))
    if out is not None:
        say(f"Wrote {out / 'report.html'}, with summary.json and samples.csv beside it.")
    if result.failed:
        lines = [f"  {name}: {reason}" for name, reason in list(result.failed.items())[:20]]
        raise KnowmatError("\n".join(["These failed, and the results leave them out:", *lines]))


@options.reads_inputs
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
    device: options.Device = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    shard: options.Shard = None,
    json: options.Json = False,
    **reading: Any,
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


@study_command
def coherence(attacks: Attacks = None, rtol: Rtol = None, pairs: Pairs = None) -> None:
    """How much of the matrix's movement under attack the logits show."""


@study_command
def mechanism(attacks: Attacks = None, rtol: Rtol = None, pairs: Pairs = None) -> None:
    """Whether coherence falls as an attack switches more units."""


@study_command
def detection(
    train: Annotated[
        list[Path] | None,
        Option(
            "--train",
            metavar="INPUT",
            help="Images to fit and train on. By default, the inputs that are not attacked.",
        ),
    ] = None,
    attacks: Attacks = None,
    representations: Annotated[
        list[str] | None,
        Option(
            "--representation",
            metavar="NAME",
            help="germ, logits, no_slopes, penultimate, activations, matrix or biases; all by "
            "default. Repeat it for several.",
        ),
    ] = None,
    epochs: Annotated[
        int | None, Option("--epochs", metavar="N", min=1, help="Of training, with no MODEL.")
    ] = None,
    ood: Annotated[
        list[Path] | None,
        Option("--ood", metavar="INPUT", help="Out-of-distribution images to detect as well."),
    ] = None,
    adaptive: Annotated[
        int | None,
        Option(
            "--adaptive",
            metavar="STEPS",
            min=1,
            help="Add an attack that knows the germ detector, with this many steps, such as 30.",
        ),
    ] = None,
    clamp: Annotated[
        bool,
        Option("--clamp", help="Cut normalised images to [0, 1], as the authors' script does."),
    ] = False,
) -> None:
    """Which representation detects attacks best. With no MODEL, it trains an AlexNet."""

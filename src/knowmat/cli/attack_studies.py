"""`knowmat study coherence`, `mechanism` and `detection`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from knowmat.cli.study import study_command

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
            help="penultimate, activations or matrix; all by default. Repeat it for two.",
        ),
    ] = None,
    epochs: Annotated[
        int | None, Option("--epochs", metavar="N", min=1, help="Of training, with no MODEL.")
    ] = None,
) -> None:
    """Which representation detects attacks best. With no MODEL, it trains an AlexNet."""

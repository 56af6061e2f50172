"""The command line. Each command is a function in a module of the same name, listed in `_COMMANDS`.

The modules import PyTorch only inside a command, so that `--help` stays quick.
"""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from knowmat.cli import study
from knowmat.core.about import __version__
from knowmat.core.errors import KnowmatError
from knowmat.core.progress import say

_COMMANDS = ("demo", "explain", "circuit", "compute", "show", "compare", "counterfactual", "audit")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the program and exit: 0 on success, 1 on an error, 2 on bad usage, 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows has no Ψ, nor most names.
        sys.stdout.reconfigure(errors="backslashreplace")
    say_once = cache(say)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say_once(f"Warning: {message}")
            build_app()(arguments, prog_name="knowmat")
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code != 130:
            raise
        say("Interrupted. Finished results are kept; run the same command to resume.")
        sys.exit(130)
    except Exception as error:
        if os.environ.get("KNOWMAT_TRACEBACK"):
            raise
        code = getattr(error, "exit_code", 1)
        say(f"Error: {_message(error)}" if code else error)
        sys.exit(code)
    sys.exit(0)


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_program)
    for name in _COMMANDS:
        app.command()(getattr(import_module(f"knowmat.cli.{name}"), name))
    app.add_typer(study.STUDIES, name="study")
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"knowmat {__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Exact knowledge matrices of unmodified PyTorch models."""


def _message(error: Exception) -> str:
    if isinstance(error, KnowmatError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"{type(error).__name__}: {error}\nSet KNOWMAT_TRACEBACK=1 to see where it was raised."

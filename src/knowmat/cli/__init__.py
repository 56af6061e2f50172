"""The command line. Each module here that has `register(app)` adds its commands.

Those modules import PyTorch only inside a command, so that `--help` stays quick.
"""

import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer

from knowmat.core.about import __version__
from knowmat.core.errors import KnowmatError
from knowmat.core.progress import say

_ORDER = ("demo", "compute", "show", "compare", "counterfactual", "study", "audit")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the program and exit: 0 on success, 1 on an error, 2 on bad usage, 130 on Ctrl-C."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _WarningPrinter()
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
    found = [module.name for module in pkgutil.iter_modules(__path__)]
    for name in sorted(found, key=lambda name: (*_ORDER, name).index(name)):
        if register := getattr(import_module(f"{__name__}.{name}"), "register", None):
            register(app)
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


class _WarningPrinter:
    """Prints each distinct warning once, without its source line."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, message: Warning | str, *place: Any, **named: Any) -> None:
        if (text := str(message)) not in self._seen:
            self._seen.add(text)
            say(f"Warning: {text}")

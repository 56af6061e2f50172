"""`knowmat show`: list a store, and print or draw its matrices."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from knowmat.cli.options import Json, parse_class, parse_classes, print_json
from knowmat.core.errors import InvalidInput
from knowmat.core.progress import say

_LIMIT = 100


def show(
    path: Annotated[
        Path, Argument(metavar="FILE|DIR", help="A saved matrix, or the folder that compute wrote.")
    ],
    names: Annotated[
        list[str] | None,
        Argument(metavar="NAME", help="Inputs in the folder: names, or patterns with *."),
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="top5|281,285", help="The classes to show.")
    ] = None,
    against: Annotated[
        str | None, Option(metavar="CLASS", help="Subtract this class's row from the others.")
    ] = None,
    patch: Annotated[
        int | None, Option(metavar="N", min=1, help="Sum heat maps over squares of N pixels.")
    ] = None,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Draw to a .png, .svg or .pdf.")
    ] = None,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a page that switches sample, class and depth."),
    ] = None,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=1, help=f"Samples to show: {_LIMIT} by default, all with --json."),
    ] = None,
    json: Json = False,
    columns: Annotated[
        bool,
        Option("--columns", help="Show the matrix's columns: no heat map, and one-hot ones apart."),
    ] = False,
) -> None:
    """List results, or print and draw them. A table's rows also get a summary. Needs no model."""
    from knowmat.explain.saved import Selection
    from knowmat.report.files import save_figure, save_page

    selection = Selection(
        path,
        names,
        parse_classes(classes),
        None if against is None else parse_class(against),
        limit or _LIMIT,
        columns,
    )
    chosen = selection.chosen
    if not chosen and (out or html):
        raise InvalidInput(f"{path} holds no finished matrix to draw. Run `compute` first.")
    written = []
    if out:
        save_figure(selection.figure(patch), out)
        which = f" for {chosen[0]}; name another input to draw that one" if len(chosen) > 1 else ""
        if selection.summary:
            which = ", a summary of the rows; name one to draw that one"
        written.append(f"Wrote {out}{which}.")
    if html:
        save_page(selection.page(patch), html)
        written.append(f"Wrote {html}.")
    if json:
        print_json(selection.record(limit))
    else:
        print(selection.text())
    for line in written:
        say(line)

"""`knowmat show`: list a store, and print or draw its matrices."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

import knowmat
from knowmat.cli.options import Json, parse_classes, print_json
from knowmat.core.errors import InvalidInput
from knowmat.core.progress import Progress, say
from knowmat.core.text import printable

if TYPE_CHECKING:
    from knowmat.api.matrix import KnowledgeMatrix
    from knowmat.report.view import View

_LIMIT = 100


def register(app: Typer) -> None:
    app.command()(show)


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
        int | None, Option(metavar="CLASS", help="Subtract this class's row from the others.")
    ] = None,
    patch: Annotated[
        int | None, Option(metavar="N", min=1, help="Sum heat maps over squares of N pixels.")
    ] = None,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Draw to a .png, .svg or .pdf.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write a page that switches sample and class.")
    ] = None,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=1, help=f"Samples to show: {_LIMIT} by default, all with --json."),
    ] = None,
    json: Json = False,
) -> None:
    """List results, or print and draw them. Needs no model."""
    from knowmat.report.files import save_figure, save_page
    from knowmat.report.notebook import page_html
    from knowmat.report.plot import plot_matrix

    wanted = parse_classes(classes)
    if not path.exists():
        raise InvalidInput(f"There is no file or folder {path}. Check the path.")
    store = knowmat.open_store(path) if path.is_dir() else None
    matrices = {path.name: knowmat.load(path)} if store is None else store
    chosen = _matching(matrices, names, path) if names else list(matrices)
    shown = chosen[: limit or _LIMIT]
    if not chosen and (out or html):
        raise InvalidInput(f"{path} holds no finished matrix to draw. Run `compute` first.")
    needed = {*(wanted if isinstance(wanted, list) else ()), against} - {None}
    for name in shown if needed else ():
        if missing := needed - set(held := matrices[name].classes):
            raise InvalidInput(
                f"{name} has no row for class {missing.pop()}; its {len(held):,} rows start with "
                f"{', '.join(map(str, held[:8]))}. Choose among those, or compute it with other "
                "--classes."
            )
    written = []
    if out:
        save_figure(plot_matrix(matrices[chosen[0]], wanted, against=against, patch=patch), out)
        which = f" for {chosen[0]}; name another input to draw that one" * (len(chosen) > 1)
        written.append(f"Wrote {out}{which}.")
    if html:
        about = matrices[chosen[0]].provenance.get("model")
        notes = [f"Model: {about}"] * bool(about) + _left_out(shown, chosen)
        views = _views(matrices, shown, wanted or "top5", against, patch)
        save_page(page_html(path.resolve().name, views, notes), html)
        written.append(f"Wrote {html}.")
    if json:
        print_json(_record(store, matrices, chosen[:limit], wanted or "top5", against))
    else:
        print(_text(store, matrices, shown, chosen, wanted, against))
    for line in written:
        say(line)


def _matching(matrices: Mapping[str, Any], patterns: list[str], path: Path) -> list[str]:
    found = []
    for pattern in patterns:
        # Only * is special: brackets are part of names such as test.npz[3].
        literal = re.sub(r"([\[?])", r"[\1]", pattern)
        matches = [pattern] if pattern in matrices else fnmatch.filter(matrices, literal)
        if not matches:
            failure = getattr(matrices, "failures", {}).get(pattern)
            # A name is the end of its file's path, and a table's rows add an index to it.
            near = [n for n in matrices if f"/{pattern}".endswith(f"/{n}") or pattern in n]
            guess = f"Did you mean {near[0]!r}? " if near else ""
            advice = failure or f"{guess}`knowmat show {path}` lists the names."
            raise InvalidInput(f"{path} has no matrix named {pattern!r}. {advice}")
        found += matches
    return list(dict.fromkeys(found))


def _left_out(shown: list[str], chosen: list[str]) -> list[str]:
    note = f"These are the first {len(shown):,} of {len(chosen):,}. Name others, or raise --limit."
    return [note] * (len(shown) < len(chosen))


def _views(
    matrices: Mapping[str, "KnowledgeMatrix"],
    names: list[str],
    classes: list[int] | str,
    against: int | None,
    patch: int | None,
) -> Iterator[tuple[str, "View"]]:
    from knowmat.report.view import matrix_view

    with Progress("Drawing", len(names), shown=len(names) > 10) as progress:
        for name in names:
            yield name, matrix_view(matrices[name], classes, against, patch=patch)
            progress.advance()


def _record(
    store: Any,
    matrices: Mapping[str, "KnowledgeMatrix"],
    names: list[str],
    classes: list[int] | str,
    against: int | None,
) -> dict[str, Any]:
    from knowmat.report.terminal import matrix_record

    records = [{"name": name} | matrix_record(matrices[name], classes, against) for name in names]
    if store is None:
        return records[0]
    return {
        "settings": dict(store.settings),
        "count": len(store),
        "pending": store.pending,
        "failures": store.failures,
        "matrices": records,
    }


def _text(
    store: Any,
    matrices: Mapping[str, "KnowledgeMatrix"],
    shown: list[str],
    chosen: list[str],
    classes: list[int] | str | None,
    against: int | None,
) -> str:
    from knowmat.report.terminal import listing, matrix_text

    if len(chosen) == 1 or classes is not None or against is not None:
        parts = [matrix_text(matrices[name], classes or "top5", against) for name in shown]
    else:
        parts = [listing(matrices, shown)]
    parts += _left_out(shown, chosen)
    if store is not None and len(chosen) == len(store):
        counts = (("failed", len(store.failures)), ("pending", store.pending))
        rest = "".join(f", {count:,} {state}" for state, count in counts if count)
        if len(store) != 1 or rest:
            model = store.settings.get("model", "an unnamed model")
            parts.insert(0, printable(f"{store.folder}: {len(store):,} finished{rest}, by {model}"))
        failures = list(store.failures.items())[:_LIMIT]
        parts.append("\n".join(printable(f"Failed: {name}: {why}") for name, why in failures))
    return "\n\n".join(filter(None, parts))

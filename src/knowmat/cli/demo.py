"""`knowmat demo`: one photograph, one pretrained network, the whole matrix."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import knowmat
from knowmat.cli.options import Json, print_json
from knowmat.core.progress import say
from knowmat.core.text import printable


def register(app: Typer) -> None:
    app.command()(demo)


def demo(
    out: Annotated[
        Path, Option("--out", "-o", metavar="FILE", help="Where to draw the heat maps.")
    ] = Path("knowmat-demo.png"),
    json: Json = False,
) -> None:
    """Compute and draw the matrix of a pretrained ResNet-18 at a photograph."""
    from knowmat.report.files import check_figure_path, save_figure
    from knowmat.report.terminal import matrix_record, matrix_text
    from knowmat.runs.demo import demo_case

    check_figure_path(out)
    model, sample = demo_case(say)
    prepared = model.prepare(sample)
    say("Warming up. The first run on a machine may compile kernels, once.")
    knowmat.matrix(model.module, prepared.x).dense()
    start = time.perf_counter()
    matrix = knowmat.matrix(model.module, prepared.x)
    matrix.dense()
    seconds = time.perf_counter() - start
    matrix.provenance |= model.provenance() | prepared.provenance
    save_figure(matrix.plot(), out)
    if json:
        print_json(matrix_record(matrix) | {"seconds": seconds, "figure": out})
        return
    print(matrix_text(matrix))
    print(f"\nAll {matrix.shape[0]:,} rows took {seconds:.2f} s. Each sums to its logit.")
    print(printable(f"Wrote {out}: red raises a class's logit, and blue lowers it."))

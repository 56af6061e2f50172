"""`knowmat demo`: one photograph, one pretrained network, the whole matrix."""

from pathlib import Path
from typing import Annotated

from typer import Option

from knowmat.cli.options import Columns, Json, print_json
from knowmat.core.progress import say
from knowmat.core.text import printable


def demo(
    out: Annotated[
        Path, Option("--out", "-o", metavar="FILE", help="Where to draw the heat maps.")
    ] = Path("knowmat-demo.png"),
    json: Json = False,
    columns: Columns = False,
) -> None:
    """Compute and draw the matrix of a pretrained ResNet-18 at a photograph."""
    from knowmat.explain.demo import timed_demo
    from knowmat.explain.matrices import matrix_record, matrix_text
    from knowmat.report.files import check_figure_path, save_figure

    check_figure_path(out)
    matrix, seconds = timed_demo(say)
    save_figure(matrix.plot(columns=columns), out)
    if json:
        print_json(matrix_record(matrix) | {"seconds": seconds, "figure": out})
        return
    print(matrix_text(matrix))
    print(f"\nAll {matrix.shape[0]:,} rows took {seconds:.2f} s. Each sums to its logit.")
    drawn = "the input columns" if columns else "heat maps"
    print(printable(f"Wrote {drawn} to {out}: red raises a class's logit, and blue lowers it."))
    print("For your own model and input, run: knowmat explain MODEL INPUT")

"""Writing a circuit in the format that a path's ending names."""

from pathlib import Path

from knowmat.core.atomic import replacing
from knowmat.report.circuit.figure import check_figure_size, circuit_figure
from knowmat.report.circuit.graph import Drawable
from knowmat.report.circuit.page import circuit_page
from knowmat.report.circuit.text import circuit_dot
from knowmat.report.files import check_figure_path, is_page_path, save_figure, save_page

_DOT = (".dot", ".gv")


def check_circuit_path(path: Path, size: int | None) -> None:
    if not (is_page_path(path) or path.suffix.lower() in (*_DOT, ".json")):
        check_figure_path(path, also=".html, .dot, .json")
        check_figure_size(size or 0)


def save_circuit(circuit: Drawable, path: Path, size: int | None) -> None:
    """Any format but JSON, which is no drawing."""
    if is_page_path(path):
        save_page(circuit_page(circuit, size), path)
    elif path.suffix.lower() in _DOT:
        with replacing(path) as file:
            file.write(circuit_dot(circuit, size).encode())
    else:
        save_figure(circuit_figure(circuit, size), path)

"""Writing a figure, a page or an array to the path that the user named."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from knowmat.core.atomic import replacing
from knowmat.core.errors import InvalidInput

_FIGURES = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")


def is_page_path(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm")


def check_figure_path(path: Path, also: str = "") -> None:
    # The suffix also keeps a slip of the hand from replacing a result or a model.
    if path.suffix.lower() not in _FIGURES:
        endings = ", ".join(filter(None, [*_FIGURES, also]))
        raise InvalidInput(f"Cannot draw to {path}. End the name in one of {endings}.")


def save_figure(figure: Figure, path: Path) -> None:
    check_figure_path(path)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def save_page(page: str, path: Path) -> None:
    if not is_page_path(path):
        raise InvalidInput(f"Cannot write a page to {path}. End the name in .html.")
    with replacing(path) as file:
        file.write(page.encode())


def save_array(values: Tensor, path: Path) -> None:
    with replacing(path) as file:
        np.save(file, values.cpu().numpy())

"""From a model and one sample to its counterfactual, as `knowmat counterfactual` shows it."""

from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from knowmat.analysis.counterfactual import counterfactual
from knowmat.core.classes import named_class
from knowmat.core.errors import InvalidInput
from knowmat.core.outputs import logits_of
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.report import change


class Changed(NamedTuple):
    input: Tensor
    record: dict[str, Any]
    text: str
    figure: Figure


def changed(
    model: LoadedModel, sample: Sample, target: str, limit: float | None, regions: str
) -> Changed:
    """An image is changed in pixels from 0 to 1, and anything else as the model takes it."""
    content, names = sample.read(), model.class_names
    if isinstance(content.data, str):
        raise InvalidInput(
            f"{sample.name} is a text. A counterfactual needs an image, array or table."
        )
    aim = named_class(target, names)
    is_image = content.pixels or not isinstance(content.data, Tensor)
    if is_image and limit is not None and limit > 1:
        raise InvalidInput(f"Pixels are in [0, 1]: write --max-change 8/255, not {limit:g}.")
    function = model.on_pixels() if is_image else model.module
    x = model.pixels(sample) if is_image else model.prepare(sample).x
    found = counterfactual(function, x, aim, (0, 1) if is_image else None, limit, regions)
    notes = model.defaults.notes(is_image)
    record = {"name": sample.name, "model": model.name, "defaults": notes}
    with torch.no_grad():
        before = logits_of(function(x.clone())).flatten()
    record |= change.change_record(found, x, before, names)
    if is_image:
        figure, entries = change.plot_change(x, found, names), ""
    else:
        shown = x, found.input, list(content.columns or ())
        figure, entries = change.plot_entries(*shown), change.entries_text(*shown)
    if notes:
        figure.supxlabel(" ".join(notes), fontsize=9, parse_math=False, usetex=False)
    text = "\n\n".join(filter(None, [change.change_text(record), entries]))
    return Changed(found.input.to(found.logits.dtype), record, text, figure)

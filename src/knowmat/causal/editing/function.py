"""`intervene`: a model with some of its parts set to other values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from knowmat.causal.editing.edited import Edit, Edited, EditedModule
from knowmat.causal.parts import PartName
from knowmat.core.arguments import check_options
from knowmat.core.errors import InvalidInput, first_line
from knowmat.core.given import Inputs, is_batch, samples_of
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model, own_model


@leaves_as_found
def intervene(
    model: Model,
    *parts: str,
    value: float | Tensor | np.ndarray = 0.0,
    source: Inputs | list[Inputs] | None = None,
    where: Tensor | np.ndarray | None = None,
) -> Any:
    """A callable that runs the model with these parts set. The model itself is never changed.

    It takes what the model takes, and has a knowledge matrix. For a module it is a module, with
    the same weights and methods, such as `generate`.

    Args:
        model: what `matrix` takes.
        parts: names in `M.layers`, with wildcards. "NAME[6]" is head 6 of the attention that
            `M.heads()` calls NAME, or else the layer's channel or neuron 6.
        value: what they become: a number, or a tensor that broadcasts against their output. That
            of a head is (batch, positions, width).
        source: in place of `value`, an input. They become what they are there. A batch or a list
            of inputs gives their mean, without padding.
        where: a boolean mask that broadcasts against their output. The rest stays as it is.
    """
    check_options(model, None, "chord", None)
    if not parts:
        raise InvalidInput("Name at least one part to set, as in 'layer3' or 'blocks.9.attn[6]'.")
    if source is not None and not (isinstance(value, float) and value == 0):
        raise InvalidInput("A part takes either value= or what it holds at source=. Give one.")
    mask = None if where is None else _tensor(where, "where")
    if mask is not None and mask.dtype != torch.bool:
        raise InvalidInput(
            f"where is a mask of True and False, and not {mask.dtype}. For position 3 of 10, "
            "write (torch.arange(10) == 3)[:, None]."
        )
    model, edits = (
        own_model(model),
        [Edit(list(map(PartName.of, parts)), _tensor(value, "value"), mask)],
    )
    if isinstance(earlier := model.forward if isinstance(model, EditedModule) else model, Edited):
        model, edits = earlier.model, earlier.edits + edits
    edited = Edited(model, edits)
    if source is not None:
        edited.take_values_at(_inputs_in(source))
    return EditedModule(edited) if isinstance(model, nn.Module) else edited


def _tensor(given: Any, name: str) -> Tensor:
    """One that is being trained is not copied."""
    if isinstance(given, Tensor):
        return given if given.requires_grad else given.clone()
    try:
        return torch.tensor(np.array(given))
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            f"{name} is a {type(given).__name__}, which makes no tensor: {first_line(error)}. For "
            "a part's value at another input, or its mean, pass source=."
        ) from None


def _inputs_in(source: Any) -> list[Inputs]:
    if isinstance(source, list) and source:
        return [sample for each in source for sample in _inputs_in(each)]
    if not isinstance(source, Tensor | tuple | Mapping):
        raise InvalidInput(
            f"source is an input of the model, a batch or a list of them; not {source!r:.40}. "
            "Tokenise a text, and read a file, as you do the input."
        )
    holds_samples = isinstance(source, Mapping) and {"pixel_values", "inputs_embeds"} & {*source}
    return samples_of(source) if holds_samples or is_batch(source) else [source]

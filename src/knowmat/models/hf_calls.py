"""Calling a user's module as transformers would call its own, and writing with its logits."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput

# Not `padding_mask`, whose ones mark what is left out.
_OTHER_NAMES = {
    "attention_mask": r"((att|attn|attention|input|src)_?)?masks?",
    "token_type_ids": r"(seg|segment|(token_?)?type)(s|_?ids?)?",
}


def takes(model: nn.Module, key: str) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return key in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def arguments_for(
    model: nn.Module, inner: nn.Module | None, main: str, inputs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Those of `inputs` that the model takes, under its own names. `main` may go by position."""
    parameters = inspect.signature(model.forward).parameters
    keywords = {key: value for key, value in inputs.items() if key in parameters}
    rest = {key: value for key, value in inputs.items() if key not in parameters}
    free = {
        name: p.default is p.empty
        for name, p in parameters.items()
        if name not in inputs and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    positional, first = [], next(iter(parameters.values()), None)
    if main in rest and ((first and first.kind < first.VAR_POSITIONAL) or not takes(model, main)):
        positional = [rest.pop(main)]
        free.pop(next(iter(parameters), ""), None)
    for name, is_required in list(free.items()):
        key = next((k for k, names in _OTHER_NAMES.items() if re.fullmatch(names, name)), "")
        if key == "attention_mask" and key not in inputs and "input_ids" in inputs:
            if is_required or name == key:
                keywords[name] = torch.ones_like(inputs["input_ids"])
        elif key in rest:
            value = rest.pop(key)
            if is_required or key != "attention_mask" or not value.all():
                keywords[name] = value
        if key:
            del free[name]
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return positional, keywords | rest
    # The parameters of the model inside, such as `labels`, mean what they do there.
    known = () if inner is None else inspect.signature(inner.forward).parameters
    unknown = [name for name in free if name not in known and parameters[name].default is None]
    for key, value in rest.items():
        if unknown and not _says_nothing(key, value):
            raise InvalidInput(
                f"{type(model).__name__}.forward has no parameter for the {key} of this input, "
                f"and nothing is known to go to its {' or '.join(unknown)}. Name the parameter "
                f"{key}, or leave out tokenizer= and processor= and pass the tensors that it takes."
            )
    return positional, keywords


def _says_nothing(key: str, value: Any) -> bool:
    value = torch.as_tensor(value)
    return bool(value.all() if key == "attention_mask" else not value.any())


def steered(
    writer: Any,
    inner: nn.Module,
    logits_after: Callable[[Tensor], Tensor],
    options: Mapping[str, Any],
) -> Any:
    """`writer.generate`, with `inner`'s logits replaced before its settings act on them."""
    written = None if writer.config.is_encoder_decoder else options.get("input_ids")
    is_inside, has_replaced = False, False

    def replace(_: nn.Module, __: Any, given: Mapping[str, Any], output: Any) -> None:
        nonlocal is_inside, has_replaced
        if not is_inside:  # `logits_after` calls `inner` too.
            is_inside = True
            output.logits = logits_after(given["decoder_input_ids"] if written is None else written)
            is_inside, has_replaced = False, True

    def note(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """Never stops. With a cache, `inner` is given only the last token."""
        nonlocal written
        written = ids
        return ids.new_zeros(len(ids), dtype=torch.bool)

    with inner.register_forward_hook(replace, with_kwargs=True):
        output = writer.generate(**options, stopping_criteria=[note])
    if not has_replaced:
        raise InvalidInput(
            f"{type(inner).__name__} writes in a way of its own, which the module around it cannot "
            "steer. Write the answer yourself, and pass the tensors that the model takes."
        )
    return output

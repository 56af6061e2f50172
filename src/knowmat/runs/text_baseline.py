"""The baseline of a text: a token in the place of each word, or another text as long."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.core.given import Inputs
from knowmat.core.sample import Content, Sample
from knowmat.models import LoadedModel
from knowmat.models.tokens import encoded


def takes_text(model: LoadedModel, baseline: Any, like: Content) -> bool:
    """Whether the baseline is a text's: the input is a text, or it is words for token ids."""
    if model.tokenizer is None:
        return False
    ids = _ids_in(like.arguments)
    is_ids = isinstance(ids, Tensor) and not ids.is_floating_point()
    is_words = isinstance(baseline, str) and not os.path.exists(os.path.expanduser(baseline))
    return isinstance(like.data, str) or (is_ids and is_words)


def text_baseline(
    model: LoadedModel, baseline: Any, like: Sample, inputs: Inputs | None = None
) -> tuple[Any, str]:
    """The baseline in the form of `inputs`, which are ids or embeddings, and words for it.

    One token stands in for all but the special ones, such as [CLS].
    """
    tokenizer = model.tokenizer
    module: Any = model.module
    is_file = isinstance(baseline, str) and baseline.endswith(".txt") and os.path.isfile(baseline)
    if not isinstance(baseline, str) or baseline == "blur" or is_file or not baseline.strip():
        given = repr(baseline) if isinstance(baseline, str | int | float) else None
        raise InvalidInput(
            f"The baseline of a text is one token{_example(tokenizer)}, or another text with as "
            f"many tokens; not {given or f'a {type(baseline).__name__}'}."
        )
    inputs = model.prepare(like, several=True).inputs if inputs is None else inputs
    given_ids = _ids_in(inputs)
    if not isinstance(given_ids, Tensor):
        raise InvalidInput(f"This question about {like.name} takes no baseline. Leave it out.")
    ids = given_ids
    if given_ids.is_floating_point():
        ids = encoded(tokenizer, module.network, [str(like.read().data)], like.name)["input_ids"]
    other, words = _other_ids(model, baseline, ids, like.name)
    if isinstance(inputs, Mapping):
        return {**inputs, "input_ids": other}, words
    if isinstance(inputs, tuple):
        return (other, *inputs[1:]), words
    return module.embed(other[0].tolist()) if given_ids.is_floating_point() else other, words


def _ids_in(inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return inputs.get("input_ids")
    return inputs[0] if isinstance(inputs, tuple) else inputs


def _other_ids(model: LoadedModel, text: str, ids: Tensor, name: str) -> tuple[Tensor, str]:
    tokenizer, network = model.tokenizer, getattr(model.module, "network", model.module)
    bare = encoded(tokenizer, network, [text], "The baseline", add_special_tokens=False)
    if bare["input_ids"].numel() == 1:
        token = int(bare["input_ids"])
        if token == tokenizer.unk_token_id and text != tokenizer.unk_token:
            raise InvalidInput(
                f"The baseline {text!r} is not in the model's vocabulary. Give a token that "
                f"is{_example(tokenizer)}."
            )
        special = [n for n in tokenizer.all_special_ids if n != tokenizer.unk_token_id]
        kept = torch.isin(ids, ids.new_tensor(special))
        return torch.where(kept, ids, token), f"{text!r} for each token"
    other = encoded(tokenizer, network, [text], "The baseline")["input_ids"].to(ids.device)
    if other.shape != ids.shape:
        raise InvalidInput(
            f"The baseline {text[:60]!r} has {other.numel()} tokens, and {name} has "
            f"{ids.numel()}. Give a text with as many, or one token{_example(tokenizer)}."
        )
    return other, repr(text if len(text) <= 60 else f"{text[:57]}...")


def _example(tokenizer: Any) -> str:
    token = tokenizer.mask_token or tokenizer.pad_token or tokenizer.eos_token
    return f", such as {token!r}" if token else ""

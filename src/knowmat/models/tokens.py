"""Texts to tokens and back, through a Hugging Face tokenizer."""

import math
import os
from collections.abc import Sequence
from typing import Any

from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.lengths import position_limit
from knowmat.core.tokens import UNREADABLE, decoded

MAX_TOKENS = 8192
LONGEST_TOKEN = 256  # In characters, so an enormous text is refused without being tokenised.
_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


def encoded(
    tokenizer: Any, network: Any, texts: Sequence[str], name: str, room: int = 0, **options: Any
) -> Any:
    """One text or a pair, as a batch of one. `room` more tokens must fit after it."""
    limit = min(MAX_TOKENS, tokenizer.model_max_length, position_limit(network)) - room
    if limit < 1:
        raise TooLarge(
            f"This model reads {limit + room:,} tokens at most, which leaves none for a text with "
            f"{room:,} to generate. Generate fewer."
        )
    too_long = TooLarge(
        f"{name} has more than {limit:,} tokens, the limit for this model"
        f"{f' with {room} to generate' if room else ''}. Shorten it."
    )
    if sum(map(len, texts)) > LONGEST_TOKEN * limit:
        raise too_long
    encoding = tokenizer(*texts, verbose=False, return_tensors="pt", **options)
    if encoding["input_ids"].shape[1] > limit:
        raise too_long
    if not encoding["input_ids"].numel():
        raise InvalidInput(f"{name} has no tokens. Give a text that is not empty.")
    largest = int(encoding["input_ids"].max())
    if largest >= _embedded_tokens(network):
        raise InvalidInput(
            f"{name} holds the token {decoded(tokenizer, [largest])!r}, number {largest}, which "
            "the model has no embedding for. Leave it out, or use the model's own tokenizer."
        )
    return encoding


def _embedded_tokens(network: Any) -> float:
    try:
        return network.get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError):  # It has no single table.
        return math.inf


def spelled(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token as it reads in the text, with the space that comes before it.

    A character of several tokens goes to the last of them, so the labels join to the text.
    """
    tokens: list[str] = []
    # A token's spelling depends on the one before it, and decoding must start at a whole character.
    start, whole, read, waiting = 0, 0, "", 0
    for end in range(1, len(ids) + 1):
        text = decoded(tokenizer, ids[start:end])
        complete = text.rstrip(UNREADABLE)
        waiting = 0 if len(complete) > len(read) else waiting + 1
        if waiting >= _LONGEST_CHARACTER:  # These bytes are no character.
            complete = text
        tokens.append(complete[len(os.path.commonprefix([read, complete])) :])  # noqa: RUF071
        read = max(read, complete, key=len)
        if complete == text:
            start, whole, waiting = whole, end, 0
            read = decoded(tokenizer, ids[start:end])
    return tokens

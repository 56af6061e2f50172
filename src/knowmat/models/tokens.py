"""Texts to tokens and back, through a Hugging Face tokenizer."""

import math
import os
from collections.abc import Sequence
from typing import Any

from knowmat.core.errors import InvalidInput, TooLarge, warn
from knowmat.core.lengths import position_limit

MAX_TOKENS = 8192
_LONGEST_TOKEN = 256  # In characters, so an enormous text is refused without being tokenised.
_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.
_UNREADABLE = "\ufffd"


def token_limit(tokenizer: Any, network: Any) -> int:
    return min(MAX_TOKENS, tokenizer.model_max_length, position_limit(network))


def encoded(
    tokenizer: Any, network: Any, texts: Sequence[str], name: str, room: int = 0, **options: Any
) -> Any:
    """One text or a pair, as a batch of one. `room` more tokens must fit after it."""
    limit = token_limit(tokenizer, network) - room
    too_long = TooLarge(
        f"{name} has more than {limit:,} tokens, the limit for this model"
        f"{f' with {room} to generate' if room else ''}. Shorten it."
    )
    if sum(map(len, texts)) > _LONGEST_TOKEN * limit:
        raise too_long
    encoding = tokenizer(*texts, verbose=False, return_tensors="pt", **options)
    if encoding["input_ids"].shape[1] > limit:
        raise too_long
    if not encoding["input_ids"].numel():
        raise InvalidInput(f"{name} has no tokens. Give a text that is not empty.")
    largest = int(encoding["input_ids"].max())
    if largest >= _embedded_tokens(network):
        raise InvalidInput(
            f"{name} holds the token {_decoded(tokenizer, [largest])!r}, number {largest}, which "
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
        text = _decoded(tokenizer, ids[start:end])
        complete = text.rstrip(_UNREADABLE)
        waiting = 0 if len(complete) > len(read) else waiting + 1
        if waiting >= _LONGEST_CHARACTER:  # These bytes are no character.
            complete = text
        tokens.append(complete[len(os.path.commonprefix([read, complete])) :])  # noqa: RUF071
        read = max(read, complete, key=len)
        if complete == text:
            start, whole, waiting = whole, end, 0
            read = _decoded(tokenizer, ids[start:end])
    return tokens


def _decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class Vocabulary(Sequence[str]):
    """A language model's class names, decoded when asked for."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._length = tokenizer, len(tokenizer)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        token = range(self._length)[index]
        text = _decoded(self._tokenizer, [token])
        if _UNREADABLE in text and self._one_token(text) != token:
            return f"part of a character (#{token})"
        return text or self._tokenizer.convert_ids_to_tokens(token) or f"class {token}"

    def index_of(self, text: str) -> int:
        """The token with this text, whose spaces and capitals count."""
        tokenizer, token = self._tokenizer, self._one_token(text)
        how = f"#{text if text.isdecimal() else 281}, or an int in Python"
        if token is not None and token == tokenizer.unk_token_id and text != tokenizer.unk_token:
            raise InvalidInput(
                f"This model has no token {text!r}. Name another, or give an index: {how}."
            )
        if token is None:
            ids = tokenizer.encode(text, add_special_tokens=False)
            pieces = ", ".join(repr(tokenizer.decode([index])) for index in ids[:6])
            raise InvalidInput(
                f"{text!r} is {len(ids)} tokens to this model{pieces and f': {pieces}'}. Name one "
                f"token, with the space before it if it starts a word, or give an index: {how}."
            )
        if text[0].isalpha() and self._one_token(f" {text}") not in (None, token):
            warn(f"{text!r} has no space before it. A new word would be the token {f' {text}'!r}.")
        return token

    def _one_token(self, text: str) -> int | None:
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) < 2:
            return ids[0] if ids else None
        # Some tokenizers put a space before every text, so a token is known by how it follows one.
        before = tokenizer.encode("a", add_special_tokens=False)
        alone, joined = (_decoded(tokenizer, some) for some in (before, [*before, ids[-1]]))
        return ids[-1] if joined == alone + text else None

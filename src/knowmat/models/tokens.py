"""Texts to tokens and back, through a Hugging Face tokenizer."""

import os
from collections.abc import Sequence
from typing import Any

from knowmat.core.errors import InvalidInput, TooLarge, warn

MAX_TOKENS = 8192
_LONGEST_TOKEN = 256  # In characters, so an enormous text is refused without being tokenised.


def token_limit(tokenizer: Any, network: Any) -> int:
    positions = getattr(network.config, "max_position_embeddings", None) or -1
    return min(MAX_TOKENS, tokenizer.model_max_length, positions if positions > 0 else MAX_TOKENS)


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
    return encoding


def spelled(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token as it reads in the text, with the space that comes before it."""
    tokens = []
    for end in range(1, len(ids) + 1):
        # A token's spelling depends on those before it, and a character may span several.
        before, after = (
            tokenizer.decode(ids[max(0, end - 8) : stop], clean_up_tokenization_spaces=False)
            for stop in (end - 1, end)
        )
        before, after = before.rstrip("\ufffd"), after.rstrip("\ufffd")
        tokens.append(after[len(os.path.commonprefix([before, after])) :])  # noqa: RUF071
    return tokens


class Vocabulary(Sequence[str]):
    """A language model's class names, decoded when asked for."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._length = tokenizer, len(tokenizer)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        token = range(self._length)[index]
        return self._tokenizer.decode([token], clean_up_tokenization_spaces=False)

    def index_of(self, text: str) -> int:
        """Digits alone are an index. Anything else is a token, whose spaces and capitals count."""
        tokenizer, token = self._tokenizer, self._one_token(text)
        if text.isascii() and text.isdecimal():
            if token is not None and len(text) < 3:
                warn(f"{text} is taken as an output's index. The token {text!r} has index {token}.")
            return int(text)
        if token is None:
            ids = tokenizer.encode(text, add_special_tokens=False)
            pieces = ", ".join(repr(tokenizer.decode([index])) for index in ids[:6])
            raise InvalidInput(
                f"{text!r} is {len(ids)} tokens to this model{pieces and f': {pieces}'}. Name one "
                "token, with the space before it if it starts a word, or give its index."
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
        alone, joined = (
            tokenizer.decode(some, clean_up_tokenization_spaces=False)
            for some in (before, [*before, ids[-1]])
        )
        return ids[-1] if joined == alone + text else None

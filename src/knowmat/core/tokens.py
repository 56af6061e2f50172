"""Names for tokens: as a model's outputs, and shown one by one."""

from collections.abc import Sequence
from typing import Any

from knowmat.core.errors import InvalidInput, warn

UNREADABLE = "\ufffd"


def named_apart(tokens: Sequence[str]) -> list[str]:
    """A character of several tokens is spelled by its last. This names the others after it."""
    names, following = [], "a character"
    for token in reversed(tokens):
        names.append(token or f"(start of {following})")
        following = token.strip()[:1] or following
    return names[::-1]


def decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class Vocabulary(Sequence[str]):
    """A language model's class names, decoded when asked for."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._length = tokenizer, len(tokenizer)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        token = range(self._length)[index]
        text = decoded(self._tokenizer, [token])
        if UNREADABLE in text and self._one_token(text) != token:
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
        alone, joined = (decoded(tokenizer, some) for some in (before, [*before, ids[-1]]))
        return ids[-1] if joined == alone + text else None

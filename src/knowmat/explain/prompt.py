"""The user's own text among a model's tokens, and its pieces: words, sentences or paragraphs."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

import numpy as np
from sentencex import segment

from knowmat.core.errors import InvalidInput
from knowmat.models.tokens import spelled
from knowmat.report.record import Prompt, Span

Pieces = str | Iterable[str | Span]

# A run of fewer tokens may be the template's own, unless it lies this near to the rest of the text.
_SURE_MATCH, _NEAR = 8, 4
_NARROWEST = 30  # Characters, of a line that is wrapped.
_PATTERNS = {
    "word": r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+",
    "paragraph": r"(?:[^\n]|\n(?![^\S\n]*\n))+",
}


def prompt_among(
    tokenizer: Any, ids: Sequence[int], *texts: str, start: str | None = None
) -> Prompt:
    """Where these texts stand in `ids`. A template's tokens, and special ones, are in none.

    With `start`, the prompt is only that beginning of the text.
    """
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    places = [place for place, token in enumerate(ids) if token not in special]
    offsets, joined = np.full((len(ids), 2), -1), "\n\n".join(texts)
    first = len(joined) + 2
    for text in reversed(texts):
        first -= len(text) + 2
        tokens = [
            own for own in zip(*_tokens_of(tokenizer, text), strict=True) if own[0] not in special
        ]
        found = _matched([token for token, _ in tokens], [ids[place] for place in places])
        for theirs, place in found.items():
            offsets[places[place]] = np.add(tokens[theirs][1], first)
        places = places[: min(found.values(), default=len(places))]
    shown = start or joined
    offsets[offsets[:, 0] >= len(shown)] = -1
    return Prompt(shown, offsets.clip(max=len(shown)))


def pieces_of(text: str, by: Pieces) -> list[Span]:
    """Each without the spaces around it."""
    if not isinstance(by, str):
        return _own_pieces(text, by)
    if by == "sentence":
        prose = re.sub(_PATTERNS["paragraph"], _unwrapped, text.replace("\r", " "))
        lines = re.finditer(r"[^\n]+", prose)
        spans = [span for line in lines for span in _sentences(line[0], line.start())]
    elif by in _PATTERNS:
        spans = [found.span() for found in re.finditer(_PATTERNS[by], text)]
    else:
        raise InvalidInput(
            f"by is 'word', 'sentence' or 'paragraph', or a list of pieces of the prompt; not "
            f"{by[:40]!r}."
        )
    bare = ((start, end, text[start:end]) for start, end in spans)
    return [
        (end - len(own.lstrip()), start + len(own.rstrip()))
        for start, end, own in bare
        if own.strip()
    ]


def span_in(text: str, part: str | Span, what: str, after: int = 0) -> Span:
    """A part is its text, which is looked for from `after` and then from the start, or its ends."""
    if isinstance(part, str) and part.strip():
        words = r"\s+".join(map(re.escape, part.split()))
        for pattern in map(re.compile, (rf"(?<!\w){words}(?!\w)", words)):  # Whole words first.
            if found := pattern.search(text, after) or pattern.search(text):
                return found.span()
        raise InvalidInput(f"{part[:60]!r} is not in the {what}. Give words that stand there.")
    is_pair = isinstance(part, tuple | list) and len(part) == 2
    if is_pair and all(isinstance(n, int | np.integer) for n in part):
        start, end = map(int, part)
        if 0 <= start < end <= len(text):
            return start, end
    raise InvalidInput(
        f"A part of the {what} is some of its words, or (start, end) within its {len(text):,} "
        f"characters; not {part!r:.60}."
    )


def _own_pieces(text: str, pieces: Iterable[str | Span]) -> list[Span]:
    found: list[Span] = []
    for piece in pieces if isinstance(pieces, Iterable) else [pieces]:
        found.append(span_in(text, piece, "prompt", found[-1][1] if found else 0))
    if not found:
        raise InvalidInput("by has no pieces. Give some, or 'sentence'.")
    return found


def _sentences(line: str, first: int) -> list[Span]:
    starts, place = [0], 0
    for sentence in filter(None, map(str.strip, segment("en", line))):
        if (found := line.find(sentence, place)) >= 0:
            starts, place = [*starts, found], found + len(sentence)
    return [(first + a, first + b) for a, b in zip(starts, [*starts[1:], len(line)], strict=True)]


def _tokens_of(tokenizer: Any, text: str) -> tuple[list[int], list[Span]]:
    options = {"add_special_tokens": False, "verbose": False}
    if getattr(tokenizer, "is_fast", False):
        encoding = tokenizer(text, return_offsets_mapping=True, **options)
        return encoding["input_ids"], encoding["offset_mapping"]
    ids, spans, place = tokenizer(text, **options)["input_ids"], [], 0
    for token in map(str.strip, spelled(tokenizer, ids)):
        near = re.search(re.escape(token), text[place : place + len(token) + 20], re.IGNORECASE)
        spans.append((place + near.start(), place + near.end()) if near else (place, place))
        place = spans[-1][1]
    return ids, spans


def _matched(own: list[int], ids: list[int]) -> dict[int, int]:
    """The place in `ids` of each of `own`. At its two ends a text may merge with the template."""
    backwards = SequenceMatcher(None, own[::-1], ids[::-1], autojunk=False)  # The last copy counts.
    if not (blocks := backwards.get_matching_blocks()[:-1]):
        return {}
    longest = max(blocks, key=lambda block: block.size)
    kept, middle = [longest], blocks.index(longest)
    for outwards in blocks[middle + 1 :], blocks[:middle][::-1]:
        last = longest
        for block in outwards:
            gap = max(block.b - last.b - last.size, last.b - block.b - block.size)
            if block.size >= _SURE_MATCH or gap <= _NEAR:
                kept.append(last := block)
    found = {
        len(own) - 1 - theirs - n: len(ids) - 1 - place - n
        for theirs, place, size in kept
        for n in range(size)
    }
    for end, step in (min(found), -1), (max(found), 1):
        if 0 <= end + step < len(own) and 0 <= found[end] + step < len(ids):
            found[end + step] = found[end] + step
    return found


def _unwrapped(paragraph: re.Match[str]) -> str:
    """Prose of a fixed width breaks its lines within sentences. A list or a record does not."""
    lines = paragraph[0].split("\n")
    full = max(_NARROWEST, 0.7 * max(map(len, lines)))
    if not re.search(r"[.!?](\s|$)", paragraph[0]):
        return paragraph[0]
    text = lines[0]
    for line, following in pairwise(lines):
        goes_on = len(line) >= full and not line.rstrip().endswith((".", "!", "?", ":"))
        text += (" " if goes_on and following[:1].isalpha() else "\n") + following
    return text

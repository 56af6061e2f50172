"""From a model's name and files of pairs to a circuit that a real run has tested."""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from knowmat.causal.circuits.function import circuit
from knowmat.causal.circuits.result import Circuit
from knowmat.core.baseline import blurred
from knowmat.core.classes import marked_index, named_class
from knowmat.core.errors import InvalidInput, KnowmatError, warn
from knowmat.core.sample import Sample
from knowmat.explain.question import Asked, network_of
from knowmat.explain.text import encoding_of
from knowmat.inputs import open_inputs
from knowmat.inputs.pairs import TextPair
from knowmat.models import LoadedModel

_TEXT_TASKS = ("causal", "seeing", "masked", "text", "seq2seq")
_FEWEST_TO_SPLIT, _MOST_HELD_OUT = 10, 60


@dataclass(frozen=True)
class Pair:
    """As `circuit` takes each one. Messages call it `place`."""

    clean: Any
    corrupt: Any
    target: int | None = None
    against: int | None = None
    at: int = -1
    place: str = ""


def of_texts(model: LoadedModel, rows: Sequence[TextPair], chat: bool) -> list[Pair]:
    if model.task not in _TEXT_TASKS:
        raise InvalidInput(
            f"A table holds texts, and {model.name} is no language model or classifier of texts. "
            "For images, give two folders."
        )
    found = []
    for row in rows:
        try:
            found.append(replace(_of_text(model, row, chat), place=row.place))
        except KnowmatError as error:
            raise type(error)(f"{row.place}: {error}") from None
    return found


def image_pairs(clean: Path, corrupt: Path | None) -> list[tuple[Sample, Sample | None]]:
    """By their names, whatever their formats. Without `corrupt`, each image is alone."""
    ours = _by_name(clean)
    if corrupt is None:
        return [(sample, None) for sample in ours.values()]
    theirs = _by_name(corrupt)
    if len(theirs) == 1 and corrupt.is_file():
        theirs = dict.fromkeys(ours, *theirs.values())
    if alone := sorted(ours.keys() ^ theirs.keys()):
        has, lacks = (clean, corrupt) if alone[0] in ours else (corrupt, clean)
        raise InvalidInput(
            f"{has} has {alone[0]!r}, and {lacks} has no image of that name. Give the two images "
            "of each pair one name."
        )
    return [(ours[name], theirs[name]) for name in ours]


def of_images(
    model: LoadedModel,
    samples: Sequence[tuple[Sample, Sample | None]],
    target: str | None,
    against: str | None,
) -> list[Pair]:
    """An image that is alone is set against its blurred copy."""
    own, rival = (
        None if n is None else named_class(n, model.class_names) for n in (target, against)
    )
    found = []
    for clean, corrupt in samples:
        x = model.prepare(clean).x
        other = blurred(x) if corrupt is None else model.prepare(corrupt).x
        if x.shape != other.shape:
            raise InvalidInput(f"The two images named {clean.name!r} differ in size. Give --size.")
        if x.equal(other):
            raise InvalidInput(f"The two images named {clean.name!r} are the same. Change one.")
        found.append(Pair(x, other, own, rival, place=clean.name))
    return found


def split(items: Sequence[Any], count: int | None, held_out: int | None) -> tuple[list[Any], int]:
    """The pairs to use, drawn from the whole file, and how many of the last are held out."""
    if held_out is None:
        held_out = min(len(items) // 5, _MOST_HELD_OUT) if len(items) >= _FEWEST_TO_SPLIT else 0
    if held_out >= len(items):
        raise InvalidInput(
            f"There are {len(items)} pairs, so --test must be fewer, to leave some to score."
        )
    scored = min(count or len(items), len(items) - held_out)
    return random.Random(0).sample(list(items), scored + held_out), held_out


def tested_circuit(
    model: LoadedModel, pairs: Sequence[Pair], held_out: int, **options: Any
) -> Circuit:
    """With its curve, on the last `held_out` pairs or else on all. `options` go to `circuit`."""
    function = network_of(model) if model.tokenizer is not None else model.module
    scored = len(pairs) - held_out
    with _placed(pairs[:scored]):
        found = circuit(function, **_arguments(pairs[:scored]), **options)
    found.model = model.name
    try:
        with _placed(pairs[scored:] or pairs):
            found.faithfulness(**(_arguments(pairs[scored:]) if held_out else {}))
    except KnowmatError as error:  # The scores are still worth having.
        warn(f"No real run has tested this circuit. {error}")
    return found


@contextmanager
def _placed(pairs: Sequence[Pair]) -> Iterator[None]:
    """An error in this block names a pair by its line or its file, and not by its number."""
    try:
        yield
    except KnowmatError as error:
        place = lambda found: f"{found[1]} ({pairs[int(found[2])].place})"  # noqa: E731
        error.args = (re.sub(r"\b([Pp]air) (\d+)", place, str(error)),)
        raise


def _arguments(pairs: Sequence[Pair]) -> dict[str, Any]:
    columns = {name: [getattr(pair, name) for pair in pairs] for name in vars(pairs[0])}
    del columns["place"]
    return {name: None if column[0] is None else column for name, column in columns.items()}


def _of_text(model: LoadedModel, row: TextPair, chat: bool) -> Pair:
    network, asked = network_of(model), Asked(chat=chat)
    encodings = (encoding_of(model, text, "A text", asked) for text in (row.clean, row.corrupt))
    clean, corrupt = ({key: t.to(network.device) for key, t in own.items()} for own in encodings)
    ours, theirs = clean["input_ids"][0], corrupt["input_ids"][0]
    if len(ours) != len(theirs):
        raise InvalidInput(
            f"clean has {len(ours)} tokens and corrupt has {len(theirs)}. Each position is patched "
            "from the same one, so reword one until they are equally long."
        )
    if ours.equal(theirs):
        raise InvalidInput("clean and corrupt are the same. Change one, or delete the row.")
    starts_text = chat or model.task == "seq2seq"
    answers = (
        _answer(model, own, "" if starts_text else row.clean) for own in (row.target, row.against)
    )
    pair = Pair(clean, corrupt, next(answers), next(answers))
    if pair.target is not None and pair.target == pair.against:
        raise InvalidInput("target and against are the same. Change one, or delete the row.")
    if model.task == "seq2seq":
        start = network.generation_config.decoder_start_token_id
        first = {"decoder_input_ids": torch.tensor([[start]], device=network.device)}
        return replace(pair, clean=clean | first, corrupt=corrupt | first)
    if model.task != "masked":
        return pair
    mask, token = model.tokenizer.mask_token, model.tokenizer.mask_token_id
    if (ours == token).sum() != 1 or not (ours == token).equal(theirs == token):
        raise InvalidInput(
            f"{model.name} fills in a word. Write {mask} once in each text, at one place."
        )
    return replace(pair, at=int((ours == token).nonzero()))


def _answer(model: LoadedModel, text: str | None, prompt: str) -> int | None:
    """Spreadsheets drop the space before a word, so a word after a word gets it back."""
    if text is None:
        return None
    if model.task == "text" or marked_index(text.strip()) is not None:
        return named_class(text.strip(), model.class_names)
    if text[0].isalpha() and re.search(r"[\w,.;:!?)\]]$", prompt):
        spaced = model.tokenizer.encode(f" {text}", add_special_tokens=False)
        text = f" {text}" if len(spaced) == 1 or text.isascii() else text
    return named_class(text, model.class_names)


def _by_name(path: Path) -> dict[str, Sample]:
    samples = open_inputs([path])
    found = {re.sub(r"\.\w+$", "", sample.name): sample for sample in samples}
    if len(found) < len(samples):
        raise InvalidInput(
            f"{path} has two images whose names differ only in their endings. Rename one."
        )
    return found

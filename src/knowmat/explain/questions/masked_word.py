"""The word that fills a text's mask."""

from knowmat.core.errors import InvalidInput
from knowmat.core.records import Readout
from knowmat.core.sample import Sample
from knowmat.explain.question import Asked, Kind, Question, position_among, vocabulary_at
from knowmat.explain.text import Text
from knowmat.models import LoadedModel


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    text, mask = Text(model, sample, asked), model.tokenizer.mask_token
    masks = [n for n, token in enumerate(text.ids) if token == model.tokenizer.mask_token_id]
    if asked.at is None and not masks:
        raise InvalidInput(f"{model.name} fills in a word. Write {mask} where the word should be.")
    position = masks[0] if asked.at is None else position_among(text.tokens, asked.at)
    readout = Readout(centred=asked.against is None, note=f"at token {position}")
    return text.question(vocabulary_at(position, asked), model.class_names, readout)


KIND = Kind(ask, "masked", options={"at", "context"})

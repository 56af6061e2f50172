"""The tag of one token."""

import torch

from knowmat.core.classes import named_class
from knowmat.core.records import Readout
from knowmat.core.sample import Sample
from knowmat.explain.question import Asked, Kind, Question, output_of, position_among
from knowmat.explain.text import Text
from knowmat.models import LoadedModel


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """By default at the token that is most surely the target, or else most surely not "O"."""
    text, names = Text(model, sample, asked), model.class_names
    if asked.at is None:
        sureness = output_of(text.network, text.inputs).logits[0].log_softmax(1).cpu()
        tags = [n for n, name in enumerate(names) if name != "O"]
        if asked.target is not None:
            tags = [named_class(asked.target, names) % len(names)]
        special = torch.tensor([i in model.tokenizer.all_special_ids for i in text.ids])
        position = int(sureness[:, tags].amax(1).masked_fill(special, -torch.inf).argmax())
    else:
        position = position_among(text.tokens, asked.at)
    note = f"at token {position}, “{text.tokens[position].strip()}”"
    return text.question(lambda output: output.logits[:, position], names, Readout(note=note))


KIND = Kind(ask, "tagging", options={"at"})

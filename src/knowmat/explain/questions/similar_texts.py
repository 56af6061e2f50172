"""Why an embedding model finds two texts close."""

from typing import Any

from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.sample import Sample
from knowmat.explain.question import Asked, Cosine, Kind, Question, about, network_of, text_of
from knowmat.models import LoadedModel
from knowmat.models.tokens import encoded, spelled


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    if not isinstance(asked.context, str) or not asked.context.strip():
        raise InvalidInput(
            f"{model.name} compares two texts. Give the second with --context (context= in Python)."
        )
    embedder: Any = model.module
    network, inputs = network_of(model), {}
    for key, text in (
        ("first_input_ids", text_of(model, sample)),
        ("second_input_ids", asked.context),
    ):
        name = f"The {key.partition('_')[0]} text"
        text = (embedder.opening + text).strip()
        text = text.lower() if embedder.is_lower_case else text
        inputs[key] = encoded(model.tokenizer, network, [text], name)["input_ids"].to(
            network.device
        )
        if embedder.longest and inputs[key].numel() > embedder.longest:
            raise TooLarge(
                f"{name} has {inputs[key].numel():,} tokens, and {model.name} reads only the first "
                f"{embedder.longest:,}. Shorten it."
            )
    parts: Any = {
        k: {"labels": tuple(spelled(model.tokenizer, ids[0].tolist()))} for k, ids in inputs.items()
    }
    return Question(Cosine(embedder), inputs, Cosine.NAMES, about(sample), parts)


KIND = Kind(ask, "text embedding", options={"context"})

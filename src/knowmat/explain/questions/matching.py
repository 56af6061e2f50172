"""Which of several prompts fits an image, in CLIP and its like."""

from typing import Any

from torch import Tensor

from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.lengths import position_limit
from knowmat.core.sample import Sample
from knowmat.explain.pictures import pixel_values
from knowmat.explain.question import Asked, Kind, Question, Scores, about, network_of
from knowmat.models import LoadedModel

_MOST_PROMPTS = 1000


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """The prompts are the classes, and only the image has columns."""
    prompts = [asked.prompts] if isinstance(asked.prompts, str) else list(asked.prompts or ())
    if not prompts or not all(isinstance(text, str) and text.strip() for text in prompts):
        raise InvalidInput(
            f"{model.name} scores an image against texts. Give each with --prompt, or a list as "
            "prompts= in Python."
        )
    module: Any = model.module
    network, tokenizer = network_of(model), module.processor.tokenizer
    limit = position_limit(network)
    if len(prompts) > _MOST_PROMPTS:
        raise TooLarge(f"There are {len(prompts):,} prompts, and the limit is {_MOST_PROMPTS:,}.")
    if long := [text for text in prompts if len(tokenizer(text, verbose=False).input_ids) > limit]:
        raise TooLarge(f"The prompt {long[0][:40]!r} has more than {limit} tokens. Shorten it.")
    # SigLIP reads a text's last position, and was trained with texts of full length.
    is_siglip = network.config.model_type.startswith("siglip")
    padding = {"padding": "max_length", "max_length": limit} if is_siglip else {"padding": True}
    texts = module.processor(text=prompts, return_tensors="pt", **padding).to(network.device)

    def read(output: Any) -> Tensor:
        return output.logits_per_image

    inputs = {"pixel_values": pixel_values(model, sample)}
    return Question(Scores(network, read, fixed=texts), inputs, prompts, about(sample))


KIND = Kind(ask, "matching", options={"prompts"})

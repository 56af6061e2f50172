"""What a vision-language model says of a text, of an image, or of both."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.lengths import position_limit
from knowmat.core.records import About, Columns
from knowmat.core.sample import Sample
from knowmat.explain.generation import Written, continued, room_for
from knowmat.explain.pictures import Patches, as_pillow, image_sample
from knowmat.explain.prompt import prompt_among
from knowmat.explain.question import Asked, Kind, Question, network_of
from knowmat.explain.questions import continuation
from knowmat.explain.text import with_context
from knowmat.models import LoadedModel
from knowmat.models.tokens import MAX_TOKENS, encoded


def ask(model: LoadedModel, sample: Sample, asked: Asked) -> Question:
    """The input is the text, or an image that has none."""
    module: Any = model.module
    network, processor, data = network_of(model), module.processor, sample.read().data
    captions = network.config.model_type == "blip"  # It has no place for an image among the tokens.
    if isinstance(data, str) and asked.image is None:
        if captions:
            raise InvalidInput(f"{model.name} needs an image. Give it with --image (image=).")
        return continuation.ask(model, sample, asked)
    if not isinstance(data, str) and asked.image is not None:
        raise InvalidInput("There are two images. Give the text as the input, and one image.")
    if not hasattr(processor, "image_processor"):
        raise InvalidInput("An image needs the model's whole processor. Pass processor=.")
    image = as_pillow(sample if asked.image is None else image_sample(asked.image))
    text = with_context(data if isinstance(data, str) else "", asked)
    if text:
        encoded(model.tokenizer, network, [text], sample.name)  # It refuses one that is too long.
    inputs = (
        _captioned(processor, network, text, image)
        if captions
        else _processed(model, processor, text, image, asked)
    )
    ids = inputs.pop("input_ids")[0].tolist()
    if len(ids) > (limit := min(MAX_TOKENS, position_limit(network)) - room_for(asked)):
        raise TooLarge(
            f"With its image the prompt has {len(ids):,} tokens, and there is room for {limit:,}. "
            "Use a smaller image, or a shorter text."
        )
    patches, pixels = Patches.of(inputs, processor), model.to_device(inputs.pop("pixel_values"))
    inputs.pop("attention_mask", None)
    written = Written(
        "input_ids",
        ids,
        len(ids),
        {"pixel_values": pixels if patches is None else patches.joined(pixels)},
        {},
        prompt=prompt_among(model.tokenizer, ids, text, start=asked.context) if text else None,
        fixed={key: tensor.to(network.device) for key, tensor in inputs.items()},
        converted={} if patches is None else {"pixel_values": patches.cut},
    )
    question = continued(model, sample, asked, written, "" if asked.chat else text)
    return replace(question, about=question.about | _shown_with(processor.image_processor))


def _processed(
    model: LoadedModel, processor: Any, text: str, image: Any, asked: Asked
) -> dict[str, Tensor]:
    """The image comes before the text, unless that has the mark for it."""
    if asked.chat:
        if not getattr(processor, "chat_template", None):
            raise InvalidInput(f"{model.name} has no chat template. Leave out --chat.")
        content = [{"type": "image"}, *([{"type": "text", "text": text}] if text else [])]
        turn = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    elif (mark := getattr(processor, "boi_token", None) or processor.image_token) not in text:
        ends = [getattr(processor, f"vision_{end}_token", "") for end in ("start", "end")]
        text = mark.join(ends) + text
    start = model.tokenizer.bos_token
    options = {"add_special_tokens": False} if start and text.startswith(start) else {}
    return dict(processor(text=[text], images=[image], return_tensors="pt", **options))


def _captioned(processor: Any, network: Any, text: str, image: Any) -> dict[str, Tensor]:
    """As BLIP's own `generate` starts."""
    ids = [network.config.text_config.bos_token_id, *processor.tokenizer(text).input_ids[1:-1]]
    pixels = processor(images=image, return_tensors="pt")["pixel_values"]
    return {"input_ids": torch.tensor([ids]), "pixel_values": pixels}


def _shown_with(images: Any) -> About:
    """How to undo the normalisation, for the picture under a map."""
    if not getattr(images, "do_normalize", False):
        return About()
    return About(
        Columns(preprocessing={"mean": list(images.image_mean), "std": list(images.image_std)})
    )


KIND = Kind(ask, "seeing", options={*continuation.KIND.options, "image"})

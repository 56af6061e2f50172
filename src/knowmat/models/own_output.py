"""A Hugging Face model's own output, to which every shortcut of knowmat's is held."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from knowmat.core.outputs import logits_of
from knowmat.models.hf_tasks import HEARING, WRITING

_MOST_TOKENS = 64  # A long text's logits at every position would take gigabytes.


def example_picture() -> Image.Image:
    ramp = Image.linear_gradient("L")
    bands = [ramp, ramp.rotate(90), Image.radial_gradient("L")]
    return Image.merge("RGB", bands).resize((480, 320))


def example_inputs(task: str, processor: Any) -> dict[str, Tensor]:
    """A small input for a model of this task. The main one comes first."""
    if task in ("image", "image embedding"):
        images = getattr(processor, "image_processor", processor)
        return {"pixel_values": images(example_picture(), return_tensors="pt")["pixel_values"]}
    if task in HEARING:
        extractor = getattr(processor, "feature_extractor", processor)
        rate, key = extractor.sampling_rate, extractor.model_input_names[0]
        wave = np.random.default_rng(0).uniform(-0.5, 0.5, rate).astype(np.float32)
        inputs = {key: extractor(wave, sampling_rate=rate, return_tensors="pt")[key]}
    else:
        tokenizer = getattr(processor, "tokenizer", processor)
        word = tokenizer.special_tokens_map.get("mask_token") if task == "masked" else None
        encoding = tokenizer(f"A {word or 'short'} test.", return_tensors="pt")
        inputs = {"input_ids": encoding["input_ids"], **encoding}
    return inputs | ({"decoder_input_ids": torch.arange(3)[None]} if task in WRITING else {})


@torch.no_grad()
def own_logits(model: nn.Module, inputs: Mapping[str, Tensor], **options: Any) -> Tensor:
    """From a plain call. A model in training mode keeps its mode and its running statistics."""
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(0))
    placed = {k: v.to(like if v.is_floating_point() else like.device) for k, v in inputs.items()}
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        return logits_of(model(**placed, **options))
    finally:
        for module in training:
            module.training = True


def agree(found: Tensor, own: Tensor, share: float = 1e-4) -> bool:
    """Equal but for rounding."""
    if found.shape != own.shape:
        return False
    share = max(share, 2 * torch.finfo(own.dtype).eps)
    found, own = (logits.float().nan_to_num(0, 0, 0) for logits in (found, own))
    return bool((found - own).norm() <= share * own.norm())


def harmless_options(network: Any, inputs: Mapping[str, Tensor], **options: Any) -> dict[str, Any]:
    """Options that save work, if the network takes them and they change none of its logits."""
    accepted = inspect.signature(getattr(network, "takes_options", network).forward).parameters
    options = {key: value for key, value in options.items() if key in accepted}
    if not options:
        return {}
    texts = {inputs[key].shape for key in ("input_ids", "decoder_input_ids") if key in inputs}
    texts = set() if "pixel_values" in inputs else texts  # Each place for the image must stay.
    short = {k: v[:, -_MOST_TOKENS:] if v.shape in texts else v for k, v in inputs.items()}
    own, found = own_logits(network, short), own_logits(network, short, **options)
    kept = slice(-options.get("logits_to_keep", 0), None)
    if own.ndim > 1:
        own, found = own[:, kept], found[:, kept]
    return options if agree(found, own) else {}

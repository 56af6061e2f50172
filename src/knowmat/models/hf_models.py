"""hf:NAME: Hugging Face image classifiers, causal language models and sequence classifiers."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.outputs import Wrapper
from knowmat.core.sample import Content
from knowmat.models.hf_weights import checkpoint_at
from knowmat.models.model import LoadedModel, Request
from knowmat.models.preprocessing import Fit, Preprocessing

_TASKS = {
    "ForImageClassification": "AutoModelForImageClassification",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
}


def load(request: Request) -> LoadedModel:
    """A model from the hub or a local folder, in float32. Code that comes with it is never run."""
    try:
        import transformers
    except ImportError:
        raise KnowmatError(
            f'{request.name} needs transformers. In a clone of knowmat, run: pip install ".[hf]"'
        ) from None
    name = request.name.removeprefix("hf:")
    source = request.path(name) if name and os.path.isdir(request.path(name)) else name
    checkpoint = checkpoint_at(source)
    config, architecture = checkpoint.config, checkpoint.architecture
    task = next((task for ending, task in _TASKS.items() if ending in architecture), None)
    if task is None:
        raise InvalidInput(
            f"hf:{name} is a {architecture}; hf: takes image classifiers, causal language models "
            "and sequence classifiers. Wrap any other in a file.py:factory, or use knowmat.matrix."
        )
    network = checkpoint.network(getattr(transformers, task), request.pretrained)
    labels = tuple(str(label) for _, label in sorted(config.id2label.items()))
    if "Image" in task:
        source = checkpoint.holder_of("preprocessor_config.json")
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        if len(labels) >= 1000:  # ImageNet's labels list synonyms: "tabby, tabby cat".
            labels = tuple(label.partition(",")[0] for label in labels)
        preprocessing = _preprocessing(processor)
        _check_processor(processor, preprocessing)
        return LoadedModel(request.name, _ImageClassifier(network), preprocessing, labels)
    source = checkpoint.holder_of("tokenizer_config.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    kind = (
        _EncoderDecoderClassifier
        if hasattr(network, "classification_head") and config.is_encoder_decoder
        else _TextModel
    )
    module = kind(network, causal="Causal" in task, max_tokens=tokenizer.model_max_length)
    _check_embeddings(request.name, module, tokenizer("A short test.")["input_ids"])
    names = _Vocabulary(tokenizer) if module.causal else labels
    return LoadedModel(request.name, module, class_names=names, tokenizer=tokenizer)


class _ImageClassifier(Wrapper):
    def __init__(self, wrapped: nn.Module) -> None:
        super().__init__()
        self.wrapped = wrapped

    def forward(self, x: Tensor) -> Tensor:
        return self.wrapped(pixel_values=x).logits


class _TextModel(Wrapper):
    """From input embeddings, (N, tokens, width), to the labels' or the next token's logits."""

    def __init__(self, wrapped: Any, causal: bool, max_tokens: int) -> None:
        super().__init__()
        self.wrapped, self.causal = wrapped, causal
        positions = getattr(wrapped.config, "max_position_embeddings", None) or -1
        self.max_tokens = min(max_tokens, positions) if positions > 0 else max_tokens
        accepted = inspect.signature(wrapped.forward).parameters
        options = {"use_cache": False, "logits_to_keep": 1}
        self.options = {key: value for key, value in options.items() if key in accepted}

    def forward(self, embeddings: Tensor) -> Tensor:
        logits = self.wrapped(inputs_embeds=embeddings, **self.options).logits
        return logits[:, -1] if self.causal else logits

    @torch.no_grad()
    def embed(self, ids: list[int]) -> Tensor:
        return self.wrapped.get_input_embeddings()(torch.tensor([ids], device=self.wrapped.device))

    @staticmethod
    def spell(tokenizer: Any, ids: list[int]) -> list[str]:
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


class _EncoderDecoderClassifier(_TextModel):
    """BART's and T5's classifiers, which take only token ids.

    Their decoder reads the text too, one position later, and the head reads its last position.
    """

    def forward(self, embeddings: Tensor) -> Tensor:
        start = self.embed([self.wrapped.config.decoder_start_token_id])
        shifted = torch.cat([start.expand(len(embeddings), -1, -1), embeddings[:, :-1]], 1)
        hidden = self.wrapped.base_model(
            inputs_embeds=embeddings, decoder_inputs_embeds=shifted, use_cache=False
        )[0]
        return self.wrapped.classification_head(hidden[:, -1])


class _Vocabulary(Sequence[str]):
    """A language model's class names, decoded when asked for."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._length = tokenizer, len(tokenizer)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._tokenizer.decode([range(self._length)[index]])


@torch.no_grad()
def _check_embeddings(name: str, module: _TextModel, ids: list[int]) -> None:
    """Some models scale or add to their embeddings only when they are given token ids."""
    expected = module.wrapped(input_ids=torch.tensor([ids])).logits
    expected = expected[:, -1] if module.causal else expected
    if (module(module.embed(ids)) - expected).norm() > 1e-3 * expected.norm():
        raise InvalidInput(
            f"{name} gives other logits from its input embeddings than from token ids. Call "
            "knowmat.matrix with a function that takes the embeddings as the model expects them."
        )


def _preprocessing(processor: Any) -> Preprocessing:
    size, crop = (
        {key: side for key, side in dict(sides or {}).items() if side}
        for sides in (processor.size, getattr(processor, "crop_size", None))
    )
    cropped = getattr(processor, "do_center_crop", False) and "height" in crop
    final = (crop["height"], crop["width"]) if cropped else None
    fit: Fit = "cover"
    if "height" in size:
        fit, resize = "squash", (size["height"], size["width"])
    else:
        resize = (size["shortest_edge"],) * 2
        if share := getattr(processor, "crop_pct", None):  # ConvNeXt's and ResNet's processor.
            final = final or resize
            if resize[0] < 384:
                resize = (int(resize[0] / share),) * 2
            else:
                fit = "squash"
    normalises = getattr(processor, "do_normalize", False)
    return Preprocessing(
        size=final or resize,
        resize=resize,
        fit=fit,
        interpolation=Image.Resampling(int(processor.resample)).name.lower(),
        crop_rounding="down",
        channels=3,
        mean=_floats(processor.image_mean if normalises else 0),
        std=_floats(processor.image_std if normalises else 1),
    )


def _floats(values: Any) -> tuple[float, ...]:
    return tuple(map(float, values)) if isinstance(values, Sequence) else (float(values),)


def _check_processor(processor: Any, preprocessing: Preprocessing) -> None:
    """Processors are code, and some do more than their settings say."""
    ramp = Image.linear_gradient("L")
    bands = [ramp, ramp.rotate(90), Image.radial_gradient("L")]
    picture = Image.merge("RGB", bands).resize((480, 320))
    theirs = processor(picture, return_tensors="pt")["pixel_values"]
    ours = preprocessing.pixels(Content(picture))
    if theirs.shape != ours.shape or (preprocessing.denormalise(theirs) - ours).abs().mean() > 4e-3:
        raise InvalidInput(
            f"{type(processor).__name__} does more than resize, crop and normalise. Apply it "
            "yourself and call knowmat.matrix on the result."
        )

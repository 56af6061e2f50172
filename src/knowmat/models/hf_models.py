"""hf:NAME: Hugging Face models for images, texts and speech."""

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
from knowmat.models.hf_tasks import AUTO_CLASSES, HEARING, task_of
from knowmat.models.hf_weights import checkpoint_at
from knowmat.models.model import LoadedModel, Request
from knowmat.models.preprocessing import Fit, Preprocessing
from knowmat.models.tokens import Vocabulary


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
    task = task_of(architecture, config)
    if task is None:
        raise InvalidInput(
            f"hf:{name} is a {architecture}; hf: takes classifiers, language models, "
            "question-answering models and speech recognisers. Wrap any other in a "
            "file.py:factory, or use knowmat.matrix."
        )
    network = checkpoint.network(getattr(transformers, AUTO_CLASSES[task]), request.pretrained)
    auto, file = "AutoTokenizer", "tokenizer_config.json"
    if task == "image" or task in HEARING:
        own = {"image": "AutoImageProcessor", "sound": "AutoFeatureExtractor"}
        auto, file = own.get(task, "AutoProcessor"), "preprocessor_config.json"
    processor = getattr(transformers, auto).from_pretrained(
        checkpoint.holder_of(file), trust_remote_code=False
    )
    model = _loaded(request.name, network, task, processor)
    if isinstance(model.module, _TextModel):
        _check_embeddings(request.name, model.module, processor("A short test.")["input_ids"])
    return model


def with_processor(model: Any, processor: Any) -> LoadedModel:
    """The caller's own Hugging Face model, with its tokenizer or processor."""
    for inner in model.modules() if isinstance(model, nn.Module) else ():  # PEFT wraps it.
        for kind in type(inner).__mro__:
            is_theirs = kind.__module__.startswith("transformers")
            if (
                is_theirs
                and hasattr(inner, "config")
                and (task := task_of(kind.__name__, inner.config))
            ):
                return _loaded(type(inner).__name__, inner, task, processor)
    raise InvalidInput(
        f"A tokenizer or processor goes with a Hugging Face model that has a task's head, and "
        f"{type(model).__name__} is none. Pass its inputs as tensors, with labels= for the tokens."
    )


def _loaded(name: str, network: Any, task: str, processor: Any) -> LoadedModel:
    labels = tuple(str(label) for _, label in sorted(network.config.id2label.items()))
    if task == "image":
        processor = getattr(processor, "image_processor", processor)
        if len(labels) >= 1000:  # ImageNet's labels list synonyms: "tabby, tabby cat".
            labels = tuple(label.partition(",")[0] for label in labels)
        preprocessing = _preprocessing(processor)
        _check_processor(processor, preprocessing)
        return LoadedModel(name, _ImageClassifier(network), preprocessing, labels, task=task)
    tokenizer = None if task == "sound" else getattr(processor, "tokenizer", processor)
    module: nn.Module = _Network(network)
    if task in ("text", "causal"):
        has_decoder = hasattr(network, "classification_head") and network.config.is_encoder_decoder
        module = (_EncoderDecoderClassifier if has_decoder else _TextModel)(
            network, task == "causal"
        )
    has_labels = task in ("text", "tagging", "span", "sound")
    return LoadedModel(
        name,
        module,
        class_names=labels if has_labels else Vocabulary(tokenizer),
        tokenizer=tokenizer,
        task=task,
        processor=processor if task in HEARING else None,
    )


class _Network(Wrapper):
    def __init__(self, wrapped: nn.Module) -> None:
        super().__init__()
        self.wrapped = wrapped


class _ImageClassifier(_Network):
    def forward(self, x: Tensor) -> Tensor:
        return self.wrapped(pixel_values=x).logits


class _TextModel(_Network):
    """From input embeddings, (N, tokens, width), to the labels' or the next token's logits."""

    def __init__(self, wrapped: Any, causal: bool) -> None:
        super().__init__(wrapped)
        self.causal = causal
        accepted = inspect.signature(wrapped.forward).parameters
        options = {"use_cache": False, "logits_to_keep": 1}
        self.options = {key: value for key, value in options.items() if key in accepted}

    def forward(self, embeddings: Tensor) -> Tensor:
        logits = self.wrapped(inputs_embeds=embeddings, **self.options).logits
        return logits[:, -1] if self.causal else logits

    @torch.no_grad()
    def embed(self, ids: list[int]) -> Tensor:
        return self.wrapped.get_input_embeddings()(torch.tensor([ids], device=self.wrapped.device))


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

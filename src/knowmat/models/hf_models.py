"""hf:NAME: Hugging Face models for images, texts and speech."""

import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from knowmat.core.class_names import configured_names
from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.tokens import Vocabulary
from knowmat.models.hf_adapters import checkpoint_at
from knowmat.models.hf_embedding import ImageEmbedder, TextEmbedder
from knowmat.models.hf_images import preprocessing_of
from knowmat.models.hf_modules import Around, WithProcessor, module_for
from knowmat.models.hf_tasks import AUTO_CLASSES, HEARING
from knowmat.models.hf_wrapped import Wrapped, examined, is_peft, standard_task
from knowmat.models.model import LoadedModel, Request
from knowmat.models.own_output import example_inputs

_OF_IMAGES, _OF_BOTH = ("image", "image embedding"), ("seeing", "matching")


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
    if (task := checkpoint.task) is None:
        raise InvalidInput(
            f"hf:{name} is a {checkpoint.architecture}; hf: takes classifiers, language models, "
            "question-answering models, speech recognisers, vision-language models and embedding "
            "models. Wrap any other in a "
            "file.py:factory, or use knowmat.matrix."
        )
    auto, file = "AutoTokenizer", "tokenizer_config.json"
    if task in (*_OF_IMAGES, *_OF_BOTH, *HEARING):
        own = dict.fromkeys(_OF_IMAGES, "AutoImageProcessor") | {"sound": "AutoFeatureExtractor"}
        auto, file = own.get(task, "AutoProcessor"), "preprocessor_config.json"
    processor = getattr(transformers, auto).from_pretrained(
        checkpoint.holder_of(file), trust_remote_code=False
    )
    kind, example = getattr(transformers, AUTO_CLASSES[task]), example_inputs(task, processor)
    if task == "text embedding" and "Encoder" in checkpoint.architecture:
        kind = transformers.AutoModelForTextEncoding  # T5's, without its decoder.
    if request.pretrained:
        network = checkpoint.pretrained(kind, example)
    else:
        network = checkpoint.untrained(kind)
    if task == "text embedding":
        embedder = TextEmbedder(network, checkpoint.source)
        return LoadedModel(request.name, embedder, tokenizer=processor, task=task)
    if task == "image embedding":
        return LoadedModel(
            request.name, ImageEmbedder(network), preprocessing_of(processor), task=task
        )
    return _loaded(request.name, module_for(network, task, example), task, processor)


def with_processor(model: Any, processor: Any) -> LoadedModel:
    """The caller's own model, with its tokenizer or processor. Nothing around it is left out."""
    if not isinstance(model, nn.Module):
        raise InvalidInput(
            f"A tokenizer or processor goes with an nn.Module, not a {type(model).__name__}. Put "
            "the call in a module, or pass its inputs as tensors, with labels= for the tokens."
        )
    model = _without_accelerators(model)
    inner = model.get_base_model() if is_peft(model) else model
    if task := standard_task(inner):
        is_plain = inner is model and model.config.return_dict
        network = model if is_plain else Wrapped(model, inner.main_input_name)
        return _loaded(type(inner).__name__, module_for(network, task), task, processor)
    network, task, names = examined(model, processor)
    return _loaded(type(inner).__name__, module_for(network, task), task, processor, names)


def _without_accelerators(model: Any) -> Any:
    """What torch.compile and data parallelism put around a model computes nothing of its own."""
    if type(model) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
        return _without_accelerators(model.module)
    return _without_accelerators(model._orig_mod) if "_orig_mod" in model._modules else model


def _loaded(
    name: str, module: Around, task: str, processor: Any, names: Sequence[str] | None = None
) -> LoadedModel:
    if task in _OF_BOTH:
        module = WithProcessor(module.network, processor)
    if task == "matching":
        if not hasattr(processor, "image_processor"):
            raise InvalidInput(f"{name} needs its whole processor. Pass processor=.")
        return LoadedModel(name, module, preprocessing_of(processor), task=task)
    tokenizer = None if task in ("image", "sound") else getattr(processor, "tokenizer", processor)
    if names is None:
        has_labels = task in ("image", "text", "tagging", "span", "sound")
        names = configured_names(module.network.config) if has_labels else Vocabulary(tokenizer)
    if task == "image":
        if len(names) >= 1000:  # ImageNet's labels list synonyms: "tabby, tabby cat".
            names = tuple(label.partition(",")[0] for label in names)
        return LoadedModel(name, module, preprocessing_of(processor), names, task=task)
    return LoadedModel(
        name,
        module,
        class_names=names,
        tokenizer=tokenizer,
        task=task,
        processor=processor if task in HEARING else None,
    )

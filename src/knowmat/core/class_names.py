"""The names that a model itself gives to its outputs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from knowmat.core.classes import marked_index
from knowmat.core.outputs import model_behind
from knowmat.core.tokens import Vocabulary


def class_names_of(model: Any, classes: Any = None) -> Sequence[str]:
    """From `class_names`, a Hugging Face configuration or timm's. Empty if there are none.

    A language model's tokenizer is read from the disk only if `classes` holds a name.
    """
    model = model_behind(model)
    if (names := getattr(model, "class_names", None)) is not None:
        return Vocabulary(names) if hasattr(names, "convert_ids_to_tokens") else _listed(names)
    if _has_name(classes) and (tokens := _saved_tokens(model)):
        return tokens
    if type(model).__module__.startswith("timm."):
        return timm_names(model)
    names = configured_names(getattr(model, "config", None))
    return () if names[:1] == ("LABEL_0",) else names


def _has_name(classes: Any) -> bool:
    items = classes if isinstance(classes, list | tuple) else ()
    return any(marked_index(i) is None if isinstance(i, str) else _has_name(i) for i in items)


def _saved_tokens(model: Any) -> Sequence[str]:
    """Those of the tokenizer in the folder or hub repository that a language model came from."""
    if not getattr(model, "name_or_path", "") or model.get_output_embeddings() is None:
        return ()
    from transformers import AutoTokenizer

    with suppress(OSError, ValueError, TypeError, ImportError):
        options = {"local_files_only": True, "trust_remote_code": False}
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, **options)
        # A folder without a tokenizer's files gives one that has only its special tokens.
        if len(tokenizer) > 2 * len(tokenizer.added_tokens_decoder):
            return Vocabulary(tokenizer)
    return ()


def configured_names(config: Any) -> Sequence[str]:
    """The labels in a Hugging Face configuration."""
    names = getattr(config, "id2label", None)
    by_index = getattr(config, "label_names", None)
    if isinstance(by_index, Mapping) and _listed(names) == _listed(list(by_index)):
        return _listed(by_index)  # timm's dict, whose keys transformers took for the names.
    return _listed(names)


def timm_names(model: Any) -> Sequence[str]:
    from timm.data import infer_imagenet_subset

    published = getattr(model, "pretrained_cfg", {})
    if not published or published.get("num_classes") != getattr(model, "num_classes", None):
        return ()
    if names := published.get("label_names"):
        return _listed(names, model.num_classes)
    return imagenet_names(infer_imagenet_subset(model))


@cache
def imagenet_names(subset: str | None) -> Sequence[str]:
    from timm.data import ImageNetInfo

    described = ImageNetInfo(subset).label_descriptions() if subset else ()
    return tuple(text.partition(",")[0] for text in described)


def _listed(names: Any, count: int = 0) -> tuple[str, ...]:
    """From a list, a dict by index, which may have gaps, or a dict from name to index."""
    if isinstance(names, Mapping):
        if not all(str(key).isdecimal() for key in names):
            names = {index: name for name, index in names.items()}
        known = {int(key): name for key, name in names.items() if str(key).isdecimal()}
        count = max(count, max(known, default=-1) + 1)
        names = [known.get(index, f"class {index}") for index in range(count)]
    return tuple(map(str, names)) if isinstance(names, Iterable) else ()

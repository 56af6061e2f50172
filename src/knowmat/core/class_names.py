"""The names that a model itself gives to its outputs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any


def class_names_of(model: Any) -> Sequence[str]:
    """From `class_names`, a Hugging Face configuration or timm's. Empty if there are none."""
    if (names := getattr(model, "class_names", None)) is not None:
        return _listed(names)
    if type(model).__module__.startswith("timm."):
        return timm_names(model)
    names = configured_names(getattr(model, "config", None))
    return () if names[:1] == ("LABEL_0",) else names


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

"""The names that a model itself gives to its outputs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any


def class_names_of(model: Any) -> Sequence[str]:
    """From `class_names`, a Hugging Face configuration or timm's. Empty if there are none."""
    names = getattr(model, "class_names", None)
    if names is None:
        names = getattr(getattr(model, "config", None), "id2label", None)
        if isinstance(names, Mapping) and names.get(0) == "LABEL_0":
            return ()
    if names is None and type(model).__module__.startswith("timm."):
        names = _timm_names(model)
    if isinstance(names, Mapping):
        names = [names.get(i, names.get(str(i), f"class {i}")) for i in range(len(names))]
    return tuple(map(str, names)) if isinstance(names, Iterable) else ()


def _timm_names(model: Any) -> Sequence[str]:
    from timm.data import infer_imagenet_subset

    published = getattr(model, "pretrained_cfg", {})
    if published.get("num_classes") != getattr(model, "num_classes", None):
        return ()
    return published.get("label_names") or imagenet_names(infer_imagenet_subset(model))


@cache
def imagenet_names(subset: str | None) -> Sequence[str]:
    from timm.data import ImageNetInfo

    described = ImageNetInfo(subset).label_descriptions() if subset else ()
    return tuple(text.partition(",")[0] for text in described)

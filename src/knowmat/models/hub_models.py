"""Models from timm, torchvision and Hugging Face, with their own preprocessing and class names."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from knowmat.core.errors import InvalidInput, KnowmatError, warn
from knowmat.models.model import LoadedModel, ModelSpec
from knowmat.models.preprocessing import Preprocessing
from knowmat.models.weights import read_state


def load(spec: ModelSpec) -> LoadedModel:
    """The model as published. Its weights are not fetched where `spec` replaces them."""
    from knowmat.models.hf_models import load_hf

    hub, _, name = spec.name.partition(":")
    loader = {"timm": _timm, "torchvision": _torchvision, "hf": load_hf}[hub]
    try:
        return loader(spec, name, spec.weights is None and spec.untrained is None)
    except KnowmatError:
        raise
    except Exception as error:
        # Each library, and each HTTP client under it, has its own errors for one cause.
        reason = str(error).strip().partition("\n")[0][:300].rstrip(". ")
        raise InvalidInput(
            f"Cannot load {spec.name}: {type(error).__name__}: {reason}. Check the name and the "
            "network connection, or give a local copy (--weights FILE, or hf:FOLDER)."
        ) from error


def _timm(spec: ModelSpec, name: str, pretrained: bool) -> LoadedModel:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    if "/" in name and ":" not in name:
        name = name.removeprefix("timm/") if name.startswith("timm/") else f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())
    module: Any = timm.create_model(name, pretrained=pretrained)
    own = getattr(module, "pretrained_cfg", {})
    names = own.get("label_names") or ()
    if count := _saved_classes(spec, own.get("classifier"), module.num_classes):
        module, names = timm.create_model(name, num_classes=count), ()
    elif not names and (subset := infer_imagenet_subset(module)):
        names = [text.partition(",")[0] for text in ImageNetInfo(subset).label_descriptions()]
    config = resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    preprocessing = Preprocessing(
        (height, width),
        (int(height / config["crop_pct"]), int(width / config["crop_pct"])),
        {"squash": "squash", "border": "contain"}.get(config["crop_mode"], "cover"),  # type: ignore[arg-type]
        config["interpolation"],
        channels=channels,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )
    return LoadedModel(spec.name, module, preprocessing, tuple(names))


def _torchvision(spec: ModelSpec, name: str, pretrained: bool) -> LoadedModel:
    from torch import nn
    from torchvision import models

    name, _, version = name.partition(".")
    if name not in (known := models.list_models(models)):
        raise _unknown("torchvision", name, known)
    versions = models.get_model_weights(name).__members__
    if (version := version.upper() or "DEFAULT") not in versions:
        raise InvalidInput(f"{name} has no weights {version}. Choose among {', '.join(versions)}.")
    weights = versions[version]
    names = weights.meta["categories"]
    if pretrained:
        module = models.get_model(name, weights=weights)
    else:
        options = _inception_options(spec) if name in ("googlenet", "inception_v3") else {}
        module = models.get_model(name, **options)
        head = [k for k, m in module.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]
        if count := _saved_classes(spec, head, len(names)):
            module, names = models.get_model(name, num_classes=count, **options), ()
    transform = weights.transforms()
    preprocessing = Preprocessing(
        (transform.crop_size[0], transform.crop_size[-1]),
        (transform.resize_size[0], transform.resize_size[-1]),
        interpolation=transform.interpolation.value,
        channels=3,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    return LoadedModel(spec.name, module, preprocessing, tuple(names))


def _inception_options(spec: ModelSpec) -> dict[str, bool]:
    """Build these two as torchvision does with its own weights, but without a slow random start."""
    options = {"init_weights": False, "transform_input": True}
    if spec.weights is not None:
        keys = read_state(spec.path(spec.weights))
        options["aux_logits"] = any(re.search(r"(^|\.)(aux1|AuxLogits)\.", key) for key in keys)
        warn(
            f"{spec.name} runs with transform_input=True, as torchvision's pretrained one does. A "
            "checkpoint does not record this. If yours was trained from scratch without it, build "
            "the model in a file and name that, as in net.py:build."
        )
    return options


def _saved_classes(spec: ModelSpec, head: object, usual: int) -> int | None:
    """The number of classes of a fine-tuned checkpoint, where it is not the usual one."""
    if spec.weights is not None and isinstance(head, str):
        for key, value in read_state(spec.path(spec.weights)).items():
            if f".{key}".endswith(f".{head}.weight") and len(value) != usual:
                return len(value)
    return None


def _unknown(hub: str, name: str, known: Iterable[str]) -> InvalidInput:
    close = difflib.get_close_matches(name.partition(".")[0], list(known))
    advice = f"Did you mean {' or '.join(close)}?" if close else f"See {hub}'s list_models()."
    return InvalidInput(f"{hub} has no image classifier named {name!r}. {advice}")

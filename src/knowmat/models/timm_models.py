"""timm:NAME: timm's classifiers, with their preprocessing and class names."""

from collections.abc import Mapping
from typing import Any

from knowmat.core.class_names import timm_names
from knowmat.models.model import LoadedModel, Request, unknown_name
from knowmat.models.preprocessing import Fit, Preprocessing
from knowmat.models.weights import tuned_classes

_FITS: dict[str, Fit] = {"squash": "squash", "border": "contain"}


def load(request: Request) -> LoadedModel:
    import timm
    from timm.data import resolve_model_data_config

    name = request.name.removeprefix("timm:")
    if "/" in name and ":" not in name:
        name = name.removeprefix("timm/") if name.startswith("timm/") else f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        raise unknown_name("timm", name, timm.list_models())
    module: Any = timm.create_model(name, pretrained=request.pretrained)
    own = getattr(module, "pretrained_cfg", {})
    names = timm_names(module)
    if count := tuned_classes(request.weights, own.get("classifier"), module.num_classes):
        module, names = timm.create_model(name, num_classes=count), ()
    preprocessing = preprocessing_of(resolve_model_data_config(module))
    return LoadedModel(request.name, module, preprocessing, names)


def preprocessing_of(config: Mapping[str, Any]) -> Preprocessing:
    """From timm's data configuration."""
    channels, height, width = config["input_size"]
    return Preprocessing(
        size=(height, width),
        resize=(int(height / config["crop_pct"]), int(width / config["crop_pct"])),
        fit=_FITS.get(config["crop_mode"], "cover"),
        interpolation=config["interpolation"],
        channels=channels,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )

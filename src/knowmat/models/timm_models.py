"""timm:NAME: timm's classifiers, with their preprocessing and class names."""

from typing import Any

from knowmat.core.class_names import imagenet_names
from knowmat.models.model import LoadedModel, Request, unknown_name
from knowmat.models.preprocessing import Fit, Preprocessing
from knowmat.models.weights import tuned_classes

_FITS: dict[str, Fit] = {"squash": "squash", "border": "contain"}


def load(request: Request) -> LoadedModel:
    import timm
    from timm.data import infer_imagenet_subset, resolve_model_data_config

    name = request.name.removeprefix("timm:")
    if "/" in name and ":" not in name:
        name = name.removeprefix("timm/") if name.startswith("timm/") else f"hf-hub:{name}"
    if ":" not in name and not timm.is_model(name):
        raise unknown_name("timm", name, timm.list_models())
    module: Any = timm.create_model(name, pretrained=request.pretrained)
    own = getattr(module, "pretrained_cfg", {})
    names = own.get("label_names") or ()
    if count := tuned_classes(request.weights, own.get("classifier"), module.num_classes):
        module, names = timm.create_model(name, num_classes=count), ()
    elif not names:
        names = imagenet_names(infer_imagenet_subset(module))
    config = resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    preprocessing = Preprocessing(
        size=(height, width),
        resize=(int(height / config["crop_pct"]), int(width / config["crop_pct"])),
        fit=_FITS.get(config["crop_mode"], "cover"),
        interpolation=config["interpolation"],
        channels=channels,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )
    return LoadedModel(request.name, module, preprocessing, tuple(names))

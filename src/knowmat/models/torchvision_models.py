"""torchvision:NAME[.WEIGHTS]: torchvision's classifiers, with their preprocessing and classes."""

import re

from torch import nn

from knowmat.core.errors import InvalidInput, warn
from knowmat.models.model import LoadedModel, Request, unknown_name
from knowmat.models.preprocessing import Preprocessing
from knowmat.models.weights import read_state, tuned_classes


def load(request: Request) -> LoadedModel:
    from torchvision import models

    name, _, version = request.name.removeprefix("torchvision:").partition(".")
    version = version.upper() or "DEFAULT"
    if name not in models.list_models(models):
        raise unknown_name("torchvision", name, models.list_models(models))
    versions = models.get_model_weights(name).__members__
    if version not in versions:
        raise InvalidInput(f"{name} has no weights {version}. Choose among {', '.join(versions)}.")
    weights = versions[version]
    names = weights.meta["categories"]
    if request.pretrained:
        module = models.get_model(name, weights=weights)
    else:
        options = _inception_options(request) if name in ("googlenet", "inception_v3") else {}
        module = models.get_model(name, **options)
        head = [k for k, m in module.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]
        if count := tuned_classes(request.weights, head, len(names)):
            module, names = models.get_model(name, num_classes=count, **options), ()
    transform = weights.transforms()
    preprocessing = Preprocessing(
        size=(transform.crop_size[0], transform.crop_size[-1]),
        resize=(transform.resize_size[0], transform.resize_size[-1]),
        interpolation=transform.interpolation.value,
        channels=3,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    return LoadedModel(request.name, module, preprocessing, tuple(names))


def _inception_options(request: Request) -> dict[str, bool]:
    """Build GoogLeNet and Inception as with their own weights, but with no slow random start."""
    options = {"init_weights": False, "transform_input": True}
    if request.weights is not None:
        keys = read_state(request.weights)
        options["aux_logits"] = any(re.search(r"(^|\.)(aux1|AuxLogits)\.", key) for key in keys)
        warn(
            f"{request.name} runs with transform_input=True, as torchvision's pretrained one does. "
            "A checkpoint does not record this. If yours was trained from scratch without it, "
            "build the model in a file and name that, as in net.py:build."
        )
    return options

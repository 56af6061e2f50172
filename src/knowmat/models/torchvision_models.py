"""torchvision:NAME[.WEIGHTS]: torchvision's classifiers, with their preprocessing and classes."""

import os
import re

from torch import nn

from knowmat.core.errors import InvalidInput
from knowmat.models.checkpoints import read_state
from knowmat.models.model import LoadedModel, Request, unknown_name
from knowmat.models.preprocessing import Preprocessing
from knowmat.models.weights import tuned_classes

_INCEPTIONS = ("googlenet", "inception_v3")
_TRANSFORM = {"transform_input=true": True, "transform_input=false": False}


def load(request: Request) -> LoadedModel:
    from torchvision import models

    name, _, option = request.name.removeprefix("torchvision:").partition(":")
    name, _, version = name.partition(".")
    version = version.upper() or "DEFAULT"
    if name not in models.list_models(models):
        raise unknown_name("torchvision", name, models.list_models(models))
    versions = models.get_model_weights(name).__members__
    if version not in versions:
        raise InvalidInput(f"{name} has no weights {version}. Choose among {', '.join(versions)}.")
    weights = versions[version]
    names = weights.meta["categories"]
    if option and (
        name not in _INCEPTIONS or option.lower() not in _TRANSFORM or not request.weights
    ):
        raise InvalidInput(
            f"{request.name} has an option that does not apply. The only one is "
            ":transform_input=true or false, for googlenet and inception_v3 with --weights."
        )
    if request.pretrained:
        module = models.get_model(name, weights=weights)
    else:
        options = _inception_options(request, option, weights.url) if name in _INCEPTIONS else {}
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


def _inception_options(request: Request, option: str, published: str) -> dict[str, bool]:
    """How to build GoogLeNet or Inception for these weights, with no slow random start."""
    options = {"init_weights": False, "transform_input": _TRANSFORM.get(option.lower(), True)}
    if request.weights is None:
        return options
    keys = read_state(request.weights).entries
    if not option and os.path.basename(request.weights) != os.path.basename(published):
        raise InvalidInput(
            f"A checkpoint does not record whether {request.name} rescales its input. If yours was "
            f"tuned from torchvision's weights, name {request.name}:transform_input=True. If it "
            f"was trained from scratch without that, name {request.name}:transform_input=False."
        )
    return options | {"aux_logits": any(re.search(r"(^|\.)(aux1|AuxLogits)\.", k) for k in keys)}

"""A Hugging Face image processor, as a `Preprocessing`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import Image

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Content
from knowmat.models import timm_models
from knowmat.models.own_output import example_picture
from knowmat.models.preprocessing import Fit, Preprocessing


def preprocessing_of(processor: Any) -> Preprocessing:
    processor = getattr(processor, "image_processor", processor)
    with suppress(AttributeError, KeyError):  # It lacks the usual settings.
        if hasattr(processor, "data_config"):  # That of a timm model inside transformers.
            preprocessing = timm_models.preprocessing_of(processor.data_config)
        else:
            preprocessing = _from_settings(processor)
        if _does_the_same(processor, preprocessing):
            return preprocessing
    raise InvalidInput(
        f"{type(processor).__name__} does more than resize, crop and normalise. Apply it yourself, "
        "and pass the result to knowmat.matrix or knowmat.explain with no processor."
    )


def _from_settings(processor: Any) -> Preprocessing:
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


def _does_the_same(processor: Any, preprocessing: Preprocessing) -> bool:
    """Processors are code, and some do more than their settings say."""
    picture = example_picture()
    theirs = processor(picture, return_tensors="pt")["pixel_values"]
    ours = preprocessing.pixels(Content(picture))
    if theirs.shape != ours.shape:
        return False
    return bool((preprocessing.denormalise(theirs) - ours).abs().mean() <= 4e-3)

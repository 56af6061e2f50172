"""Images that go to a model beside its main input."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL.Image import Image, fromarray
from torch import Tensor

from knowmat.core.errors import InvalidInput
from knowmat.core.sample import Sample
from knowmat.inputs import open_inputs
from knowmat.models import LoadedModel
from knowmat.models.preprocessing import Preprocessing


def image_sample(image: Any) -> Sample:
    """From a path, a Pillow image or an array."""
    samples = open_inputs(image if isinstance(image, str | os.PathLike) else [image])
    if len(samples) != 1:
        raise InvalidInput(f"image is one image, and {image} holds {len(samples):,}. Name one.")
    return samples[0]


def pixel_values(model: LoadedModel, sample: Sample) -> Tensor:
    own = model.preprocessing
    return model.to_device(own.normalise(own.pixels(sample.read(), sample.name)))


def as_pillow(sample: Sample) -> Image:
    """In RGB and at its own size, for a processor."""
    pixels = Preprocessing(channels=3).pixels(sample.read(), sample.name)
    return fromarray((255 * pixels[0].permute(1, 2, 0).numpy()).round().astype(np.uint8))


@dataclass(frozen=True)
class Patches:
    """Qwen's processors cut an image into a list of patches, each repeated in time.

    A heat map needs the image, so that is the input, and this cuts it.
    """

    down: int
    across: int
    side: int
    merged: int
    repeats: int

    @staticmethod
    def of(inputs: Mapping[str, Tensor], processor: Any) -> "Patches | None":
        if "image_grid_thw" not in inputs or inputs["pixel_values"].ndim != 2:
            return None
        own, (_, down, across) = processor.image_processor, inputs["image_grid_thw"][0].tolist()
        return Patches(down, across, own.patch_size, own.merge_size, own.temporal_patch_size)

    def cut(self, image: Tensor) -> Tensor:
        groups = self.down // self.merged, self.across // self.merged
        cells = image.reshape(
            -1, groups[0], self.merged, self.side, groups[1], self.merged, self.side
        )
        cells = cells.permute(1, 4, 2, 5, 0, 3, 6)[:, :, :, :, :, None]
        return cells.expand(*[-1] * 5, self.repeats, -1, -1).reshape(self.down * self.across, -1)

    def joined(self, patches: Tensor) -> Tensor:
        groups = self.down // self.merged, self.across // self.merged
        cells = patches.view(
            *groups, self.merged, self.merged, -1, self.repeats, self.side, self.side
        )
        image = cells[:, :, :, :, :, 0].permute(4, 0, 2, 5, 1, 3, 6)
        return image.reshape(1, -1, self.down * self.side, self.across * self.side)

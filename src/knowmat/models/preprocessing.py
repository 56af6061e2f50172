"""From a picture to a model's input, in two steps: to pixels in [0, 1], then normalisation."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from knowmat.core.errors import InvalidInput, TooLarge
from knowmat.core.sample import Content

MAX_INPUT_PIXELS = 4096 * 4096
Fit = Literal["cover", "contain", "squash"]


@dataclass(frozen=True)
class Preprocessing:
    """What a model expects of an image. The default takes any picture at its own size.

    Attributes:
        size: (height, width) of the final centre crop.
        resize: (height, width) that the picture is first scaled to, as `fit` says.
        fit: "cover" and "contain" keep the aspect ratio; "squash" does not.
        interpolation: the name of a Pillow filter.
        crop_rounding: where the centre falls between two pixels, libraries differ.
        channels: None takes files as RGB and arrays as they are.
    """

    size: tuple[int, int] | None = None
    resize: tuple[int, int] | None = None
    fit: Fit = "cover"
    interpolation: str = "bilinear"
    crop_rounding: Literal["even", "down"] = "even"
    channels: int | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def as_json(self) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}

    def pixels(self, content: Content, name: str = "The input") -> Tensor:
        """The resized and cropped image, (1, C, H, W), in [0, 1]."""
        data = content.data
        if isinstance(data, Image.Image):
            planes = self._scaled(data.convert("L") if self.channels == 1 else data, name)
        elif isinstance(data, Tensor) and content.pixels:
            planes = self._from_array(data, name, content.raw)
        else:
            raise InvalidInput(
                f"{name} is not an image. Give image files, or name an array's axes with --layout."
            )
        if self.channels not in (None, len(planes)):
            if len(planes) != 1:
                raise InvalidInput(
                    f"{name} has {len(planes)} channels and the model takes {self.channels}. "
                    "Check --layout, or state the model's input as --size CxHxW."
                )
            planes = planes.expand(self.channels, -1, -1)
        return self._cropped(planes).contiguous()[None]

    def normalise(self, pixels: Tensor) -> Tensor:
        """(pixels − mean) / std, for (N, C, H, W)."""
        return (pixels - _per_channel(self.mean, pixels)) / _per_channel(self.std, pixels)

    def denormalise(self, x: Tensor) -> Tensor:
        """The inverse of `normalise`."""
        return x * _per_channel(self.std, x) + _per_channel(self.mean, x)

    def without_preprocessing(self, data: Tensor, name: str, raw: bool) -> Tensor:
        """`data` as a batch of one, unless that would pass over steps that were asked for."""
        image = raw and data.ndim == 3 and self.channels in (None, len(data))
        if not image and (self.size or self._normalises):
            raise InvalidInput(
                f"{name} has shape {tuple(data.shape)}, and the model is set up for images. If it "
                "is one, name its axes with --layout. If not, drop --size, --mean and --std, and "
                "standardise it in the model."
            )
        return data[None]

    @property
    def _normalises(self) -> bool:
        return set(self.mean) != {0.0} or set(self.std) != {1.0}

    def _from_array(self, data: Tensor, name: str, any_scale: bool) -> Tensor:
        floats = data.is_floating_point()
        if floats and self._normalises and (data.min() < -1e-3 or data.max() > 1.001):
            raise InvalidInput(
                f"{name} has values from {float(data.min()):.3g} to {float(data.max()):.3g}, but "
                "float images are pixels in [0, 1]. Rescale it, or, if it is already normalised, "
                "pass --layout raw (layout='raw' in Python)."
            )
        if floats and not any_scale and _runs_to_255(data):
            raise InvalidInput(
                f"{name} has values up to {float(data.max()):.3g}, so it seems to run from 0 to "
                "255, but float images are pixels in [0, 1]. Divide it by 255, or, if the model "
                "takes it as it is, pass --layout raw (layout='raw' in Python)."
            )
        size = self._scaled_size(data.shape[1], data.shape[2], name)
        if size == data.shape[1:]:
            return data if floats else data / 255
        data = data.float() if floats else data
        planes = torch.cat([self._scaled(Image.fromarray(plane.numpy()), name) for plane in data])
        # Bicubic filters overshoot, and only 8-bit pictures are clipped by Pillow.
        return planes.clamp(min(0, float(data.min())), max(1, float(data.max())))

    def _scaled(self, image: Image.Image, name: str) -> Tensor:
        height, width = self._scaled_size(image.height, image.width, name)
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        planes = torch.from_numpy(np.array(image)).view(height, width, -1).permute(2, 0, 1)
        return planes if planes.is_floating_point() else planes / 255

    def _scaled_size(self, height: int, width: int, name: str) -> tuple[int, int]:
        size = height, width
        if self.resize is not None:
            down, across = size = self.resize
            if self.fit == "cover" and down == across:
                short = min(height, width)
                size = down * height // short, down * width // short
            elif self.fit != "squash":
                ratio = (min if self.fit == "cover" else max)(height / down, width / across)
                size = max(1, round(height / ratio)), max(1, round(width / ratio))
        if size[0] * size[1] > MAX_INPUT_PIXELS:
            raise TooLarge(
                f"{name} would be {size[0]:,} × {size[1]:,} on its way into the model; the limit "
                f"is {MAX_INPUT_PIXELS:,} pixels. Pass a smaller --size, or crop the picture."
            )
        return size

    def _cropped(self, planes: Tensor) -> Tensor:
        for axis, side in enumerate(self.size or (), 1):
            spare = planes.shape[axis] - side
            if spare >= 0:
                first = round(spare / 2) if self.crop_rounding == "even" else spare // 2
                planes = planes.narrow(axis, first, side)
                continue
            shape = list(planes.shape)
            shape[axis] = side
            # As timm pads: with the mean's colour around a whole picture, and otherwise with black.
            colour = [round(255 * v) / 255 for v in self.mean] if self.fit == "contain" else [0.0]
            border = _per_channel(tuple(colour), planes).expand(shape).clone()
            border.narrow(axis, -spare // 2, planes.shape[axis]).copy_(planes)
            planes = border
        return planes


def _runs_to_255(image: Tensor) -> bool:
    """However dark it is. Small fractions are something else: normalised pixels, or depths."""
    low, high = float(image.min()), float(image.max())
    if not 1.001 < high < 300 or low < -0.15 * high:  # Resizing overshoots a little.
        return False
    return high > 10 or (low >= 0 and bool((image == image.round()).all()))


def _per_channel(values: tuple[float, ...], image: Tensor) -> Tensor:
    if len(values) not in (1, image.shape[-3]):
        raise InvalidInput(
            f"The image has {image.shape[-3]} channels, but the mean and std are for "
            f"{len(values)}. Give --mean and --std one value, or one for each channel."
        )
    return torch.tensor(values, dtype=image.dtype, device=image.device).view(-1, 1, 1)


def resampled(wave: Tensor, rate: int, wanted: int) -> Tensor:
    """A sound, (samples,), at another sampling rate."""
    if rate == wanted:
        return wave
    from scipy.signal import resample_poly

    return torch.from_numpy(resample_poly(wave.numpy(), wanted, rate))

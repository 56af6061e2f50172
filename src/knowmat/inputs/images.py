"""Image files, read as a viewer shows them."""

import io
import re
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from knowmat.core.errors import InvalidInput, KnowmatError, TooLarge, warn
from knowmat.core.sample import Content, Sample, unreadable
from knowmat.inputs.reading import Reading

MAX_PIXELS = 150_000_000
DESCRIPTION = "images"
ITEM_TYPES = (Image.Image,)
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".avif", ".bmp", ".gif", ".tif"}
    | {".tiff", ".mpo", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga", ".heic", ".heif"}
)


def from_file(path: Path, name: str, reading: Reading) -> list[Sample]:
    _refuse_raw(reading.layout, str(path))
    return [Sample(name, partial(read_image, path), file=path)]


def from_item(image: Image.Image, layout: str | None, place: str) -> Content:
    _refuse_raw(layout, place)
    try:
        doubts, viewed = _doubts(image), as_viewed(image)
    except InvalidInput as error:
        raise InvalidInput(f"{place} cannot be read: {error}") from None
    for doubt in doubts:
        warn(f"{place} {doubt}")
    return Content(viewed)


def _refuse_raw(layout: str | None, place: str) -> None:
    if layout == "raw":
        raise InvalidInput(
            f"--layout raw is for arrays, and {place} is a picture, which is always preprocessed. "
            "Drop the layout; --mean 0 --std 1 leaves pixels in [0, 1]."
        )


def read_image(path: Path) -> Content:
    """The first frame: upright, in RGB, with anything transparent laid over white."""
    try:
        # Pillow warns of odd metadata, and of sizes that are within our own limit.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            doubts, viewed = _doubts(image), as_viewed(image)
    except Image.DecompressionBombError:
        raise TooLarge(
            f"{path} has more than {MAX_PIXELS:,} pixels, the limit for one image. Scale it down."
        ) from None
    except Image.UnidentifiedImageError:
        raise InvalidInput(
            f"Cannot read {path}: it is empty, damaged or in a format that Pillow does not know. "
            "Convert it to PNG or JPEG, or leave it out."
        ) from None
    except KnowmatError as error:
        raise InvalidInput(f"Cannot read {path}: {error}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise unreadable(path, error) from None
    for doubt in doubts:
        warn(f"{path} {doubt}")
    return Content(viewed)


def _doubts(image: Image.Image) -> list[str]:
    """Why the picture that the model gets may not be the one that the user means."""
    doubts = []
    # A phone's JPEG (MPO) holds a preview or a depth map as its second frame.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        doubts.append(
            "has several pages or frames, and only the first is read. Save each in a file of its "
            "own, or all of them as one .npy array."
        )
    top = 0
    if image.mode.startswith("I"):
        top = int(np.asarray(image).max())
    elif re.search(r"RGB[AX]?;16", str(getattr(image, "tile", ""))):
        _scale_colour_key(image)  # It needs the tile, which reading the pixels discards.
        top = int(np.asarray(image)[..., :3].max()) << 8  # Pillow keeps the upper byte.
    dark = (
        f"has 65,535 as white, but its values fit in {top.bit_length()} bits, so it looks black or "
        "dark. Rescale it to 8 or 16 bits, or save it as a .npy array of floats in [0, 1]."
    )
    if 0 < top < 1 << 12:
        raise InvalidInput(f"the picture {dark}")
    if 0 < top < 1 << 14:
        doubts.append(dark)
    return doubts


def as_viewed(image: Image.Image) -> Image.Image:
    """An 8-bit RGB copy of any Pillow image."""
    _scale_colour_key(image)
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bit(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
    image = _rgb(image, profile)
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


def _scale_colour_key(image: Image.Image) -> None:
    """Pillow rescales a PNG's 2-, 4- and 16-bit samples to 8 bits, but not its transparent one."""
    key, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    if key is None or image.format != "PNG" or not tiles:
        return
    depth = tiles[0][3]
    top = {"L;2": 3, "L;4": 15}.get(depth)
    if top and key <= top:
        image.info["transparency"] = key * 255 // top
    elif depth == "RGB;16B" and max(key) > 255:
        image.info["transparency"] = tuple(value >> 8 for value in key)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise InvalidInput(
            f"its values run from {values.min():g} to {values.max():g}, not within 0 to {white}, "
            "so black and white are unknown. Rescale it, or save it as a .npy array."
        )
    grey = Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
    if (key := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray((values != key).astype(np.uint8) * 255))
    return grey


def _rgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """RGB values stay as they are, as in the pipelines that models are trained with."""
    if image.mode == "CMYK" and profile:
        # Viewers, too, ignore a profile that is damaged or for another colour space.
        with suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image.convert("RGB")

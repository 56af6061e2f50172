import base64
import io

import numpy as np
import pytest
from PIL import Image

import knowmat as km
from knowmat.inputs import images, open_inputs
from tests.browser import browser, page  # noqa: F401

# Gamma and RGB profiles are left out, as they are when models are trained.
ON_WHITE = """async (encoded) => {
  const bytes = Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0));
  const image = await createImageBitmap(new Blob([bytes]), {colorSpaceConversion: "none"});
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [image.width, image.height];
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, image.width, image.height);
  context.drawImage(image, 0, 0);
  return canvas.toDataURL().split(",")[1];
}"""


def read(path):
    return np.asarray(images.read_image(path).data).astype(int)


@pytest.mark.filterwarnings("ignore:.*several pages or frames")
def test_every_image_form_looks_as_it_does_in_a_browser(data, page):  # noqa: F811
    inputs = open_inputs(data / "image-forms")
    assert [path.name for path in inputs.skipped] == ["LICENSE"] * 3
    errors = {}
    for sample in inputs:
        # Browsers show no TIFF, and ignore a WebP's orientation. Each has an upright twin.
        twin = {"hopper.tif": "hopper.png", "hopper_orientation_6.webp": "hopper.png"}
        file = sample.file.with_name(twin.get(sample.file.name, sample.file.name))
        shown = page.evaluate(ON_WHITE, base64.b64encode(file.read_bytes()).decode())
        expected = np.asarray(Image.open(io.BytesIO(base64.b64decode(shown))).convert("RGB"))
        difference = np.abs(read(sample.file) - expected)
        if file != sample.file:
            errors[sample.name] = difference.mean() / 6  # The twins are compressed apart.
        else:
            errors[sample.name] = difference.max() if file.suffix == ".png" else difference.mean()
    assert len(errors) > 50
    assert {name: error for name, error in errors.items() if error > 1} == {}


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_sixteen_bit_grey_keeps_its_shades(tmp_path, suffix):
    shades = np.arange(256).reshape(16, 16)
    Image.fromarray((shades * 257).astype(np.uint16)).save(path := tmp_path / f"a{suffix}")
    assert (read(path) == shades[..., None]).all()


def test_alpha_is_laid_over_white(tmp_path):
    Image.new("RGBA", (2, 2), (255, 0, 0, 51)).save(tmp_path / "a.png")
    assert (read(tmp_path / "a.png") == [255, 204, 204]).all()


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif"])
def test_exif_orientation_is_applied_once(tmp_path, suffix):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(path := tmp_path / f"a{suffix}", exif=exif)
    assert np.abs(read(path) - upright).mean() < 3


def test_a_float_image_with_no_known_white_is_refused(tmp_path):
    Image.fromarray(np.full((4, 4), 900, np.float32)).save(tmp_path / "depth.tif")
    with pytest.raises(km.InvalidInput, match=r"depth\.tif.*900"):
        read(tmp_path / "depth.tif")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".gif", ".bmp", ".tif"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.6])
def test_a_truncated_image_is_named(tmp_path, suffix, kept):
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / f"cut{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(km.InvalidInput, match=f"cut{suffix}"):
        read(path)


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 13000 12000 255\n")
    with pytest.raises(km.TooLarge, match=r"huge\.pgm.*150,000,000"):
        read(tmp_path / "huge.pgm")


@pytest.mark.parametrize(
    ("name", "dtype", "top", "bits"),
    [("i32.tif", "int32", 255, 8), ("12.tif", "uint16", 4080, 12), ("mask.png", "uint16", 1, 1)],
)
def test_a_picture_that_fills_few_of_its_bits_is_refused(tmp_path, name, dtype, top, bits):
    Image.fromarray(np.linspace(0, top, 64).astype(dtype).reshape(8, 8)).save(tmp_path / name)
    with pytest.raises(km.InvalidInput, match=f"{name}.* fit in {bits} bits.* Rescale"):
        read(tmp_path / name)


def test_a_picture_that_may_only_be_dark_warns(tmp_path):
    Image.fromarray(np.full((2, 2), 257 * 50, "uint16")).save(tmp_path / "dusk.png")
    with pytest.warns(RuntimeWarning, match="fit in 14 bits"):
        assert (read(tmp_path / "dusk.png") == 50).all()


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png"])
def test_pages_after_the_first_warn(tmp_path, suffix):
    first, *others = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue", "white"))
    first.save(path := tmp_path / f"multi{suffix}", save_all=True, append_images=others)
    with pytest.warns(RuntimeWarning, match="multi.* only the first is read. Save each"):
        assert (read(path) == [255, 0, 0]).all()

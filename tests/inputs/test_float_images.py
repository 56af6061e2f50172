"""Float images on a scale from 0 to 255 do not reach a model that takes pixels in [0, 1]."""

import pytest
import torch

from knowmat import InvalidInput
from knowmat.core.sample import at_any_scale
from knowmat.inputs import open_inputs
from knowmat.models import ModelSpec
from knowmat.models.preprocessing import Preprocessing

RAMP = torch.linspace(0, 1, 48).view(1, 3, 4, 4)


@pytest.fixture
def prepare(tmp_path):
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Flatten()")
    model = ModelSpec.parse(f"{tmp_path / 'net.py'}:net").load()
    return lambda image, **options: model.prepare(open_inputs(image, **options)[0]).x


@pytest.mark.parametrize(
    "image",
    [255 * RAMP, 90 * RAMP, 12 * RAMP, (2 * RAMP).round(), (5 * RAMP).round(), 265 * RAMP - 4],
)
def test_bright_or_dark_it_is_refused_unless_it_is_raw(prepare, image):
    with pytest.raises(InvalidInput, match=r"from 0 to 255.* --layout raw"):
        prepare(image)
    assert torch.equal(prepare(image, layout="raw"), image)


@pytest.mark.parametrize("image", [RAMP, 1.1 * RAMP, 8 * RAMP - 4, 2 * RAMP + 0.6, 5 * RAMP])
def test_pixels_depths_and_normalised_images_pass(prepare, image):
    assert torch.equal(prepare(image), image)


def test_folders_of_format_1_take_any_scale_under_the_same_digest():
    [sample] = samples = open_inputs(90 * RAMP)
    [stored] = at_any_scale(samples)
    assert torch.equal(Preprocessing().pixels(stored.read()), 90 * RAMP)
    assert stored.digest() == sample.digest()

"""Grids, boxes and offsets, which are frozen when they follow the input."""

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

import knowmat as km
from tests.support import autograd_matrix, relative
from tests.trace.oracles import check, constant

BOXES = torch.tensor(
    [[0, 0.3, 0.5, 4.2, 5.0], [1, -1.0, 2.0, 9.0, 3.5], [1, 9, 9, 12, 12]]
).double()
IMAGE = 2, 4, 6, 7


@pytest.mark.parametrize("pool", [ops.roi_align, ops.roi_pool, ops.ps_roi_align])
def test_regions(pool):
    check(lambda z: pool(z, BOXES, 2), shape=IMAGE)


def test_position_sensitive_pooling_at_the_edge_of_the_image():
    """Autograd is wrong there. The map is linear, so each pixel alone gives its column."""

    def model(z):
        return ops.ps_roi_pool(z[0], BOXES, 2).flatten()

    x = constant(1, *IMAGE)
    columns = torch.stack([model(pixel.view_as(x)) for pixel in x.flatten().diag()], 1)
    assert relative(km.matrix(model, x).dense()[:, :-1], columns) < 1e-12


@pytest.mark.parametrize("rule", ["chord", "tangent"])
@pytest.mark.parametrize("pool", [ops.roi_align, ops.roi_pool])
def test_boxes_that_follow_the_input_are_frozen(pool, rule):
    def model(z):
        return pool(z[0], BOXES + F.pad(z[0, 0, 0, :3, :4].sigmoid(), (1, 0)), 2)

    x = constant(1, *IMAGE)
    M = km.matrix(model, x, rule=rule)
    assert relative(M.dense(), autograd_matrix(model, x)) < 1e-10
    assert M.is_germ == (pool is ops.roi_pool)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_grid_that_follows_the_input(mode, padding):
    def sample(z, hold=lambda grid: grid):
        return F.grid_sample(z, hold(z[:, 0, :3, :2, None] * constant(2)), mode, padding, False)

    check(sample, lambda z: sample(z, torch.detach), IMAGE)


def test_a_grid_over_a_constant_image_takes_its_tangent():
    def model(grid):
        return F.grid_sample(constant(1, 2, 3, 4, 5), grid, align_corners=True)

    x = constant(1, 2, 2, 2, 3) / 2
    with pytest.warns(RuntimeWarning, match="grid_sampler_3d"):
        assert relative(km.matrix(model, x).dense(), autograd_matrix(model, x)) < 1e-10


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_deformable_convolution(masked, groups):
    weight, bias = constant(2, 4 // groups, 3, 2), constant(2)
    geometry = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}

    def deform(z, hold=lambda z: z):
        offsets = F.conv2d(hold(z), constant(18 * groups, 4, 3, 2) / 3, **geometry)
        mask = offsets[:, 12 * groups :].sigmoid() if masked else None
        return ops.deform_conv2d(z, offsets[:, : 12 * groups], weight, bias, mask=mask, **geometry)

    check(deform, lambda z: deform(z, torch.detach), IMAGE)

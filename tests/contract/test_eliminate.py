import math

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.contract import eliminate
from tests.contract.test_live import RandomGraph
from tests.support import autograd_matrix, randomised, relative

SMALL = {"num_classes": 150}
MODELS = {
    "vit": lambda: timm.create_model("test_vit", img_size=32, patch_size=8, depth=2, **SMALL),
    "convnext": lambda: timm.create_model("test_convnext", **SMALL),
    "swin": lambda: timm.models.SwinTransformer(
        32, 4, embed_dim=24, depths=(2, 1), num_heads=(1, 2), window_size=4, **SMALL
    ),
}


def eliminating(call):
    """The result, and for each region that was multiplied out, how many groups of rows met it."""
    groups, run = [], eliminate.run

    def counting(schedule, *arguments):
        groups.extend(
            math.ceil(schedule.rows / leg.group) for leg in schedule.legs for _ in leg.regions
        )
        return run(schedule, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eliminate, "LEAST_WORK", 0)
        patch.setattr(eliminate, "run", counting)
        return call(), groups


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rule", ["chord", "tangent"])
def test_rows_are_those_of_the_plain_order(name, rule):
    model, x = randomised(MODELS[name]()).double(), torch.randn(1, 3, 32, 32).double()
    M = km.matrix(model, x, rule=rule)
    found, groups = eliminating(M.dense)
    rows = [0, 77, 149]
    assert groups
    expected = autograd_matrix(model, x, rows) if rule == "tangent" else M.rows(rows)
    assert relative(found[rows], expected) < 1e-11


def test_rows_that_do_not_fit_go_in_several_groups():
    layers = nn.Conv1d(1, 4, 3), Wide(4, 1, nn.GELU, True), nn.Flatten(), nn.Linear(2400, 400)
    model, x = randomised(nn.Sequential(*layers)).double(), torch.randn(1, 1, 602).double()
    found, groups = eliminating(km.matrix(model, x, rule="tangent", max_memory=4e6).dense)
    assert max(groups) > 1
    assert relative(found[[0, 200, 399]], autograd_matrix(model, x, [0, 200, 399])) < 1e-11


def test_a_batch():
    layers = nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 4), nn.Flatten(), nn.Linear(80, 60)
    model, batch = randomised(nn.Sequential(*layers)).double(), torch.randn(3, 20, 4).double()
    found, groups = eliminating(lambda: km.matrices(model, batch, rule="tangent"))
    assert groups
    assert relative(found[1], autograd_matrix(model, batch[1:2])) < 1e-12


class Wide(nn.Module):
    """Acts on each position alone, along one axis of three."""

    def __init__(self, size, axis, activation, skips):
        super().__init__()
        self.axis, self.skips = axis, skips
        self.layers = nn.Sequential(nn.Linear(size, 32), activation(), nn.Linear(32, size))

    def forward(self, h):
        out = self.layers(h.movedim(self.axis, -1)).movedim(-1, self.axis)
        return h + out if self.skips else out


@given(
    st.tuples(*[st.integers(2, 5)] * 3),
    st.lists(
        st.tuples(st.integers(1, 3), st.sampled_from([nn.GELU, nn.Tanh]), st.booleans()),
        min_size=1,
        max_size=4,
    ),
)
def test_random_chains_of_wide_layers(shape, blocks):
    torch.manual_seed(0)
    layers = [Wide(shape[axis - 1], axis, *rest) for axis, *rest in blocks]
    head = nn.Flatten(), nn.Linear(math.prod(shape), 60)
    model, x = randomised(nn.Sequential(*layers, *head)).double(), torch.randn(1, *shape).double()
    found, groups = eliminating(km.matrix(model, x, rule="tangent").dense)
    assert groups
    assert relative(found[[0, 59]], autograd_matrix(model, x, [0, 59])) < 1e-11


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_dropping_dead_channels_and_unread_columns_changes_no_row(seed):
    """These graphs have no wide layer to multiply out."""
    torch.manual_seed(seed)
    model = randomised(RandomGraph(seed, 40), seed=seed).double()
    x = torch.randn(model.shape).double()
    found, _ = eliminating(km.matrix(model, x, rule="tangent").dense)
    assert relative(found[[0, 39]], autograd_matrix(model, x, [0, 39])) < 1e-11

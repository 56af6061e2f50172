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
    """The result, and how many regions were multiplied out for it."""
    counts, run = [], eliminate.run

    def counting(schedule, *arguments):
        counts.append(sum(len(leg.regions) for leg in schedule.legs))
        return run(schedule, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eliminate, "LEAST_WORK", 0)
        patch.setattr(eliminate, "run", counting)
        return call(), sum(counts)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rule", ["chord", "tangent"])
@pytest.mark.parametrize("max_memory", [None, 30e6])
def test_rows_are_those_of_the_plain_order(name, rule, max_memory):
    model, x = randomised(MODELS[name]()).double(), torch.randn(1, 3, 32, 32).double()
    M = km.matrix(model, x, rule=rule, max_memory=max_memory)
    found, regions = eliminating(M.dense)
    rows = [0, 77, 149]
    assert regions or max_memory
    expected = autograd_matrix(model, x, rows) if rule == "tangent" else M.rows(rows)
    assert relative(found[rows], expected) < 1e-11


def test_a_batch():
    layers = nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 4), nn.Flatten(), nn.Linear(80, 60)
    model, batch = randomised(nn.Sequential(*layers)).double(), torch.randn(3, 20, 4).double()
    found, regions = eliminating(lambda: km.matrices(model, batch, rule="tangent"))
    assert regions
    assert relative(found[1], autograd_matrix(model, batch[1:2])) < 1e-12


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_random_graphs(seed):
    torch.manual_seed(seed)
    model = randomised(RandomGraph(seed, 40), seed=seed).double()
    M = km.matrix(model, torch.randn(model.shape).double())
    assert relative(eliminating(M.dense)[0][[0, 39]], M.rows([0, 39])) < 1e-11

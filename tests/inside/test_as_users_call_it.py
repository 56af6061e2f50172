"""Masked language models, batches, tokenizers' outputs and Quantus."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.inside.models import Apply, by_hook, case, language_model
from tests.support import randomised

IDS = torch.tensor([[5, 6, 7, 8, 9, 3]])


@pytest.mark.parametrize("pads", [0, 2])
@pytest.mark.parametrize("kind", ["gpt_neo", "gpt2"])
def test_patching_through_masks_that_overflow(kind, pads):
    model, name = language_model(kind).float(), "transformer.h.0"
    mask = (torch.arange(6) >= pads).long()[None]
    clean, corrupt = ({"input_ids": ids, "attention_mask": mask} for ids in (IDS + 9, IDS))
    (there, _), (here, slope) = (
        by_hook(model, name, lambda x=x: model(**x).logits[0, -1, :1]) for x in (clean, corrupt)
    )
    found = km.patching(model, clean, corrupt, name, classes=[0], at=-1, rule="tangent")
    assert_close(found[name], slope * (there - here))
    M = km.matrix(model, corrupt, [0], "hybrid", at=-1)
    later = M.between(name).bias
    assert_close(M.through(name)[name].sum() + later, M.logits)
    assert_close(M.dense().sum(1), M.logits)


@pytest.mark.parametrize("factor", [1, 4])
def test_a_mask_that_overflows_by_a_sum_or_a_factor(factor):
    mask = torch.full((4, 4), torch.finfo(torch.float64).min, dtype=torch.float64).triu(1)
    attend = Apply(lambda h: ((h @ h.mT + mask) * factor + mask).softmax(-1) @ h)
    model = randomised(nn.Sequential(nn.Linear(3, 3), attend, nn.Linear(3, 1))).double()
    x = torch.randn(1, 4, 3).double()
    value, slope = by_hook(model, "1", lambda: model(x))
    assert_close(km.matrix(model, x, rule="tangent").through("1")["1"], value * slope)


@pytest.mark.parametrize("more", [{}, {"attention_mask": torch.ones_like(IDS)}])
def test_between_token_ids_and_a_query(more):
    model, name = language_model("llama"), "model.layers.1.self_attn.q_proj"
    inputs = {"input_ids": IDS} | more
    value, _ = by_hook(model, name, lambda: model(**inputs).logits.sum())
    M = km.matrix(model, inputs, [1], at=-1)
    for start in (None, "model.layers.0"):
        part = M.between(start, name, classes=[5, 90])
        assert_close(part.dense().sum(1), value.flatten()[[5, 90]])


def test_patching_a_batch():
    model, clean, corrupt = case("residual")[0], *torch.randn(2, 3, 3, 16, 12).double()
    for donor in (clean, clean[:1]):
        there = by_hook(model, "stem", lambda x=donor: model(x).sum())[0]
        here, slope = by_hook(model, "stem", lambda: model(corrupt).sum(0))
        found = km.patching(model, donor, corrupt, "stem", rule="hybrid")
        assert_close(found["stem"], slope * (there - here))
    with pytest.raises(km.InvalidInput, match="2 samples and corrupt has 3"):
        km.patching(model, clean[:2], corrupt, "stem")


def test_faithfulness_on_a_tokenizers_output():
    model, ids = language_model("gpt2"), torch.cat([IDS, 0 * IDS], 1)
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    heat = km.matrix(model, inputs, [4], at=-1).heatmap()
    top = heat[0, :6].topk(2).indices
    expected = model(IDS.index_fill(1, top, 1)).logits[0, -1].softmax(0)[4].item()
    for given, own in ((inputs, heat), (inputs, heat[0, :6].tolist()), (IDS, heat[0, :6])):
        found = km.faithfulness(model, given, own, 4, baseline=1, at=-1)
        assert found.removed == pytest.approx(expected)
    with pytest.raises(km.InvalidInput, match="at=-1"):
        km.faithfulness(model, inputs, heat, 4, baseline=1)


def test_faithfulness_scores_one_of_several_inputs():
    layer, (a, b) = nn.Linear(5, 3).double(), torch.randn(2, 1, 5).double()

    def model(a, b):
        return layer(a + b.tanh())

    maps = km.matrix(model, (a, b), [2]).heatmap()
    with pytest.raises(km.InvalidInput, match=r"hold=\[1\]"):
        km.faithfulness(model, (a, b), maps, 2)
    expected = km.faithfulness(lambda b: model(a, b), b, maps[1], 2)
    assert_close(km.faithfulness(model, (a, b), maps, 2, hold=[0]).deletion, expected.deletion)


@pytest.mark.parametrize("heatmap", [False, True])
def test_quantus_takes_an_attribution_as_it_is(heatmap):
    quantus = pytest.importorskip("quantus")
    layers = [nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)]
    model = randomised(nn.Sequential(*layers))
    x, y = np.random.default_rng(0).normal(size=(3, 3, 8, 8)).astype("float32"), np.arange(3)
    method = km.Attribution(model, heatmap=heatmap)
    metric = quantus.MaxSensitivity(nr_samples=2, lower_bound=0.01, disable_warnings=True)
    scores = metric(model=model, x_batch=x, y_batch=y, explain_func=method, device="cpu")
    assert all(0 < score < 0.5 for score in scores)
    other = randomised(copy.deepcopy(model), seed=1)
    expected = km.Attribution(other, heatmap=heatmap).attribute(torch.tensor(x), y)
    assert_close(method(model=other, inputs=x.astype("float64"), targets=y), expected.numpy())

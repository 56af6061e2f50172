import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import knowmat as km
from knowmat.causal.faithfulness import Trial
from tests.inside.models import Residual, case
from tests.support import randomised

EXACT = {"rtol": 1e-10, "atol": 1e-12}


@pytest.fixture
def image():
    return randomised(Residual(), (3, 28, 42)).double(), torch.randn(1, 3, 28, 42).double()


def curves(result):
    return torch.stack([result.deletion, result.insertion])


def test_the_curves_are_those_of_masking_by_hand(image):
    model, x = image
    heat = torch.randn(28, 42).double()
    order = F.avg_pool2d(heat[None], (2, 3)).flatten().argsort(descending=True)
    result = km.faithfulness(model, x, heat, 3)
    for step in range(11):
        count = round(19.6 * step)
        top = torch.zeros(196).index_fill(0, order[:count], 1).view(14, 14).kron(torch.ones(2, 3))
        removed, kept = model(torch.cat([x * (1 - top), x * top])).softmax(1)[:, 3].detach()
        assert_close(curves(result)[:, step], torch.stack([removed, kept]), **EXACT)
        assert result.fractions[step] == count / 196
        if step == 3:
            found = result.removed, result.kept, result.score
            assert found == pytest.approx(
                torch.stack([removed, kept, kept - removed]).tolist(), abs=1e-12
            )
    trial = Trial(model, x, 3, (2, 3))
    scores = trial.scores(torch.stack([trial.ranks(heat), trial.random_ranks]))
    assert scores.tolist() == pytest.approx([result.score, result.random.score], abs=1e-12)


def test_every_form_of_one_map_gives_one_result(image):
    model, x = image
    coarse = torch.randn(1, 1, 7, 7).double()
    heat = F.interpolate(coarse, (14, 14), mode="bilinear")[0, 0]
    heat += 1e-5 * torch.rand(14, 14)
    full = heat.kron(torch.ones(2, 3))
    noise = torch.randn(28, 42)
    channels = torch.stack([full + noise, -noise, 0 * noise])
    expected = curves(km.faithfulness(model, x, full, 1))
    forms = [heat, heat.tolist(), full[None], channels, channels[None].requires_grad_()]
    forms += [channels.permute(1, 2, 0).numpy(), np.flip(full.flip(0).numpy(), 0), 1e-60 * full]
    for form in forms:
        assert_close(curves(km.faithfulness(model, x, form, torch.tensor([1]))), expected, **EXACT)
    last = km.faithfulness(
        lambda x: model(x.permute(0, 3, 1, 2)), x.permute(0, 2, 3, 1), channels, 1
    )
    assert_close(curves(last), expected, **EXACT)
    enlarged = F.interpolate(coarse, (28, 42), mode="bilinear")
    means = F.avg_pool2d(enlarged, (2, 3))
    assert_close(means, F.interpolate(coarse, (14, 14), mode="bilinear"), **EXACT)
    assert_close(*(curves(km.faithfulness(model, x, form, 1)) for form in (coarse, enlarged)))


def test_the_control_is_seeded_and_is_what_a_flat_map_scores(image):
    model, x = image
    state = torch.get_rng_state()
    flat = km.faithfulness(model, x, np.full((28, 42), 0.1), 0, seed=4)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(curves(flat), curves(flat.random)) and flat.random.random is None
    same, other = (km.faithfulness(model, x, x, 0, seed=seed).random for seed in (4, 5))
    assert_close(curves(same), curves(flat), **EXACT)
    assert other.score != same.score


@given(st.integers(2, 40), st.integers(0, 1000))
def test_no_map_of_a_linear_model_beats_its_contributions(columns, seed):
    torch.manual_seed(seed)
    model, x = nn.Linear(columns, 1).double(), torch.randn(columns).double()
    best = km.faithfulness(model, x, km.matrix(model, x).heatmap(), 0)
    assert (best.insertion >= best.random.insertion - 1e-12).all()
    assert (best.deletion <= best.random.deletion + 1e-12).all()
    assert_close(best.insertion[[0, -1]], torch.cat([model.bias, model(x)]).sigmoid().detach())


def test_tokens_and_time_are_told_apart_by_the_graph():
    text, _ = case("transformer")
    sound = nn.Sequential(nn.Conv1d(6, 4, 3), nn.Flatten(), nn.Linear(16, 5)).double()
    x, heat = torch.randn(2, 1, 6, 6).double()
    for model, channel in ((text, 2), (sound, 1)):
        sums = heat.sum(channel, keepdim=True)
        top = sums >= sums.flatten().topk(2).values[-1]
        expected = model(x * top).softmax(1)[0, 2].item()
        for form in (heat, sums.flatten()):
            assert km.faithfulness(model, x, form, 2).kept == pytest.approx(expected, abs=1e-12)
    by_feature = km.faithfulness(text, x, heat, 2, axes=[-1])
    assert by_feature.kept == pytest.approx(text(x * top).softmax(1)[0, 2].item(), abs=1e-12)


def test_a_long_waveform_goes_in_stretches():
    x, heat = torch.ones(1, 1960), torch.arange(1960)
    result = km.faithfulness(lambda x: x.sum(1, keepdim=True) / 1000, x, heat, 0)
    assert result.kept == pytest.approx(torch.tensor(0.59).sigmoid().item())


def test_token_ids_take_a_baseline():
    model = nn.Sequential(nn.Embedding(9, 3), nn.Flatten(), nn.Linear(12, 2)).double()
    ids, heat = torch.tensor([[1, 2, 3, 4]]), [0, 0, 1, 0]
    with pytest.raises(km.InvalidInput, match="mask_token_id"):
        km.faithfulness(model, ids, heat, 1)
    expected = model(torch.tensor([[1, 2, 8, 4]])).softmax(1)[0, 1].item()
    assert km.faithfulness(model, ids, heat, 1, baseline=8).removed == pytest.approx(expected)


def test_passes_are_batched_where_the_model_allows(image):
    model, x = image
    sizes = []

    def counting(x):
        sizes.append(len(x))
        return model(x)

    expected = curves(km.faithfulness(counting, x, x, 0, batch_size=16))
    assert max(sizes) == 16 and len(sizes) < 8
    # One takes no batch, one mixes its samples, and one cannot be recorded.
    for other in (
        lambda x: model(x.view(1, 3, 28, 42)),
        lambda x: model(x + x.mean(0) - x[0]),
        lambda x: model(torch.from_numpy(x.numpy())),
    ):
        assert_close(curves(km.faithfulness(other, x, x, 0)), expected, **EXACT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heatmap": torch.ones(5, 28, 42)}, "one class's map"),
        ({"heatmap": torch.ones(26, 40)}, r"\(28, 42\)"),
        ({"heatmap": torch.ones(42, 28)}, "does not fit"),
        ({"heatmap": torch.full((7, 7), torch.nan)}, "NaN"),
        ({"heatmap": None}, "real numbers"),
        ({"heatmap": torch.ones(7, 7) * 1j}, "real numbers"),
        ({"target": 5}, "from 0 to 4"),
        ({"target": "cat"}, "whole number"),
        ({"baseline": torch.ones(5)}, "broadcasts"),
        ({"axes": [4]}, "from -4 to 3"),
        ({"axes": [0]}, "one position"),
        ({"batch_size": 0}, "batch_size"),
        ({"x": torch.ones(2, 3, 28, 42)}, "batch of 2"),
        ({"model": lambda x: x[:, 0], "axes": (2, 3)}, "Choose a position"),
        ({"model": lambda x: (x / x).mean((2, 3)), "axes": (2, 3)}, "baseline"),
    ],
)
def test_bad_input_is_refused(image, change, message):
    arguments = {"model": image[0], "x": image[1], "heatmap": torch.ones(7, 7), "target": 0}
    with pytest.raises(km.InvalidInput, match=message):
        km.faithfulness(**arguments | change)


def test_a_model_in_training_mode_is_refused_and_left_alone(image):
    model, x = image
    before = model.train().blocks[0].norm.running_mean.clone()
    with pytest.raises(km.TrainingMode):
        km.faithfulness(lambda x: model(x), x, x, 0)
    assert torch.equal(model.blocks[0].norm.running_mean, before)

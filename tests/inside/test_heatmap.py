import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.inside.models import Apply, case
from tests.support import maps_by_depth, randomised

EXACT = {"rtol": 1e-10, "atol": 1e-12}


def by_name(M):
    return {depth.name: depth for depth in maps_by_depth(M).maps}


def stated_total(maps):
    """Of the mean of maps of ℓ1 norm 1, each weighted by the square of its sum."""
    sums = torch.stack([m.flatten(1).sum(1) / m.flatten(1).abs().sum(1) for m in maps])
    return sums.pow(3).sum(0) / sums.square().sum(0)


def test_a_cnns_maps_are_its_cuts_summed_over_channels():
    M = km.matrix(*case("residual"))
    maps = by_name(M)
    assert list(maps) == ["input", "stem.1", "stem", "blocks.0", "blocks"]
    assert_close(maps["input"].cells, M.grouped("pixel")[:, :-1].view(5, 16, 12), **EXACT)
    for name in ("stem.1", "blocks.0", "blocks"):
        assert_close(maps[name].cells, M.through(name)[name].sum((1, 2)), **EXACT)
    assert maps["blocks"].centres[1].tolist() == [2, 6, 10]


def test_the_heat_map_is_the_stated_mean():
    model = nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(48, 3))
    M = km.matrix(randomised(model).double(), torch.randn(1, 3, 8, 6).double())
    maps = [units.sum((1, 2)) for units in M.through(":input", "1").values()]
    maps = [m / m.abs().sum((1, 2), keepdim=True) for m in maps]
    weights = [m.sum((1, 2), keepdim=True).square() for m in maps]
    maps[1] = F.interpolate(maps[1][None], scale_factor=2, mode="bilinear")[0] / 4
    expected = (weights[0] * maps[0] + weights[1] * maps[1]) / sum(weights)
    assert_close(M.heatmap(), expected, **EXACT)
    assert_close(M.heatmap([2, 0]), expected[[2, 0]], **EXACT)
    assert_close(M.heatmap("top1")[0], expected[M.logits.argmax()], **EXACT)


def test_positions_follow_the_graph_and_not_the_layout():
    model, x = case("residual")
    expected = km.matrix(model, x).heatmap()
    last = km.matrix(lambda x: model(x.permute(0, 3, 1, 2)), x.permute(0, 2, 3, 1).contiguous())
    assert_close(last.heatmap(), expected, **EXACT)
    assert_close(km.matrix(lambda x: model(x.flip(3)), x.flip(3)).heatmap(), expected.flip(2))


def test_tokens_keep_their_places_beside_attention():
    M = km.matrix(*case("transformer"))
    maps = maps_by_depth(M)
    assert maps.lengths == (7,) and maps.readout.flatten().tolist() == [6.5] * 5
    assert_close(by_name(M)["h.0"].cells, M.through("h.0")["h.0"].sum((1, 3)), **EXACT)
    # After the last attention only the token that is read matters, which says nothing.
    cells = [depth.cells for depth in maps.maps]
    assert cells[-1][:, -1].all() and not cells[-1][:, :-1].any()
    scaled = [m / m.abs().sum(1, keepdim=True) for m in cells]
    weights = [m[:, :-1].sum(1, keepdim=True).square() for m in scaled]
    expected = sum(w * m for w, m in zip(weights, scaled, strict=True)) / sum(weights)
    assert_close(M.heatmap(), expected, **EXACT)


def test_patches_cut_by_hand_and_a_class_token():
    token = torch.randn(1, 1, 6).double()
    model = nn.Sequential(
        Apply(lambda x: x.unfold(2, 4, 4).unfold(3, 4, 4).movedim(1, 3).reshape(1, 6, 48)),
        nn.Linear(48, 6),
        Apply(lambda h: torch.cat([token, h], 1)),
        nn.TransformerEncoderLayer(6, 2, 8, batch_first=True, norm_first=True),
        nn.TransformerEncoderLayer(6, 2, 8, batch_first=True, norm_first=True),
        Apply(lambda h: h[:, 0]),
    )
    M = km.matrix(randomised(model).double(), torch.randn(1, 3, 8, 12).double())
    depth, units = by_name(M)["3"], M.through("3")["3"].sum((1, 3))
    assert_close(depth.cells, units[:, 1:].view(6, 2, 3), **EXACT)
    assert_close(depth.unplaced, units[:, 0], **EXACT)
    assert M.heatmap().shape == (6, 8, 12)


@pytest.mark.parametrize(
    ("layers", "shape", "expected"),
    [
        ([nn.Conv1d(5, 4, 3, 2), nn.ReLU()], (1, 5, 40), (40,)),
        ([nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 4, 8, 4), nn.ReLU()], (1, 9000), (9000,)),
        ([nn.Conv3d(2, 3, 3), nn.ReLU()], (1, 2, 4, 5, 6), (4, 5, 6)),
        ([nn.Conv2d(1, 3, (2, 8)), nn.ReLU()], (1, 1, 6, 8), (6,)),
        ([nn.Conv2d(3, 3, 3, groups=3), nn.Conv2d(3, 2, 1)], (1, 3, 5, 6), (5, 6)),
        (
            [nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.Conv2d(3, 2, 3)],
            (1, 3, 6, 4),
            (6, 4),
        ),
        ([nn.Conv2d(3, 2, 3, 2), nn.ConvTranspose2d(2, 2, 4, 2)], (1, 3, 99, 70), (99, 70)),
        ([Apply(lambda x: x[..., [2, 0, 1]]), nn.Linear(3, 2)], (1, 5, 3), (5,)),
        ([], (1, 3, 5, 6), (5, 6)),
        ([], (1, 7), (7,)),
        ([], (1, 1), (1,)),
    ],
)
def test_the_axes_that_are_positions(layers, shape, expected):
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(2)), torch.randn(shape)
    model(x)
    M = km.matrix(model, x)
    maps, heat = maps_by_depth(M), M.heatmap()
    assert heat.shape == (2, *expected)
    assert_close(heat.flatten(1).sum(1), stated_total([depth.cells for depth in maps.maps]))


def test_a_recurrent_state_stands_for_the_step_that_it_has_just_read():
    lstm, head = nn.LSTM(3, 4, batch_first=True).double(), nn.Linear(4, 2).double()
    M = km.matrix(lambda x: head(lstm(x)[0].mean(1)), torch.randn(1, 6, 3).double())
    assert M.heatmap().shape == (2, 6)
    assert (maps_by_depth(M).maps[-1].cells != 0).all()


def test_a_pooled_feature_beside_the_positions_does_not_blur_them():
    first, mix = nn.Conv2d(3, 4, 3, padding=1).double(), nn.Conv2d(8, 2, 1).double()

    def model(x):
        h = first(x).relu()
        return mix(torch.cat([h, h.mean((2, 3), keepdim=True).expand_as(h)], 1)).relu().sum((2, 3))

    x = torch.randn(1, 3, 6, 5).double()
    M = km.matrix(model, x)
    last = maps_by_depth(M).maps[-1]
    assert last.cells.shape == (2, 6, 5)
    assert_close(last.total, M.logits, **EXACT)


def test_a_matrix_with_no_model_says_how_to_get_one(tmp_path):
    km.matrix(*case("residual")).save(tmp_path / "m")
    loaded = km.load(tmp_path / "m")
    for ask in (loaded.heatmap, loaded.biases):
        with pytest.raises(km.InvalidInput, match="inside=True"):
            ask()
    with pytest.raises(km.InvalidInput, match=r"knowmat\.matrix"):
        loaded.through("fc")


def test_a_patch_of_large_norm_keeps_its_evidence():
    embed, attend = nn.Conv2d(1, 4, 2, 2, bias=False), nn.MultiheadAttention(4, 1, batch_first=True)

    def model(x):
        tokens = embed(x).flatten(2).mT
        return (tokens + 0.01 * attend(tokens, tokens, tokens)[0]).abs().sum((1, 2))

    x = torch.full((1, 1, 8, 8), 0.02)
    bright, faint = (..., slice(2, 4), slice(2, 4)), (..., slice(4, 6), slice(6, 8))
    x[bright], x[faint] = 1, 0.2
    heat = km.matrix(model, x).heatmap()
    assert heat[bright].sum() > 3 * heat[faint].sum() > 0

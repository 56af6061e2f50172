"""`baseline=` as users give it: backgrounds, several inputs, the inside, and what is refused."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from captum.attr import DeepLift, DeepLiftShap
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.support import randomised


def drawn(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def mlp(*middle):
    layers = nn.Linear(5, 8), *middle, nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)
    return randomised(nn.Sequential(*layers)).double().requires_grad_(False)


def cnn():
    layers = (
        nn.Conv2d(3, 6, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 8, 3, padding=1),
    )
    head = nn.GroupNorm(2, 8), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 20)
    return randomised(nn.Sequential(*layers, *head), (3, 16, 16)).double().requires_grad_(False)


def transformer(kind, **more):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = kind.config_class(**sizes, intermediate_size=24, initializer_range=0.4, **more)
    return kind(config).double().eval().requires_grad_(False)


def vit():
    return transformer(transformers.ViTForImageClassification, image_size=16, patch_size=4)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 2), nn.Linear(7, 2)

    def forward(self, numbers, categories, scale=None):
        joined = torch.cat([numbers, self.table(categories).flatten(1)], 1)
        return self.head(joined.tanh()) * (1 if scale is None else scale)


def test_a_background_on_a_relu_network_is_captums_deep_shap():
    model, rows, background = mlp(nn.ReLU()), drawn(4, 5), drawn(9, 5, seed=1)
    with pytest.warns(UserWarning):
        expected = DeepLiftShap(model).attribute(rows.clone(), background, target=2).detach()
    together = km.matrices(model, rows, [2], baseline=background)[:, 0]
    assert_close(together[:, :-1], expected)
    assert_close(together[:, -1], model(background)[:, 2].mean().expand(4))
    assert_close(km.matrix(model, rows[1:2], baseline=background.numpy()).rows([2])[0], together[1])
    assert_close(km.Attribution(model).attribute(rows, baselines=background, target=2), expected)


def test_attribution_pairs_baselines_with_samples_as_captum_does():
    model, rows, paired, targets = mlp(nn.ReLU()), drawn(4, 5), drawn(4, 5, seed=1), [0, 2, 1, 2]
    for baselines in (paired, paired[:1], 0.5):
        with pytest.warns(UserWarning):
            expected = DeepLift(model).attribute(rows.clone(), baselines, targets).detach()
        assert_close(km.Attribution(model).attribute(rows, targets, baselines=baselines), expected)
        scaled = km.Attribution(lambda x, scale: model(x) * scale)
        (found,) = scaled.attribute((rows,), targets, torch.full((4, 1), 2.0), (baselines,))
        assert_close(found, 2 * expected)


@pytest.mark.parametrize("mixes", [False, True])
def test_a_background_is_the_mean_of_its_matrices_and_runs_in_batches(mixes):
    inner, x, background = mlp(nn.LayerNorm(8), nn.GELU()), drawn(1, 5), drawn(40, 5, seed=1)
    passes = []

    def model(x):
        passes.append(len(x))
        return inner(x - mixes * 0.1 * x.mean())

    expected = torch.stack([km.matrix(model, x, baseline=b).dense() for b in background]).mean(0)
    if not mixes:
        model = lambda x: passes.append(len(x)) or inner(x)  # noqa: E731
    passes.clear()
    matrix = km.matrix(model, x, baseline=background, max_memory=10**9)  # No pass is replayed.
    assert_close(matrix.dense(), expected)
    assert_close(matrix.baseline, background)
    assert_close(matrix.bias, expected[:, -1])
    assert (len(passes) > 80) == mixes and matrix.residual < 1e-13


def test_each_sample_keeps_its_own_top_classes_and_its_own_blur():
    model, images = cnn(), drawn(3, 3, 16, 16)
    for baseline in ("blur", drawn(2, 3, 16, 16, seed=1)):
        alone = [km.matrix(model, x[None], "top2", baseline=baseline).dense() for x in images]
        assert_close(km.matrices(model, images, "top2", baseline=baseline), torch.stack(alone))


@pytest.mark.parametrize("outputs", [3, 40])
def test_products_and_groups_of_a_background(outputs):
    model = nn.Sequential(mlp(nn.Tanh()), nn.Linear(3, outputs).double())
    x, background, u, v = drawn(1, 5), drawn(3, 5, seed=1), drawn(2, outputs), drawn(6)
    dense = torch.stack([km.matrix(model, x, baseline=b).dense() for b in background]).mean(0)

    def fresh():
        return km.matrix(model, x, baseline=background)

    assert_close(fresh().bias, dense[:, -1])
    assert_close(u @ fresh(), u @ dense)
    assert_close(fresh() @ v, dense @ v)
    assert_close(fresh().grouped(torch.tensor([0, 0, 1, 1, 1]))[:, 0], dense[:, :2].sum(1))
    for refused in ("effective", "quiver"):
        with pytest.raises(km.InvalidInput, match="no meaning for a background"):
            getattr(fresh(), refused)()


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,)])
def test_an_error_says_which_input_of_the_background_it_is_about(form):
    background = drawn(4, 5).abs()
    background[2] *= -1
    with pytest.raises(km.InvalidInput, match=r"NaN or infinity at the baseline.*input 2 of"):
        km.matrix(torch.log, form(drawn(1, 5).abs()), baseline=form(background)).dense()


def test_a_model_that_changes_under_a_background_is_refused():
    model = mlp(nn.ReLU())
    matrix = km.matrix(model, drawn(1, 5), baseline=drawn(3, 5, seed=1))
    hook = model[0].register_forward_hook(lambda _, given, out: out * 2)
    for use in (matrix.dense, lambda: matrix.through("1")):
        with pytest.raises(km.InvalidInput, match="has changed"):
            use()
    hook.remove()
    model[0].weight.data[0, 0] += 1e-9
    for use in (matrix.dense, lambda: matrix.through("1")):
        with pytest.raises(km.InvalidInput, match="have changed"):
            use()


def seen_at(model, name, x):
    seen = []
    hook = model.get_submodule(name).register_forward_hook(lambda _, i, out: seen.append(out))
    model(x)
    hook.remove()
    return seen[0]


@pytest.mark.parametrize("count", [1, 3])
def test_layers_between_and_the_heat_map_are_shares_of_the_change(count):
    model, x, b = cnn(), drawn(1, 3, 16, 16), drawn(count, 3, 16, 16, seed=1)
    matrix = km.matrix(model, x, [4, 7], baseline=b)
    start = model(b)[:, [4, 7]].mean(0)
    change = model(x)[0, [4, 7]] - start
    layers = matrix.through("1", "3", "7")
    for units in layers.values():
        assert_close(units.flatten(1).sum(1), change)
    pooled = seen_at(model, "7", x) - seen_at(model, "7", b).mean(0)
    assert_close(layers["7"][:, 0], model[8].weight[[4, 7]] * pooled)
    assert_close(matrix.biases(), {"baseline": start})
    assert_close(matrix.heatmap().sum((1, 2)), change)

    part = matrix.between("1", "5", classes=[3, 99])
    assert_close(part.input, seen_at(model, "1", x))
    assert_close(part.baseline, seen_at(model, "1", b))
    expected = km.matrix(model[2:6], part.input, [3, 99], baseline=part.baseline)
    assert_close(part.dense(), expected.dense())
    twice = matrix.between("0", "6").between("1", "5", classes=[3, 99])
    assert_close(twice.dense(), expected.dense())
    assert_close(matrix.between("3").dense()[:, :-1], layers["3"].flatten(1))
    assert_close(
        matrix.between(None, "3", [5]).dense(), km.matrices(model[:4], x, [5], baseline=b)[0]
    )


def test_a_vision_transformers_map_sums_to_the_change_and_its_heads_to_their_attention():
    model, x = vit(), drawn(1, 3, 16, 16)
    matrix = km.matrix(model, x, baseline="blur")
    assert_close(matrix.logits - matrix.bias, matrix.heatmap().sum((1, 2)))
    assert_close(matrix.bias, model(matrix.baseline).logits[0])
    for name, heads in matrix.heads().items():
        assert_close(heads.sum((1, 2)), matrix.through(name)[name].flatten(1).sum(1))
    assert matrix.provenance["baseline"] == "a blurred copy"


def test_the_heat_map_is_the_mean_of_the_cuts_with_what_has_gathered_shared_out():
    mixing = drawn(4, 4, seed=3)

    class Mix(nn.Module):
        def forward(self, h):
            return h + (h.tanh().mT @ mixing).mT

    layers = nn.Linear(3, 3), nn.Tanh(), Mix(), nn.Linear(3, 2)
    model, x, b = nn.Sequential(*layers).double(), drawn(1, 4, 3), drawn(1, 4, 3, seed=1)
    matrix = km.matrix(lambda x: model(x)[:, -1], x, [1], baseline=b)
    cuts = [units[0, 0].sum(1) for units in matrix.through("1", "2", "3").values()]
    mean = (matrix.grouped("token")[0, :-1] + sum(cuts) * torch.tensor([1, 1, 1, 0])) / 4
    rest = (matrix.logits - matrix.bias) - mean.sum()
    assert_close(matrix.heatmap()[0], mean + rest * mean.abs() / mean.abs().sum())


def test_blur_keeps_the_means_and_is_the_same_with_channels_last():
    x = drawn(1, 3, 28, 56) + torch.arange(3.0).view(3, 1, 1)
    first, last = (km.matrix(torch.sum, t, baseline="blur").baseline for t in (x, x.movedim(1, 3)))
    assert_close(first, last.movedim(3, 1))
    assert_close(first.mean((2, 3)), x.mean((2, 3)))
    assert first.diff().abs().mean() < 0.1 * x.diff().abs().mean()


@pytest.mark.parametrize(("backend", "rows"), [("live", 20), ("few_rows", 5)])
def test_back_ends_agree(backend, rows):
    model, x, b = cnn(), drawn(1, 3, 16, 16), drawn(1, 3, 16, 16, seed=1)
    expected = km.matrix(model, x, range(rows), baseline=b).dense()
    found = km.matrix(model.float(), x.float(), range(rows), backend=backend, baseline=b).dense()
    assert_close(
        found[:, :-1].double(),
        expected[:, :-1],
        rtol=0,
        atol=1e-4 * float(expected[:, :-1].abs().max()),
    )


IDS, OTHER_IDS = torch.tensor([[0, 5, 9, 7, 11, 2]]), torch.tensor([[0, 5, 3, 7, 4, 2]])


@pytest.mark.parametrize("kind", [transformers.LlamaForCausalLM, transformers.BertForMaskedLM])
def test_a_tokens_column_is_that_of_its_embedding(kind):
    model = transformer(kind, vocab_size=16)
    inputs = {"input_ids": IDS, "attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0]])}
    embedded = [model.get_input_embeddings()(ids) for ids in (IDS, OTHER_IDS)]

    def from_vectors(vectors):
        return model(inputs_embeds=vectors, attention_mask=inputs["attention_mask"]).logits[:, 4]

    expected = km.matrix(from_vectors, embedded[0], baseline=embedded[1]).grouped("token")
    for baseline in (OTHER_IDS, {"input_ids": OTHER_IDS}, inputs | {"input_ids": OTHER_IDS}):
        matrix = km.matrix(model, inputs, at=-1, baseline=baseline)
        assert_close(matrix.dense(), expected)
    assert not matrix.dense()[:, [0, 1, 3, 5]].any() and matrix.baseline.equal(OTHER_IDS.double())
    masked = km.matrix(model, inputs, at=4, baseline=6)
    assert_close(masked.bias, model(IDS * 0 + 6, inputs["attention_mask"]).logits[0, 4])
    with pytest.raises(km.InvalidInput, match="changes the input 'attention_mask'"):
        km.matrix(model, inputs, baseline=inputs | {"attention_mask": torch.ones_like(IDS)})
    with pytest.raises(km.InvalidInput, match="fails at the baseline"):
        km.matrix(model, inputs, baseline=99)


@pytest.mark.parametrize("experts", ["grouped_mm", "eager", "batched_mm"])
def test_tokens_that_change_their_experts(experts):
    model = transformer(
        transformers.Qwen3MoeForCausalLM,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=8,
        vocab_size=16,
        num_key_value_heads=1,
    ).float()
    model.set_experts_implementation(experts)
    matrix = km.matrix(model, IDS, at=3, baseline=OTHER_IDS)
    change = (model(IDS).logits - model(OTHER_IDS).logits)[0, 3]
    # Of the tokens that changed, position 3 sees only the one before it.
    assert_close(matrix.dense()[:, :-1], change[:, None] * (torch.arange(6) == 2))


def test_positions_and_masks_that_follow_the_ids():
    model = transformer(transformers.RobertaForSequenceClassification, vocab_size=16)
    padded = IDS.masked_fill(IDS == 9, model.config.pad_token_id)

    def masking(ids):
        hidden = (ids == model.config.pad_token_id)[:, None, None].expand(1, 1, 6, 6)
        return model(ids, attention_mask=hidden.double() * torch.finfo(torch.float64).min).logits

    for function in (lambda ids: model(ids).logits, masking):
        change = (function(IDS) - function(padded))[0]
        expected = torch.cat([change[:, None] * (IDS == 9), function(padded).T], 1)
        assert_close(km.matrix(function, IDS, baseline=padded).dense(), expected)


@pytest.mark.parametrize(
    "prepared",
    [
        lambda ids: F.pad(ids, (1, 0)),
        lambda ids: torch.where(ids < 10, ids, 0),
        lambda ids: ids.masked_fill(ids >= 10, 0).flip(1),
        lambda ids: (ids * 5 + 1) % 13,
    ],
)
@pytest.mark.parametrize("one_hot", [False, True])
def test_ids_are_followed_to_their_vectors(prepared, one_hot):
    table = nn.Embedding(13, 6).double().requires_grad_(False)

    def model(ids):
        ids = prepared(ids)
        vectors = F.one_hot(ids, 13).double() @ table.weight if one_hot else table(ids)
        return (vectors * (ids != 3)[..., None]).sin().sum((1, 2))

    # The model is a sum over its tokens.
    alone = torch.where(torch.eye(6, dtype=torch.bool), OTHER_IDS, IDS)
    found = km.matrix(model, IDS, baseline=OTHER_IDS).dense()
    assert_close(found[0, :-1], model(IDS) - model(alone))


def test_a_background_may_hold_the_input_itself():
    model = transformer(transformers.LlamaForCausalLM, vocab_size=16)
    with torch.inference_mode():
        both = km.matrix(model, IDS, [3], at=-1, baseline=torch.cat([IDS, OTHER_IDS]))
    alone = km.matrix(model, IDS, [3], at=-1, baseline=OTHER_IDS)
    with warnings.catch_warnings(action="error"):
        assert_close(2 * both.dense()[:, :-1], alone.dense()[:, :-1])
        assert_close(2 * both.heatmap(), alone.heatmap())


def test_a_number_is_not_for_masks_in_attribution():
    model, rows, mask = mlp(nn.Tanh()), drawn(2, 5), drawn(2, 5, seed=1) > 0
    found = km.Attribution(lambda x, mask: model(x * mask)).attribute((rows, mask), 1, baselines=0)
    assert_close(found[0].sum(1), (model(rows * mask) - model(0 * rows))[:, 1])


def test_numbers_and_categories_with_a_background():
    model = Mixed().double()
    x, rows = (drawn(1, 3), torch.tensor([[1, 4]])), drawn(3, 3, seed=1)
    categories = torch.tensor([[1, 2], [3, 4], [5, 6]])
    matrix = km.matrix(model, x, baseline=(rows, categories))
    # The model is a sum over its features, so each has its own term.
    terms = [
        torch.cat([n, model.table(c).flatten(1)], 1).tanh() for n, c in (x, (rows, categories))
    ]
    shares = model.head.weight * (terms[0] - terms[1].mean(0))
    expected = torch.cat([shares[:, :3], shares[:, 3:].view(2, 2, 2).sum(2)], 1).detach()
    assert_close(matrix.dense()[:, :-1], expected)
    assert_close(matrix.baseline, torch.cat([rows, categories], 1))
    assert_close(km.matrices(model, x, baseline=(rows, categories))[0], matrix.dense())
    assert not km.matrix(model, x, baseline=(rows, None)).dense()[:, 3:5].any()

    with_scale = (*x, torch.tensor([[2]]))
    zeros = km.matrix(model, with_scale, baseline=0)
    assert_close(zeros.bias, 2 * model(x[0] * 0, x[1] * 0)[0].detach())
    rescaled = km.matrix(model, with_scale, baseline=(None, None, torch.tensor([[3]])))
    assert_close(rescaled.dense()[:, 5], -model(*x)[0].detach())
    with pytest.raises(km.InvalidInput, match="changes the input 2"):
        km.matrix(model, (*x, 2.0), baseline=(rows[:1], None, 3.0))
    held = km.matrix(model, x, hold=[1], baseline=rows[:1])
    assert_close(held.bias, model(rows[:1], x[1])[0].detach())


def test_the_baseline_runs_with_the_inputs_strides():
    model, x = cnn(), drawn(1, 16, 16, 3).movedim(3, 1)
    expected = km.matrix(model, x.contiguous(), baseline="blur").dense()
    assert_close(km.matrix(model, x, baseline="blur").dense(), expected)
    assert_close(km.matrix(model, (x,), baseline="blur").dense(), expected)
    assert_close(km.matrices(model, x, baseline="blur")[0], expected)


def test_each_inputs_heat_map_sums_to_its_own_columns():
    inner, x, y = cnn(), drawn(1, 3, 16, 16), drawn(1, 3, 16, 16, seed=1)
    matrix = km.matrix(lambda x, y: inner(x + y.tanh()), (x, y), [3], baseline=("blur", 0))
    for key, heat in matrix.heatmap().items():
        assert_close(heat.sum(), matrix.dense()[0, matrix.columns[key]].sum())


def test_a_vector_takes_a_background_too():
    model, x, background = mlp(nn.Tanh()), drawn(5), drawn(5, 5, seed=1)
    expected = km.matrix(model, x[None], baseline=background).dense()
    assert_close(km.matrix(model, x, baseline=background).dense(), expected)


def test_the_baseline_is_copied_and_hooks_keep_what_belongs_to_the_input():
    model, x, b, seen = mlp(nn.ReLU()), drawn(1, 5), drawn(2, 5, seed=1), []
    expected = km.matrix(model, x, baseline=b).dense()
    model.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone()))
    matrix = km.matrix(model, x, baseline=b)
    assert_close(seen[-1], x)
    b.zero_(), x.zero_()
    assert_close(matrix.dense(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": torch.zeros(1, 4)}, r"shape \(1, 4\), and the input \(1, 5\)"),
        ({"baseline": torch.zeros(0, 5)}, r"shape \(0, 5\)"),
        ({"baseline": np.array([[0, 0, np.nan, 0, 0]])}, "The baseline holds NaN"),
        ({"baseline": float("inf")}, "The baseline holds NaN or infinity"),
        ({"baseline": "blur"}, "is for images"),
        ({"baseline": "zeros"}, "not 'zeros'"),
        ({"baseline": {"x": 0}}, "is a dict"),
        ({"baseline": True}, "is a bool"),
        ({"baseline": torch.zeros(1, 5, dtype=torch.uint8)}, "holds bytes"),
        ({"baseline": -1}, "NaN or infinity at the baseline"),
        ({"baseline": 1, "rule": "tangent"}, "no meaning with a baseline"),
        ({"rule": "secant"}, "Pass baseline="),
    ],
)
@pytest.mark.parametrize("function", [km.matrix, km.matrices])
def test_refusals(function, options, message):
    with pytest.raises(km.InvalidInput, match=message):
        function(lambda x: F.softplus(x.log()), drawn(1, 5).abs(), **options)

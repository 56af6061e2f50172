import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.attacks import APGD, CW, FGSM, PGD, DeepFool, Square, named, run
from tests.support import randomised

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIX = [FGSM(), PGD(), APGD(steps=10), CW(steps=10), DeepFool(steps=10), Square(queries=30)]
each_attack = pytest.mark.parametrize("attack", SIX, ids=lambda attack: type(attack).__name__)


def cnn():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(96, 5)
    return randomised(nn.Sequential(*layers), (3, 6, 8))


def normalised(pixels, mean=MEAN, std=STD):
    mean, std = (torch.tensor(v, dtype=pixels.dtype).view(3, 1, 1) for v in (mean, std))
    return (pixels - mean) / std


@pytest.fixture
def linear():
    """A linear classifier, where each attack's optimum is known, and points away from the box."""
    layer = nn.Linear(12, 4).double()
    x = 0.45 + 0.1 * torch.rand(6, 1, 3, 4, dtype=torch.float64)
    with torch.no_grad():
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
        logits = layer(x.flatten(1))
        normals = layer.weight[logits.argmax(1)][:, None] - layer.weight
    gaps = logits.amax(1, keepdim=True) - logits
    return nn.Sequential(nn.Flatten(), layer), x, gaps, normals


def nearest(gaps, normals, norm):
    return (gaps / normals.norm(norm, dim=2)).nan_to_num(torch.inf).amin(1)


def test_deepfool_finds_the_nearest_boundary_of_a_linear_model(linear):
    model, x, gaps, normals = linear
    result = run(DeepFool(), model, x)
    assert result.success.all()
    torch.testing.assert_close(result.l2, 1.02 * nearest(gaps + 1e-4, normals, 2))


def test_cw_comes_close_to_the_nearest_boundary(linear):
    model, x, gaps, normals = linear
    result = run(CW(rate=0.001, steps=200), model, x)
    assert result.success.all()
    assert (result.l2 < 1.3 * nearest(gaps, normals, 2) + 0.002).all()


def test_cw_reaches_its_confidence(linear):
    model, x, _, _ = linear
    result = run(CW(kappa=0.1, steps=100), model, x)
    logits = model(result.adversarial)
    assert (logits.amax(1) - logits[range(6), result.labels] > 0.1).all()


@pytest.mark.parametrize("make", [FGSM, PGD, APGD, Square])
def test_two_linear_classes_flip_exactly_past_the_l1_margin(linear, make):
    full, x, _, _ = linear
    options = {PGD: {"step_size": 0.05}, APGD: {"loss": "ce"}, Square: {"queries": 500}}
    weights = full[1].weight.detach()
    for single in x.split(1):
        gap = full(single)[0, :2].diff().abs().item()
        needed = gap / float((weights[0] - weights[1]).abs().sum())
        for factor in (0.99, 1.01):
            attack = make(eps=factor * needed, **options.get(make, {}))
            assert run(attack, lambda z: full(z)[:, :2], single).success.item() == (factor > 1)


@given(
    attack=st.sampled_from([FGSM, PGD, APGD, Square]),
    eps=st.floats(0, 0.5),
    mean=st.tuples(*[st.floats(-1, 1)] * 3),
    std=st.tuples(*[st.floats(0.004, 3)] * 3),
)
def test_budget_and_box_hold_in_pixel_space_for_a_normalised_model(attack, eps, mean, std):
    pixels = (1.4 * torch.rand(3, 3, 6, 8, dtype=torch.float64) - 0.2).clamp(0, 1)
    x = normalised(pixels, mean, std)
    short = {APGD: {"steps": 5}, Square: {"queries": 5}}.get(attack, {})
    result = run(attack(eps=eps, **short), cnn().double(), x, mean=mean, std=std)
    change = (result.adversarial - x) * torch.tensor(std, dtype=x.dtype).view(3, 1, 1)
    assert change.abs().max() <= eps + 1e-12
    assert (pixels + change).min() >= -1e-12 and (pixels + change).max() <= 1 + 1e-12
    torch.testing.assert_close(result.linf, change.flatten(1).abs().amax(1))
    torch.testing.assert_close(result.l2, change.flatten(1).norm(dim=1))
    if attack is Square:
        assert change.abs().max() >= eps - 1e-12


@each_attack
def test_normalising_outside_the_model_changes_nothing(attack):
    model, pixels = cnn().double(), torch.rand(5, 3, 6, 8, dtype=torch.float64)
    outside = run(attack, model, normalised(pixels), mean=MEAN, std=STD)
    inside = run(attack, lambda p: model(normalised(p)), pixels).adversarial
    assert (inside != pixels).any()
    torch.testing.assert_close(outside.adversarial, normalised(inside))


@each_attack
def test_results_do_not_depend_on_the_batch_size(attack):
    model, x = cnn().double(), torch.rand(7, 3, 6, 8, dtype=torch.float64)
    whole, split = (run(attack, model, x, seed=3, batch_size=size) for size in (7, 2))
    torch.testing.assert_close(whole.adversarial, split.adversarial)
    if isinstance(attack, PGD | Square):
        assert not torch.equal(whole.adversarial, run(attack, model, x, seed=4).adversarial)


@each_attack
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_everything_is_left_as_found(attack, mode):
    model = cnn()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    with mode():
        x = torch.rand(3, 3, 6, 8)
        labels = model(x * 2).argmax(1)
        copy, generator = x.clone(), torch.get_rng_state()
        result = run(attack, lambda z: {"logits": model(z.mul_(2))}, x, labels)
    assert result.l2.all() and not result.adversarial.requires_grad
    assert torch.equal(x, copy) and torch.equal(torch.get_rng_state(), generator)
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@each_attack
def test_an_input_that_was_already_wrong_is_no_success(attack):
    model, x = cnn(), normalised(torch.rand(4, 3, 6, 8))
    wrong = model(x).argmin(1)
    result = run(attack, model, x, wrong.numpy(), mean=MEAN, std=STD)
    assert not result.correct.any() and not result.success.any()
    assert torch.equal(result.adversarial, x) == (not isinstance(attack, FGSM | PGD))


@each_attack
def test_bfloat16_models(attack):
    x = normalised(torch.rand(3, 3, 6, 8)).bfloat16()
    result = run(attack, cnn().bfloat16(), x, mean=MEAN, std=STD)
    assert result.adversarial.dtype == x.dtype and result.l2.all()


def test_square_keeps_to_its_queries_and_needs_no_gradient():
    model, calls = cnn(), []

    def black_box(z):
        calls.append(len(z))
        return model(z).detach()

    x = torch.rand(1, 3, 6, 8)
    assert not run(Square(eps=1e-5, queries=40), black_box, x).success
    assert len(calls) == 40 + 4  # Three passes on the clean input, and one to judge the result.
    with pytest.raises(km.InvalidInput, match="no finite gradient"):
        run(PGD(), black_box, x)


def test_any_callable_is_an_attack():
    def noise(model, pixels, labels):
        assert torch.equal(model(pixels).argmax(1), labels)
        return pixels.add_(0.3 * torch.randn_like(pixels)).clamp(0, 1)

    model, x = cnn(), normalised(torch.rand(20, 3, 6, 8))
    first, again, other = (run(noise, model, x, mean=MEAN, std=STD, seed=s) for s in (0, 0, 1))
    assert torch.equal(first.adversarial, again.adversarial)
    assert not torch.equal(first.adversarial, other.adversarial)
    assert torch.equal(first.success, model(first.adversarial).argmax(1) != model(x).argmax(1))
    assert 0 < first.success.sum() < 20


def test_built_in_attacks_restart_afresh_inside_ones_own():
    def twice(model, pixels, labels):
        first, second = (PGD(steps=1)(model, pixels, labels) for _ in range(2))
        assert not torch.equal(first, second)
        return second

    model, x = cnn(), torch.rand(2, 3, 6, 8)
    first, again, other = (run(twice, model, x, seed=seed).adversarial for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_names_carry_settings():
    assert named("PGD:eps=4/255, random_start=false", steps=3, eps=1) == PGD(
        eps=4 / 255, steps=3, random_start=False
    )
    assert named("apgd:loss=ce,eps=1e-2") == APGD(loss="ce", eps=0.01)


X = torch.linspace(0, 1, 288).view(2, 3, 6, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run("pgd", cnn(), normalised(X)), "mean= and std="),
        (lambda: run("pgd", cnn(), X * torch.nan), "NaN"),
        (lambda: run("pgd", cnn(), X.byte()), "floating-point"),
        (lambda: run("pgd", cnn(), X[:0]), "N ≥ 1"),
        (lambda: run("pgd", cnn(), X, [0]), "one for each input"),
        (lambda: run("pgd", cnn(), X, [0, 5]), "0 to 4"),
        (lambda: run("pgd", cnn(), X, std=(1, 1)), "3 channels"),
        (lambda: run("pgd", cnn(), X, std=0), "positive"),
        (lambda: run("pgd", cnn(), X, seed=-1), "seed"),
        (lambda: run("pgd", cnn(), X, batch_size=0), "batch_size"),
        (lambda: run(PGD, cnn(), X), "must be an attack"),
        (lambda: run(cnn(), X, X), "must be an attack"),
        (lambda: run("pgd", lambda z: z.sum((1, 2, 3)), X), "one output"),
        (lambda: run("pgd", lambda z: z.flatten(1) / 0, X), "infinity"),
        (lambda: run("square", lambda z: z, X.flatten(1)), "needs images"),
        (lambda: run(lambda m, p, y: p + 1, cnn(), X), "clamp"),
        (lambda: run(lambda m, p, y: p[0], cnn(), X), "shape"),
        (lambda: PGD(eps=8), "8/255"),
        (lambda: Square(queries=0), "1 or more"),
        (lambda: named("cw:c=nan"), "finite"),
        (lambda: named("pgd:eps=1/0"), "between 0 and 1"),
        (lambda: named("pgd:random_start=no"), "true or false"),
        (lambda: named("pgd:alpha=1"), "step_size"),
        (lambda: named("pgd:3"), "Write it as"),
        (lambda: named("bim"), "Choose among"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(km.InvalidInput, match=message):
        call()


def test_training_mode_is_refused_before_statistics_move():
    model = cnn().train()
    before = model[1].running_mean.clone()
    with pytest.raises(km.TrainingMode, match=r"model\.eval\(\)"):
        run("fgsm", model, X)
    assert torch.equal(model[1].running_mean, before)


def test_training_mode_is_seen_behind_a_lambda_and_in_functional_dropout():
    model, state = cnn().train(), torch.get_rng_state()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    for function in (lambda x: model(x), lambda x: nn.functional.dropout(x.flatten(1))):
        with pytest.raises(km.TrainingMode):
            run("fgsm", function, X)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())


def test_apgd_reaches_the_corner_of_a_linear_model_with_two_classes():
    layer, x = nn.Linear(12, 2).double(), torch.full((1, 12), 0.5, dtype=torch.float64)
    layer.bias.data[0] += 100
    result = run(APGD(eps=0.1, steps=10), layer, x)
    corner = x + 0.1 * (layer.weight[1] - layer.weight[0]).sign()
    assert torch.allclose(result.adversarial, corner)

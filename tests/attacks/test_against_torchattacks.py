import random
import sys

import numpy as np
import pytest
import torch

import knowmat as km
from knowmat.attacks import APGD, CW, FGSM, NAMES, PGD, DeepFool, Square, TorchAttack, run

pytest.importorskip("torchattacks")

# Budgets at which torchattacks fools some digits and not all, so that a weak attack would show.
BUDGETS = [
    (FGSM(eps=0.08), "FGSM", {"eps": 0.08}),
    (PGD(eps=0.08, step_size=0.02), "PGD", {"eps": 0.08, "alpha": 0.02}),
    (APGD(eps=0.08, steps=20), "APGD", {"eps": 0.08, "steps": 20, "loss": "dlr"}),
    (APGD(eps=0.08, steps=20, loss="ce"), "APGD", {"eps": 0.08, "steps": 20}),
    (CW(steps=30), "CW", {"steps": 30}),
    (DeepFool(steps=8), "DeepFool", {"steps": 8}),
    (Square(eps=0.1, queries=300), "Square", {"eps": 0.1, "n_queries": 300}),
]
SHORT = {
    "eadl1": {"binary_search_steps": 2, "max_iterations": 10},
    "eaden": {"binary_search_steps": 2, "max_iterations": 10},
    "pixle": {"restarts": 2, "x_dimensions": 2, "y_dimensions": 2},
}


@pytest.mark.parametrize(("ours", "name", "options"), BUDGETS, ids=[b[1] for b in BUDGETS])
def test_success_is_within_five_points(digits, ours, name, options):
    theirs = run(TorchAttack(name, **options), *digits, batch_size=200).success.double().mean()
    assert 0.02 < theirs < 0.95
    assert run(ours, *digits, batch_size=200).success.double().mean() >= theirs - 0.05


def test_fgsm_and_pgd_give_the_same_images(digits):
    pairs = [
        (FGSM(), TorchAttack("FGSM")),
        (PGD(random_start=False), TorchAttack("PGD", random_start=False)),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(run(ours, *digits).adversarial, run(theirs, *digits).adversarial)


@pytest.mark.parametrize("name", NAMES[6:])
def test_borrowed_attacks_are_seeded_and_leave_no_trace(digits, name):
    model, pixels, labels = digits
    x = (pixels[:6] - 0.3) / 0.2
    attack = km.attacks.named(name, **SHORT.get(name, {}))
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()

    def once():
        return run(attack, lambda z: model(z * 0.2 + 0.3), x, labels[:6], mean=0.3, std=0.2)

    first = once()
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all() and random.getstate() == before[2]
    assert all(p.grad is None for p in model.parameters())
    torch.manual_seed(1)
    assert torch.equal(once().adversarial, first.adversarial)
    attacked = first.adversarial * 0.2 + 0.3
    assert attacked.min() >= -1e-6 and attacked.max() <= 1 + 1e-6
    assert torch.equal(first.success, model(attacked).argmax(1) != labels[:6])


def test_ead_stays_in_the_box(digits):
    model, x, labels = digits
    attack = TorchAttack("EADL1", binary_search_steps=1, initial_const=1, max_iterations=20)
    result = run(attack, model, x[:20], labels[:20])
    assert result.success.any() and result.adversarial.min() >= 0


def test_a_failure_that_comes_back_clean_is_no_success(digits):
    result = run(TorchAttack("APGDT", eps=1e-4, steps=2), *digits, batch_size=200)
    assert not result.success.any() and not result.l2.any()


def test_the_seed_reaches_attacks_that_reseed_themselves(digits):
    attack = TorchAttack("Square", eps=0.2, n_queries=20)
    first, second = (run(attack, *digits, seed=seed).adversarial for seed in (0, 1))
    assert not torch.equal(first, second)


def test_mixed_training_flags_survive(digits):
    model, x, y = digits
    outer = torch.nn.Sequential(model)
    run("mifgsm", outer, x[:2], y[:2])
    assert outer.training and not model.training


def test_targeted_attacks_fit_a_model_with_few_classes(digits):
    model, x, _ = digits
    assert run(TorchAttack("APGDT", eps=0.01), lambda z: model(z)[:, :4], x[:4]).correct.all()


def test_mistakes_are_named(digits, monkeypatch):
    import torchattacks

    with pytest.raises(km.InvalidInput, match="no attack 'fab'"):
        TorchAttack("fab")
    with pytest.raises(km.InvalidInput, match="Its options are std"):
        TorchAttack("GN", sigma=1)
    with pytest.raises(km.InvalidInput, match=r"TorchAttack\('PGD'"):
        run(torchattacks.PGD(digits[0]), *digits)
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    with pytest.raises(km.KnowmatError, match="pip install --no-deps torchattacks"):
        km.attacks.named("fab")

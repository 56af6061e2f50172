"""Resuming a study after a value that its model or its attack reads has changed."""

import os
from collections import Counter, defaultdict
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import knowmat as km
from tests.stores import snapshot
from tests.studies.models import images, network

SETTINGS = {}


@pytest.fixture(autouse=True)
def _usual_settings(monkeypatch):
    SETTINGS.update(limit=50, eps=0.03, steps=3, overshoot=1.02)
    monkeypatch.setattr(km.studies.Result, "_html", lambda self: "")


class Limited(nn.Sequential):
    def forward(self, x):
        return super().forward(x).clamp(max=SETTINGS["limit"])


def until_fooled(model, pixels, labels):
    moved = pixels
    for _ in range(SETTINGS["steps"]):
        moved = moved.detach().requires_grad_()
        logits = model(moved)
        if logits.argmax() != labels[0]:
            return (pixels + SETTINGS["overshoot"] * (moved - pixels)).clamp(0, 1)
        nn.functional.cross_entropy(logits, labels).backward()
        moved = moved + SETTINGS["eps"] * moved.grad.sign() + 1e-3 * torch.randn_like(moved)
    return moved.clamp(0, 1)


def through_numpy(model, pixels, labels):
    return torch.from_numpy(np.clip(pixels.numpy() + SETTINGS["eps"], 0, 1))


def assert_refused_until_restored(study, folder, setting, message):
    first = study(1)
    before, usual = snapshot(folder), SETTINGS[setting]
    SETTINGS[setting] = usual * 2
    with pytest.raises(km.StoreError, match=message):
        study(2)
    assert snapshot(folder) == before
    SETTINGS[setting] = usual
    assert len(study(2).samples) > len(first.samples)


@pytest.mark.parametrize("name", ["counterfactual", "coherence"])
def test_a_limit_that_no_input_reaches_is_noticed(tmp_path, name):
    options = {"out": tmp_path, "targets": "runner-up"}
    if name == "coherence":
        options = {"pairs": tmp_path, "attacks": "fgsm"}

    def study(count):
        return getattr(km.studies, name)(Limited(network()), images(2), count=count, **options)

    assert_refused_until_restored(study, tmp_path, "limit", "clamp, took 50, and now takes 100")


@pytest.mark.parametrize(
    ("attack", "setting"),
    [
        (until_fooled, "eps"),
        (until_fooled, "steps"),
        (until_fooled, "overshoot"),
        (through_numpy, "eps"),
    ],
)
def test_a_value_that_an_attack_reads_is_noticed(tmp_path, attack, setting):
    def study(count):
        return km.studies.mechanism(network(), images(2), count=count, attacks=attack, out=tmp_path)

    assert_refused_until_restored(study, tmp_path, setting, f"attack called {attack.__name__}")


@pytest.mark.parametrize("name", ["invariance", "detection"])
def test_the_other_studies_notice_an_attacks_values_too(tmp_path, name):
    def stopped(*arguments, **keywords):
        raise KeyboardInterrupt

    def study():
        options = {"attack": through_numpy, "count": 4}
        if name == "detection":
            options = {"attacks": through_numpy, "count": 24}
        getattr(km.studies, name)(network(), images(60), out=tmp_path, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(km.studies._study.Study, "wait", stopped)
        study()
    SETTINGS["eps"] = 0.06
    with pytest.raises(km.StoreError, match="another attack"):
        study()


def test_an_edit_in_a_branch_is_noticed_whichever_input_takes_it(tmp_path):
    x, inner = images(4), network()
    middle = x.mean()

    def model(x):
        return inner(x) * (SETTINGS["dark"] if x.mean() < middle else SETTINGS["bright"])

    SETTINGS.update(dark=1, bright=1)
    km.studies.coherence(model, x, attacks="fgsm", pairs=tmp_path)
    for dark, bright in ((1, 2), (2, 1)):
        SETTINGS.update(dark=dark, bright=bright)
        with pytest.raises(km.StoreError, match="another model"):
            km.studies.coherence(model, x, attacks="fgsm", pairs=tmp_path)


def test_an_attack_with_noise_of_its_own_or_no_end_resumes(tmp_path, monkeypatch):
    def unseeded(model, pixels, labels):
        noise = np.random.default_rng().normal(0, 0.01, pixels.shape)
        return (pixels + torch.from_numpy(noise).to(pixels)).clamp(0, 1)

    def relentless(model, pixels, labels):
        while model(pixels).argmax() == labels[0]:
            pixels = 1 - pixels
        return pixels

    monkeypatch.setattr("knowmat.runs.operations._MOST_STEPS", 200)
    options = {"attacks": [unseeded, relentless], "pairs": tmp_path}

    def model(x):  # The negative of an image has the other class.
        return (x.flatten(1)[:, :1] - 0.5) * torch.tensor([1, -1])

    first = km.studies.coherence(model, images(1), **options)
    assert km.studies.coherence(model, images(1), **options).samples == first.samples


SURROGATE = network(1).eval()
CONFIG = SimpleNamespace(sigma=0.02, count=1)
BY_LABEL = defaultdict(list)
STEPS, CALLS, LOG, TALLY = 300, 0, [], {"calls": 0, "eps": 0.03}


def slope(model, pixels, labels):
    leaf = pixels.detach().requires_grad_()
    return torch.autograd.grad(nn.functional.cross_entropy(model(leaf), labels), leaf)[0].sign()


def transfer(model, pixels, labels):
    eps = float(os.environ["KNOWMAT_TEST_EPS"])  # Only a trial in float64 shows it.
    return (pixels + eps * slope(SURROGATE, pixels, labels)).clamp(0, 1)


def is_unsure(model, pixels, labels):
    return model(pixels).softmax(1)[0, labels[0]].item() < SETTINGS["eps"]


def until_unsure(model, pixels, labels):
    return pixels if is_unsure(model, pixels, labels) else 1 - pixels


class Noise:
    def __call__(self, model, pixels, labels):
        return (pixels + self.drawn(pixels.shape)).clamp(0, 1)

    @torch.no_grad()
    def drawn(self, shape):
        return torch.from_numpy(CONFIG.sigma * np.random.default_rng().normal(size=shape))


def made_inside(model, pixels, labels):
    return Noise()(model, pixels, labels)


def long(model, pixels, labels):
    for _ in range(STEPS):
        pixels = pixels * 0.999
    return pixels


@pytest.mark.parametrize(
    ("attack", "edit", "message"),
    [
        (transfer, lambda p: p.setenv("KNOWMAT_TEST_EPS", "0.1"), "took 0.02, and now takes 0.1"),
        (transfer, lambda p: p.setitem(globals(), "SURROGATE", network(2)), "SURROGATE's weights"),
        (until_unsure, lambda p: p.setitem(SETTINGS, "eps", 0.01), r"'eps'\]: was 0.03, now 0.01"),
        (Noise(), lambda p: p.setattr(CONFIG, "sigma", 0.2), "CONFIG.sigma: was 0.02, now 0.2"),
        (made_inside, lambda p: p.setattr(CONFIG, "sigma", 0.2), "CONFIG.sigma: was 0.02"),
        (long, lambda p: p.setitem(globals(), "STEPS", 400), "STEPS: was 300, now 400"),
    ],
)
def test_a_value_that_a_trial_may_not_show_is_noticed(tmp_path, monkeypatch, attack, edit, message):
    def study(count):
        return km.studies.mechanism(network(), images(2), count=count, attacks=attack, out=tmp_path)

    monkeypatch.setattr("knowmat.runs.operations._MOST_STEPS", 200)
    monkeypatch.setenv("KNOWMAT_TEST_EPS", "0.02")
    study(1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(km.StoreError, match=message):
        edit(patch)
        study(2)
    monkeypatch.setattr(CONFIG, "count", 2)  # No attack reads these two.
    SETTINGS["limit"] = 60
    assert len(study(2).samples) == 2


def test_a_number_in_a_function_that_an_attack_calls_is_noticed(tmp_path, monkeypatch):
    def study(is_unsure):
        monkeypatch.setitem(globals(), "is_unsure", is_unsure)
        km.studies.mechanism(network(), images(1), attacks=until_unsure, out=tmp_path)

    study(lambda model, pixels, labels: pixels.mean().item() < 0.1)
    with pytest.raises(km.StoreError, match=r"was \[0.1\], now \[0.2\]"):
        study(lambda model, pixels, labels: pixels.mean().item() < 0.2)


def bump(tally):
    tally["calls"] += 1


def counting(model, pixels, labels):
    global CALLS
    bump(TALLY)
    if not isinstance(model, FunctionType):  # No trial gets here.
        CALLS += 1
        BY_LABEL[int(labels)].append(CALLS)
        LOG.append(f"call {CALLS}, after {len(LOG)}")
    return (pixels + TALLY["eps"]).clamp(0, 1)


class Recorder:
    def __init__(self):
        self.calls, self.labels = 0, Counter()

    def __call__(self, model, pixels, labels):
        self.calls += 1
        self.labels[int(labels)] += 1
        self.last = pixels
        return 1 - self.last


def test_an_attacks_own_counters_and_logs_do_not_stop_a_resume(tmp_path, monkeypatch):
    calls, seen = 0, []

    def enclosed(model, pixels, labels):
        nonlocal calls
        calls += 1
        seen.append(calls)
        return 1 - pixels

    attacks = [counting, Recorder(), enclosed]

    def study(count):
        return km.studies.mechanism(
            network(), images(2), count=count, attacks=attacks, out=tmp_path
        )

    study(1)
    LOG.clear()
    assert (len(study(2).samples), len(LOG)) == (6, 1)
    monkeypatch.setitem(TALLY, "eps", 0.06)
    with pytest.raises(km.StoreError, match=r"was 0.03, now 0.06"):
        study(2)

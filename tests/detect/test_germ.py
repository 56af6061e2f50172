import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.linear_model import Ridge
from torch import nn

import knowmat as km
from knowmat.analysis.detector_data import classes
from knowmat.analysis.gaussians import class_gaussians
from knowmat.detect import represent
from knowmat.studies._adaptive import Adaptive
from knowmat.studies._entry_count import THRESHOLDS, entry_scores
from tests.support import autograd_matrix, randomised, relative


def cnn(activation=nn.ReLU, outputs=12):
    layers = nn.Conv2d(2, 4, 3), activation(), nn.Flatten(), nn.Linear(144, 9), activation()
    return randomised(nn.Sequential(*layers, nn.Linear(9, outputs))).double().requires_grad_(False)


def images(n):
    return torch.rand(n, 2, 8, 8, dtype=torch.float64)


def blur(image):
    kernel = np.outer([1, 2, 1], [1, 2, 1])[None] / 16
    return ndimage.convolve(image, kernel, mode="nearest")


def both_details(image):
    """By one ridge regression a channel, where the source inverts one covariance."""
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1)), "edge")
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    table = patches.transpose(1, 2, 0, 3, 4).reshape(image[0].size, -1)
    residuals = []
    for centre in range(4, table.shape[1], 9):
        others, target = np.delete(table, centre, 1), table[:, centre]
        fitted = Ridge(1e-4 * table.var(0).mean() * len(table)).fit(others, target)
        residuals.append(target - fitted.predict(others))
    fine = image - blur(image)
    return np.reshape(residuals, image.shape), fine - fine.mean(0)


def unit(values):
    return values.ravel() / np.linalg.norm(values)


def expected_germ(model, x):
    logits = model(x[None])[0].numpy()
    slopes = torch.func.jacrev(model)(x[None]).reshape(len(logits), -1).numpy()
    top, *rivals = np.argsort(-logits)[:10]
    gaps, normals = logits[top] - logits[rivals], slopes[top] - slopes[rivals]
    lengths, root = np.linalg.norm(normals, axis=1), np.sqrt(x.numel())
    details, pattern = [x.numpy()], x.numpy()
    if x.ndim == 3:
        details = both_details(x.numpy())
        powers = [blur(blur(np.mean(detail**2, 0, keepdims=True))) for detail in details]
        pattern = sum(
            unit(d / np.sqrt(p + p.mean() / 10)) for d, p in zip(details, powers, strict=True)
        )
    noise = [np.log(abs(normals) @ abs(d).ravel() / lengths / root).mean() for d in details]
    alignment = unit(normals[0]) @ unit(pattern) * root / 2
    return [np.log(min(gaps / lengths)), np.log(gaps.mean()), *noise, alignment]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_the_germ_of_images_is_that_of_autograd_and_scikit_learn(activation):
    model, x = cnn(activation), images(4)
    expected = [expected_germ(model, image) for image in x]
    np.testing.assert_allclose(represent(model, x, "germ", batch_size=2), expected, atol=1e-7)


def test_the_germ_of_a_table():
    model = randomised(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))).double()
    model, x = model.requires_grad_(False), torch.randn(3, 5, dtype=torch.float64)
    expected = [expected_germ(model, row) for row in x]
    np.testing.assert_allclose(represent(model, x, "germ"), expected, atol=1e-8)


@given(st.integers(0, 100))
def test_the_germ_depends_on_the_function_alone(seed):
    model, x = cnn(), images(2)
    twin, order = (
        km.symmetry.teleport(model, x[:1], seed=seed),
        np.random.default_rng(seed).permutation(12),
    )
    expected = represent(model, x, "germ")
    assert relative(represent(lambda z: twin(z)[:, order] + seed, x, "germ"), expected) < 1e-9


def test_two_spellings_of_a_smooth_model_have_one_germ():
    model, x = cnn(nn.Tanh), images(3)

    def respelled(z):
        return model[2:](2 * (2 * model[0](z)).sigmoid() - 1)

    by_the_paper = (km.matrices(f, x, rule="paper") for f in (respelled, model))
    assert relative(*by_the_paper) > 0.01
    assert relative(represent(respelled, x, "germ"), represent(model, x, "germ")) < 1e-9


@pytest.mark.parametrize("kind", ["germ", "logits", "no_slopes"])
def test_one_logit_is_a_choice_between_two_classes(kind):
    model, x = cnn(outputs=1), images(6)
    model[-1].bias -= model(x).mean()
    found = represent(model, x, kind)
    expected = represent(lambda z: nn.functional.pad(model(z), (0, 1)), x, kind)
    if kind == "logits":
        found, expected = found[:, -1], expected[:, -1]
    assert relative(found, expected) < 1e-9


@pytest.mark.filterwarnings("ignore:No path is left")
@pytest.mark.parametrize("kind", ["germ", "logits", "no_slopes"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 5, 4), (3, 2, 2), (2, 7), (1, 2, 3, 3)])
def test_blank_inputs_and_tied_logits_give_finite_numbers(kind, shape):
    def dead(x):
        return (x.flatten(1)[:, :1] - 9).relu().expand(-1, 3)

    x = torch.stack([torch.zeros(shape), torch.ones(shape), torch.rand(shape)])
    found = represent(dead, x, kind)
    assert found.isfinite().all() and found.dtype == torch.float32 and len(found) == 3


def test_the_controls_need_only_logits_and_pixels():
    model, x = cnn(), images(3)
    top = -np.sort(-model(x).numpy())[:, :10]
    gaps = top[:, :1] - top[:, 1:]
    np.testing.assert_allclose(represent(model, x, "logits"), np.c_[top, np.log(gaps[:, 0])])
    noise = [[abs(detail).mean() for detail in both_details(image)] for image in x.numpy()]
    expected = np.log(np.c_[gaps[:, 0], gaps.mean(1), noise])
    np.testing.assert_allclose(represent(model, x, "no_slopes"), expected, atol=1e-7)


def test_biases_split_the_lead_by_layer():
    model, x = cnn().requires_grad_(), images(3)
    for image, found in zip(x, represent(model, x, "biases"), strict=True):
        leaves = [image[None].requires_grad_(), *(model[i].bias for i in (0, 3, 5))]
        lead = -model(leaves[0])[0].topk(2).values.diff()[0]
        slopes = torch.autograd.grad(lead, leaves)
        expected = torch.stack([(a * b).sum() for a, b in zip(slopes, leaves, strict=True)])
        assert relative(found, expected.detach()) < 1e-10


def test_biases_of_other_layers_are_not_put_in_one_column():
    class Switch(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(2, 3), nn.Linear(2, 3)

        def forward(self, x):
            return self.left(x) if x.sum() > 0 else self.right(x)

    with pytest.raises(km.InvalidInput, match="different layers"):
        represent(Switch(), torch.tensor([[1.0, 1.0], [-1.0, -1.0]]), "biases")


def test_the_entry_count_follows_its_definition():
    model, train, x, labels = cnn(outputs=3), images(12), images(5), torch.arange(12) % 2
    seen, new = (
        np.stack([autograd_matrix(model, one).numpy() for one in batch[:, None]])
        for batch in (train, x)
    )
    found = entry_scores(model, train, labels, x, torch.tensor([1, 0, 1, 0, 2]), "chord")
    for eps, scores in zip(THRESHOLDS, found.values(), strict=True):
        steady = [seen[labels == k].std(0, ddof=1) <= eps for k in (1, 0, 1, 0)]
        counts = [(mask & (matrix > eps)).sum() for mask, matrix in zip(steady, new, strict=False)]
        assert list(-scores) == [*counts, 0]
    assert any(scores.any() for scores in found.values())


def test_the_adaptive_attack_beats_the_detector_that_it_knows():
    model, train, x = cnn(outputs=3), 0.4 + 0.2 * images(90), 0.4 + 0.2 * images(16)
    model[-1].bias -= model(train).mean(0)
    features, labels = represent(model, train, "germ"), torch.arange(90) % 2
    attack = Adaptive(class_gaussians(features.numpy(), classes(labels, 90)), 25, eps=0.2)
    detectors = km.detect.fit(features, labels, detectors="mahalanobis")

    def scores(batch):
        return detectors.score(represent(model, batch, "germ"))["mahalanobis"]

    np.testing.assert_allclose(attack.score(represent(model, x, "germ")), scores(x))
    aware, blind = (km.attacks.run(a, model, x) for a in (attack, "pgd:eps=0.2,step_size=0.05"))
    assert aware.success.sum() >= 14 and aware.linf.max() <= 0.2
    evading = np.median(scores(aware.adversarial[aware.success]))
    assert evading < np.median(scores(x)) < np.median(scores(blind.adversarial[blind.success]))

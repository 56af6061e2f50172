import copy
import dataclasses

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.claims import subject
from knowmat.contract.backends.live import Live
from tests.support import randomised
from tests.symmetry.zoo import Custom

WITNESSES = {"same_activations", "one_two_one", "hard_tanh", "close_functions"}


def mlp(activation=nn.ReLU):
    layers = [nn.Linear(6, 16), activation(), nn.Linear(16, 16), activation(), nn.Linear(16, 3)]
    return randomised(nn.Sequential(*layers))


def with_verdict(audit, verdict):
    return {name for name, finding in audit.items() if finding.verdict == verdict}


def test_every_claim_passes_on_the_built_in_networks():
    state = torch.get_rng_state()
    audit = km.audit()
    assert with_verdict(audit, "pass") == set(audit) and len(audit) == 29, audit
    assert audit.passed and torch.equal(state, torch.get_rng_state())


def test_a_users_model_is_left_as_found():
    model, x = mlp(), torch.randn(6)
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        audit = km.audit(model, x, seed=3)
    assert set(audit) - with_verdict(audit, "pass") == {"fold"}, audit
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


def test_claims_about_regions_do_not_apply_to_a_smooth_model():
    audit = km.audit(mlp(nn.GELU), torch.randn(1, 6))
    skipped = with_verdict(audit, "not applicable")
    assert audit.passed, audit
    assert {"germ", "coherence_one", "smooth_plus_jumps", "parity", "rescale"} <= skipped
    assert all(audit[name].note and audit[name].error is None for name in skipped)
    assert {"row_sums", "as_given", "teleport", "split"} | WITNESSES <= with_verdict(audit, "pass")
    assert f"{len(skipped)} not checked" in str(audit)


def test_autograd_is_no_oracle_for_a_model_that_detaches():
    model = Custom(lambda m, x: m.net(x) + x.detach()[:3], net=mlp(nn.Tanh))
    audit = km.audit(model, torch.randn(6))
    assert audit.passed and "detach" in audit["as_given"].note


def test_a_model_with_no_weights():
    audit = km.audit(nn.ReLU(), torch.tensor([1.0, -1.0, 2.0]))
    assert audit.passed and audit["permute"].verdict == "not applicable"


def scaled(rows):
    rows[0] *= 1 + 1e-6


def swapped(rows):
    rows[:, [0, 1]] = rows[:, [1, 0]]


def not_a_number(rows):
    rows[0, 0] = torch.nan


@pytest.mark.parametrize(
    ("corrupt", "caught", "missed"),
    [
        (scaled, {"row_sums", "probes", "autograd", "convexity", "hard_tanh"}, set()),
        (swapped, {"probes", "autograd", "as_given", "germ", "smooth_plus_jumps"}, {"row_sums"}),
        (not_a_number, {"row_sums", "teleport", "split", "convexity"}, set()),
    ],
)
def test_a_corrupted_matrix_fails(monkeypatch, corrupt, caught, missed):
    honest = km.KnowledgeMatrix.dense

    def dense(self):
        rows = honest(self)
        corrupt(rows)
        return rows

    monkeypatch.setattr(km.KnowledgeMatrix, "dense", dense)
    audit = km.audit(mlp(), torch.randn(6))
    assert not audit.passed and not audit
    assert caught <= with_verdict(audit, "fail") and missed <= with_verdict(audit, "pass"), audit


def test_a_wrong_split_of_the_crossings_fails(monkeypatch):
    """Smooth and jumps still add up, and the jumps still have zero row sums."""
    honest = km.crossings

    def crossings(*args):
        walk = honest(*args)
        wrong = {"smooth": walk.smooth + walk.jumps, "jumps": 0 * walk.jumps}
        return dataclasses.replace(walk, count=walk.hamming - 1, **wrong)

    monkeypatch.setattr("knowmat.claims.geometry.crossings", crossings)
    failed = with_verdict(km.audit(mlp(), torch.randn(6)), "fail")
    assert failed == {"integrated_gradients", "hamming_bound", "parity"}


def test_a_symmetry_that_changes_the_function_fails(monkeypatch):
    monkeypatch.setattr(
        km.symmetry, "permute", lambda m, x, seed: randomised(copy.deepcopy(m), seed=1)
    )
    assert with_verdict(km.audit(mlp(), torch.randn(6)), "fail") == {"permute"}


def test_a_symmetry_that_changes_nothing_fails(monkeypatch):
    monkeypatch.setattr(km.symmetry, "permute", lambda m, x, seed: copy.deepcopy(m))
    assert with_verdict(km.audit(mlp(), torch.randn(6)), "fail") == {"permute"}


def test_a_fault_in_the_live_kernels_fails(monkeypatch):
    honest = Live.pull_rows

    def pull_rows(self, quiver, seeds, out):
        honest(self, quiver, seeds, out)
        out.mul_(1.01)

    monkeypatch.setattr(Live, "pull_rows", pull_rows)
    assert with_verdict(km.audit(mlp(), torch.randn(6)), "fail") == {"as_given"}


def test_the_mirror_image_is_never_the_identity(monkeypatch):
    honest, moved = km.equivariance_defect, []

    def defect(model, x, action, *rest, **options):
        moved.append(not action(x).equal(x))
        return honest(model, x, action, *rest, **options)

    monkeypatch.setattr("knowmat.claims.identities.equivariance_defect", defect)
    audit = km.audit(nn.Sequential(nn.Flatten(), mlp()).eval(), torch.randn(1, 6, 1))
    assert audit["equivariance"].verdict == "pass" and moved == [True, True]


def test_a_model_whose_outputs_are_constant():
    model = mlp()
    nn.init.zeros_(model[-1].weight)
    audit = km.audit(model, torch.randn(6))
    assert audit.passed and "do not depend" in audit["integrated_gradients"].note, audit


def test_a_model_with_no_matrix_does_not_pass_on_the_witnesses_alone():
    edge = Custom(lambda m, x: m.net((1 - x).sqrt()), net=mlp()).eval()
    with pytest.raises(km.InvalidInput, match="domain"):
        km.audit(edge, torch.full((6,), 1 - 1e-6))
    no_chord = Custom(lambda m, x: m.net(torch.unique(x).view_as(x)), net=mlp()).eval()
    with pytest.raises(km.UnsupportedOperation, match="unique"):
        km.audit(no_chord, torch.randn(6))


def test_a_claim_that_is_too_large_says_so(monkeypatch):
    model = mlp()
    size = 8 * sum(p.numel() for p in model.parameters())
    monkeypatch.setattr(subject, "free_memory", lambda device: 2.5 * size)
    audit = km.audit(model, torch.randn(6))
    assert audit["widen"].verdict == "too large" and "memory" in audit["widen"].note
    assert audit["row_sums"].verdict == "pass"


def test_refusals():
    x = torch.randn(6)
    for arguments, cause in [
        ((None, x), "without a model"),
        ((mlp(),), "what input"),
        ((torch.relu, x), "nn.Module"),
        ((mlp(), torch.randn(2, 6)), "batch"),
    ]:
        with pytest.raises(km.InvalidInput, match=cause):
            km.audit(*arguments)
    with pytest.raises(km.TrainingMode):
        km.audit(nn.Sequential(nn.Linear(6, 6), nn.Dropout()), x)

"""A resumed store notices an edit that its first input does not show, and nothing else."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import knowmat as km
from knowmat.models.source import Source
from knowmat.runs.operations import change_since, record
from knowmat.runs.same_model import Witness
from knowmat.runs.store_keeper import _on_worker
from tests.stores import snapshot

NET = """
import torch
from torch import nn
from gate_of_net import gate

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(gate(x))

def build():
    return Net(2, 3)
"""
# Only the third reaches any limit.
X = torch.tensor([[0.5, 1.0], [1.0, 0.25], [9.0, 8.0], [0.75, 0.5], [7.0, 9.0]])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)


def run(gate, count, out="out", **options):
    sys.modules.pop("gate_of_net", None)
    shutil.rmtree("__pycache__", ignore_errors=True)
    Path("gate_of_net.py").write_text(f"import numpy, torch\ndef gate(z): return {gate}")
    return km.compute("net.py:build", X, out, count=count, **options)


@pytest.mark.parametrize(
    "gate",
    [
        "z.clamp(max={})",
        "torch.nn.functional.hardtanh(z, -1, {})",
        "torch.minimum(z, torch.tensor([{}, 20.0]))",
        "torch.minimum(z, torch.full_like(z, {}))",
        "torch.minimum(z, torch.from_numpy(numpy.float32([{}, 20])))",
        "z * (z < {})",
        "z.masked_fill(z > 5, {})",
    ],
)
def test_another_constant_is_refused(gate):
    run(gate.format(6), 3)
    before = snapshot(Path("out"))
    with pytest.raises(km.StoreError, match=r"its operation \d, \w+, took"):
        run(gate.format(6.01), 5)
    assert snapshot(Path("out")) == before
    assert len(run(gate.format(6), 5)) == 5


@pytest.mark.parametrize("options", [{}, {"group": [0, 0]}, {"half": True}])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("z.relu()", "torch.nn.functional.relu6(z)"),
        ("z.clamp(min=0)", "z.clamp(min=0, max=6)"),
        ("z / 2 if z.sum() > 5 else z", "z / 3 if z.sum() > 5 else z"),
        ("z.clamp(max=6) if z[0, 0] > 5 else z", "z.clamp(max=7) if z[0, 0] > 5 else z"),
        ("z.where(z < 6, z)", "z.where(z < 6, z.detach() * 1.001)"),
    ],
)
def test_an_edit_that_changes_a_later_matrix_is_refused(old, new, options):
    run(old, 4, **options)
    with pytest.raises(km.StoreError, match="another model"):
        run(new, 5, **options)


def test_another_spelling_resumes_and_becomes_the_record():
    run("z.clamp(0, 6)", 3)
    before = snapshot(Path("out/matrices"))
    assert len(run("z.relu().clamp(max=6)", 4)) == 4
    assert before.items() < snapshot(Path("out/matrices")).items()
    with pytest.raises(km.StoreError, match="clamp, took 6, and now takes 7"):
        run("z.relu().clamp(max=7)", 5)


def test_a_store_with_no_record_is_checked_on_every_input():
    run("z.clamp(max=6)", 4)
    Path("out/operations.safetensors").unlink()
    with pytest.raises(km.StoreError, match="gave '2' other outputs"):
        run("z.clamp(max=7)", 5)
    assert len(run("z.clamp(max=6)", 5)) == 5


def test_a_branch_on_the_inputs_size_is_tried():
    def model(gain):
        return lambda x: x.sum(1, keepdim=True) * (gain if x.shape[1] > 4 else 1)

    for length in (2, 3, 6):
        np.save(f"{length}.npy", np.ones((1, length), "float32"))
    km.compute(model(2), ["2.npy", "3.npy", "6.npy"], "out")
    with pytest.raises(km.StoreError, match="other outputs"):
        km.compute(model(3), ["2.npy", "3.npy", "6.npy"], "out")


def test_a_limit_in_a_model_of_several_inputs_is_noticed():
    def model(limit):
        return lambda a, b: a.clamp(max=limit) + b

    km.compute(model(6), (X, X), "out", count=3)
    with pytest.raises(km.StoreError, match="took 6, and now takes 7"):
        km.compute(model(7), (X, X), "out")


def test_a_moved_store_resumes_in_shards_with_another_back_end(monkeypatch):
    run("z.clamp(max=6)", 2)
    Path("moved").mkdir()
    for name in ("net.py", "out"):
        shutil.move(name, "moved")
    monkeypatch.chdir("moved")
    for shard in ("0/2", "1/2"):
        store = run("z.clamp(max=6)", 5, shard=shard, backend="dense", device="cpu")
    assert len(store) == 5


def test_a_worker_that_still_has_the_earlier_code_is_refused():
    run("z.clamp(max=6)", 1)
    source = Source.of("net.py:build", weights=None)
    model = source.load()
    known = source, model.fingerprint, Witness.of(model, X[:1]), Path("out"), (), None
    assert _on_worker(*known).name == model.name
    type(model.module).forward.__globals__["gate"] = lambda z: z.clamp(max=7)
    with pytest.raises(km.StoreError, match="restart the workers"):
        _on_worker(*known)


def change(old, new, x=X):
    def operations(function):
        found = record(lambda: function(x.clone()), [x])
        assert found.steps[-1].name == "return"
        return found

    return change_since(operations(old), lambda: operations(new))


class Cached(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(2.0).cos().to(x)
        out = torch.empty(x.shape)
        out[:, 0], out[:, 1] = x[:, 1], x[:, 0]
        return out * self.table


def test_caches_buffers_noise_and_moves_are_no_change():
    model = Cached()
    assert change(model, model) is None
    assert change(functional.relu, lambda x: functional.relu(x.to("cpu"), inplace=True)) is None
    noisy = lambda x: x + torch.from_numpy(np.random.default_rng().random(2))  # noqa: E731
    assert change(noisy, noisy) is None


def test_the_kernel_that_a_device_chooses_is_no_change():
    def attend(backend):
        def call(x):
            with nn.attention.sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(x, x, x)

        return call

    kinds = nn.attention.SDPBackend
    assert change(attend(kinds.MATH), attend(kinds.FLASH_ATTENTION), X[None, None]) is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_constants_in_torchscript_are_seen():
    def scripted(limit):
        return torch.jit.CompilationUnit(f"def f(x):\n    return x.clamp(max={limit})\n").f

    assert change(scripted(20.0), scripted(20.0)) is None
    assert "took 20, and now takes 30" in change(scripted(20.0), scripted(30.0)).text


def test_a_call_that_fails_does_not_pass_for_unchanged():
    kept = record(lambda: X.relu().clamp(max=6), [X])
    found = change_since(kept, lambda: record(lambda: X.relu().view(7), [X]))
    assert found and not found.is_in_the_code


def test_which_tensor_an_operation_reads_counts():
    def model(first):
        return lambda x: torch.where(x > 20, (x * 2, x * 3)[first], x)

    assert "takes other arguments" in change(model(0), model(1)).text


@given(st.integers(2, 3000), st.integers(0, 2999), st.sampled_from([0.0, -1e30, -torch.inf]))
def test_one_entry_of_a_constant_shows_and_rounding_does_not(size, at, masked):
    generator = torch.Generator().manual_seed(size)
    limits = torch.rand(size + 1, generator=generator) + 5
    limits[-1] = masked
    edited = limits.index_add(0, torch.tensor([at % size]), torch.ones(1))
    rounded = limits * (1 + 2e-7 * torch.randn(size + 1, generator=generator))
    x = torch.zeros(size + 1)
    assert change(lambda x: x.minimum(limits), lambda x: x.minimum(edited), x).of_constant
    assert change(lambda x: x.minimum(limits), lambda x: x.minimum(rounded), x) is None

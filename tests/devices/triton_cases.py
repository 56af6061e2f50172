"""The Triton back end, on a CUDA GPU or under the interpreter on an emulated one."""

import os

import pytest
import torch
from torch import nn
from torchvision.models.densenet import DenseNet
from torchvision.models.resnet import BasicBlock

import knowmat as km
from knowmat.contract.backends import gpu
from knowmat.contract.backends.gpu import runner
from tests.contract.test_live import RandomGraph
from tests.support import randomised, relative

IS_EMULATED = "KNOWMAT_TEST_DEVICE" in os.environ
GRAPHS = int(os.environ.get("KNOWMAT_TEST_GRAPHS", 6 if IS_EMULATED else 12))


@pytest.fixture(autouse=True)
def _no_trials_yet(monkeypatch):
    monkeypatch.setattr(gpu.Gpu, "trials", {})
    monkeypatch.setattr(gpu.Gpu, "has_failed", False)


def assert_live_is_dense(model, x):
    expected = km.matrix(model, x, backend="dense").dense()
    found = km.matrix(model.cuda(), x.cuda(), backend="live").dense()
    assert found.is_cuda
    assert relative(found.cpu(), expected) < 1e-5


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_graphs(seed):
    model = randomised(RandomGraph(seed, [17, 1, 150, 50][seed % 4]), seed=seed)
    assert_live_is_dense(model, torch.randn(model.shape))


def small_resnet():
    down = nn.Sequential(nn.Conv2d(20, 40, 1, 2), nn.BatchNorm2d(40))
    blocks = nn.Conv2d(3, 20, 3), nn.ReLU(), BasicBlock(20, 20), BasicBlock(20, 40, 2, down)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 90)
    return randomised(nn.Sequential(*blocks, *head), (3, 6, 5))


def test_a_resnet_through_its_cut_with_several_tiles_of_everything(monkeypatch):
    monkeypatch.setattr(runner, "TILE", runner.Tile(16, 16, 32))
    expanded, expand = [], runner.expand_in_place
    monkeypatch.setattr(runner, "expand_in_place", lambda *a: expanded.append(expand(*a)))
    assert_live_is_dense(small_resnet(), torch.randn(1, 3, 6, 5))
    assert expanded


def test_a_densenet():
    model = randomised(DenseNet(4, (2, 1), 8, 2, num_classes=20), (3, 8, 8))
    assert_live_is_dense(model, torch.randn(1, 3, 8, 8))


def test_a_batch():
    layers = nn.Conv1d(2, 4, 3, groups=2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 5)
    model, batch = randomised(nn.Sequential(*layers)), torch.randn(3, 2, 5)
    expected = km.matrices(model, batch)
    assert relative(km.matrices(model.cuda(), batch.cuda(), backend="live").cpu(), expected) < 1e-5


@pytest.fixture
def job(monkeypatch):
    """A function that runs a job which counts as large, and checks its result."""
    monkeypatch.setattr(gpu, "LEAST_WORK", 0)
    model, x = (
        randomised(nn.Sequential(nn.Linear(70, 200), nn.ReLU(), nn.Linear(200, 64))),
        torch.randn(70),
    )
    expected = km.matrix(model, x).dense()
    model, x = model.cuda(), x.cuda()

    def run():
        assert relative(km.matrix(model, x).dense().cpu(), expected) < 1e-5

    return run


@pytest.mark.parametrize(("live_seconds", "runs"), [(0.1, 3 + 2), (9, 3)])
def test_auto_tries_both_once_and_keeps_the_faster(job, monkeypatch, live_seconds, runs):
    calls, run = [], runner.run
    monkeypatch.setattr(runner, "run", lambda *a: calls.append(run(*a)))

    def timed(call, out):
        before = len(calls)
        call()
        return live_seconds if len(calls) > before else 1

    monkeypatch.setattr(gpu, "_timed", timed)
    job(), job()
    assert len(calls) == runs


@pytest.mark.parametrize("fault", ["failed", "disagree"])
def test_auto_warns_once_and_goes_on_without_a_faulty_kernel(job, monkeypatch, fault):
    def faulty(program, seeds, out, budget):
        if fault == "failed":
            raise RuntimeError("ptxas is missing")
        out.fill_(1)

    monkeypatch.setattr(runner, "run", faulty)
    with pytest.warns(RuntimeWarning, match=f"kernels {fault}") as said:
        job(), job()
    assert len(said) == 1

"""The Triton back end, on a CUDA GPU or under the interpreter on an emulated one."""

import os
import warnings
from unittest import mock

import pytest
import torch
import triton
from packaging.version import Version
from torch import nn
from torchvision.models.densenet import DenseNet
from torchvision.models.resnet import BasicBlock
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import knowmat as km
from knowmat.contract.backends import gpu
from knowmat.contract.backends.gpu import kernels, runner
from knowmat.contract.budget import Budget
from knowmat.contract.plan import Plan
from knowmat.core.pytorch import exact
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
    assert not gpu.Gpu.has_failed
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
    expanded, expand = [], runner.expand
    monkeypatch.setattr(runner, "expand", lambda *a: expanded.append(expand(*a)))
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
    assert not gpu.Gpu.has_failed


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


@pytest.fixture
def live_wins(monkeypatch):
    """Any job counts as large, and its trial finds the kernels faster."""
    monkeypatch.setattr(gpu, "LEAST_WORK", 0)
    seconds = iter([9, 9, 0, 0, 0])
    monkeypatch.setattr(gpu, "_timed", lambda call, out: (call(), next(seconds))[1])


class Launcher:
    """Calls `after` with the arguments of each launch of the kernel."""

    def __init__(self, kernel, after):
        self.kernel, self.after = kernel, after

    def __getitem__(self, grid):
        return lambda *args: (self.kernel[grid](*args), self.after(*args))


def residual_mlp():
    first, inner, narrow, last = (
        randomised(nn.Linear(*sides)).cuda() for sides in [(70, 40), (40, 40), (40, 8), (8, 100)]
    )

    def model(x):
        z = first(x).relu()
        return last(narrow(inner(z).relu() + z + z.roll(1)).relu())

    return model


@pytest.mark.parametrize(
    ("name", "backend"),
    [("stencil", "auto"), ("sums", "live"), ("emit", "live"), ("expand", "auto")],
)
def test_a_kernel_that_fails_in_the_job_gives_way_to_dense(monkeypatch, live_wins, name, backend):
    def spoil(*args):
        if backend == "live" or gpu.Gpu.trials:
            args[2 if name == "expand" else 0].fill_(torch.nan)
            raise RuntimeError("out of resources")

    model, x = residual_mlp(), torch.randn(70).cuda()
    expected = km.matrix(model, x, backend="dense").dense().cpu()
    monkeypatch.setattr(gpu, "_TILE_BYTES", 4 * 8 * 40)
    monkeypatch.setattr(kernels, name, Launcher(getattr(kernels, name), spoil))
    with pytest.warns(RuntimeWarning, match="kernels failed.*out of resources") as said:
        M = km.matrix(model, x, backend=backend)
        found = M.dense(), M.dense(), km.matrix(model, x).dense()
    assert all(relative(rows.cpu(), expected) < 1e-5 for rows in found)
    assert len(said) == 1


def test_the_trial_checks_the_product_of_a_cut(job, monkeypatch):
    monkeypatch.setattr(runner, "expand", lambda head, body, out: out.zero_())
    with pytest.warns(RuntimeWarning, match="disagree"):
        job()


def test_a_card_out_of_memory_goes_on_dense_and_may_be_tried_again(job, monkeypatch):
    def run(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(runner, "run", run)
    job()
    assert not gpu.Gpu.has_failed


@pytest.mark.skipif(Version(triton.__version__) < Version("3.5"), reason="reads Triton's own keys")
def test_the_trial_compiles_a_few_variants_and_jobs_no_others(monkeypatch, live_wins):
    variants, card = set(), make_backend(GPUTarget("cuda", 80, 32))
    for name in ("stencil", "sums", "emit", "expand"):
        kernel = getattr(kernels, name)
        compiled = JITFunction(kernel.fn, **kernel.kwargs) if IS_EMULATED else kernel
        bind = create_function_from_signature(compiled.signature, compiled.params, card)

        def note(*args, name=name, bind=bind):
            variants.add((name, *bind(*args)[1]))

        monkeypatch.setattr(kernels, name, Launcher(mock.MagicMock(), note))

    def backend(model, x):
        """No kernel runs, so its rows must not meet the self-check."""
        quiver = km.matrix(model.cuda(), x.cuda()).slope.quiver
        return gpu.Gpu(Plan(quiver, x.cuda(), ""), Budget(quiver, x.cuda(), None))

    def launch(live, rows):
        quiver, out = live.plan.quiver, live.plan.x.new_empty(1, rows, live.plan.x.numel() + 1)
        live.pull_rows(quiver, lambda a, b: out.new_ones(b - a, *quiver.shapes[-1]), out[..., :-1])
        live.expand_in_place(out.new_ones(rows, 1 + rows // 3), out[0, :, :-1])

    resnet = backend(small_resnet().insert(2, nn.MaxPool2d(2, 1)), torch.randn(1, 3, 7, 6))
    with warnings.catch_warnings(action="ignore"), exact(resnet.plan.x.device):
        resnet.pays_off(64, 1)
    tried = set(variants)
    assert len(tried) == 5
    for seed, rows in enumerate([1, 16, 17, 100, 1000, 1100]):
        model = randomised(RandomGraph(seed, 17), seed=seed)
        for live in backend(model, torch.randn(model.shape)), gpu.Gpu(resnet.plan, resnet.budget):
            with exact(resnet.plan.x.device):
                launch(live, rows)
            assert not live._is_broken
    assert variants == tried

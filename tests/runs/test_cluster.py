"""Real Dask processes. Each is given 127.0.0.1: left alone, Dask probes an outside address."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.runs import cost
from knowmat.runs.options import RunOptions
from knowmat.runs.runner import Run
from knowmat.runs.task_folder import TaskFolder
from tests.stores import assert_same, model_and_images, secant_matrix

distributed = pytest.importorskip("distributed")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextlib.contextmanager
def dask(program, *arguments, folder, **variables):
    command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *arguments, *LOOPBACK]
    variables |= {"DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False"}
    with open(folder / "dask.log", "a") as log:
        process = subprocess.Popen(command, cwd=folder, stderr=log, env=os.environ | variables)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler with one worker, and a way to start another."""
    folder = tmp_path_factory.mktemp("dask")
    file = folder / "scheduler.json"

    def worker(**variables):
        arguments = ["--scheduler-file", file, "--no-nanny", "--nthreads", "1"]
        return dask("worker", *arguments, folder=folder, TEST_LOADS="loads", **variables)

    with dask("scheduler", "--port", "0", "--scheduler-file", file, folder=folder) as scheduler:
        while not (file.exists() and file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)
        address = json.loads(file.read_text())["address"]
        with worker(), distributed.Client(address, set_as_default=False) as client:
            yield SimpleNamespace(address=address, client=client, worker=worker, folder=folder)


def test_two_workers_one_killed_midway_equal_the_local_run(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(cost, "BUNDLE_COUNT", 4)
    model, images = model_and_images(tmp_path, 80)
    local = km.compute(model, images, tmp_path / "local")
    with cluster.worker(TEST_KILL_AFTER="2") as victim:
        cluster.client.wait_for_workers(2)
        store = km.compute(model, images, tmp_path / "dask", scheduler=cluster.address)
        assert victim.wait(10) == -signal.SIGKILL
    assert_same(store, local, exactly=False)
    loads = (cluster.folder / "loads").read_text().split()
    assert len(loads) == len(set(loads)) == 2


def test_a_client_takes_the_callers_own_module_and_data_set(cluster, tmp_path):
    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x.relu())

    x = torch.randn(6, 4)
    x[2, 0] = torch.nan
    model, dataset = Own(4, 3), torch.utils.data.TensorDataset(x, torch.arange(6))
    with pytest.raises(km.KnowmatError, match="1 of 6 inputs failed") as error:
        km.compute(model, dataset, tmp_path, scheduler=cluster.client)
    assert list(error.value.failures) == ["2"]
    M = km.open_store(tmp_path)["5"]
    torch.testing.assert_close(M.dense()[:, :-1], model.weight.detach() * x[5].relu())
    plugins = cluster.client.run(lambda dask_worker: list(dask_worker.plugins))
    assert "knowmat" not in str(plugins)


def test_a_background_goes_to_the_workers(cluster, tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid()).double(), torch.randn(5, 4).double()
    store = km.compute(model, x[:2], tmp_path, baseline=x[2:], scheduler=cluster.client)
    torch.testing.assert_close(store["1"].dense(), secant_matrix(model, x[1:2], x[2:]))


def test_a_study_runs_stages_of_closures_with_one_setup(cluster, tmp_path):
    weight = torch.arange(3.0)

    def setup(device):
        return {"pid": os.getpid(), "device": str(device), "calls": []}

    def work(state, n):
        state["calls"].append(n)
        if n == 1:
            warnings.warn("steep", stacklevel=1)
        return state["pid"], state["device"], len(state["calls"]), weight / (1 / n)

    with Run(TaskFolder(tmp_path, "test", {}), RunOptions("cpu", scheduler=cluster.client)) as run:
        with pytest.warns(UserWarning, match="steep"):
            first = run.map("first", work, {"zero": 0, "one": 1}, setup)
        second = run.map("second", work, {"two": 2}, setup)
    assert list(first) == ["one"]
    assert "ZeroDivisionError" in run.failures["first: zero"]
    pid, device, calls, vector = second["two"]
    assert (pid != os.getpid(), device, calls, vector.tolist()) == (True, "cpu", 3, [0, 2, 4])


def test_faults_of_a_worker_stop_the_run_with_their_cause(cluster, tmp_path, monkeypatch):
    model, x = nn.Linear(2, 2), torch.ones(3, 2)
    with pytest.raises(km.InvalidInput, match="'cuda:99' is not usable"):
        km.compute(model, x, tmp_path / "a", scheduler=cluster.client, device="cuda:99")

    (tmp_path / "only_here.py").write_text("import torch\nclass Net(torch.nn.Linear): pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(km.InvalidInput, match=r"worker cannot import.*only_here"):
        km.compute(__import__("only_here").Net(2, 2), x, tmp_path / "b", scheduler=cluster.client)

    (tmp_path / "fickle.py").write_text(
        "import os, torch\ndef build():\n"
        "    torch.manual_seed(os.getpid())\n    return torch.nn.Linear(2, 2)"
    )
    with pytest.raises(km.StoreError, match="worker loaded other weights"):
        km.compute(f"{tmp_path}/fickle.py:build", x, tmp_path / "c", scheduler=cluster.client)


def test_workers_start_a_cluster_on_the_loopback_and_stop_it():
    def work(state, _):
        worker = distributed.get_worker()
        return os.getpid(), worker.address, worker.scheduler.address

    with Run(TaskFolder(None, "test", {}), RunOptions(workers=1)) as run:
        pid, *addresses = run.map("only", work, {"a": None})["a"]
    assert all(address.startswith("tcp://127.0.0.1:") for address in addresses)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_each_worker_claims_a_gpu_of_its_own(tmp_path, monkeypatch):
    from knowmat.runs import cluster

    monkeypatch.setattr(cluster.tempfile, "gettempdir", lambda: tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=i))

    def as_worker(claims):
        monkeypatch.setattr(cluster, "_GPU_CLAIMS", claims)
        return cluster.claim_gpu()

    first, second = {}, {}
    assert [as_worker(claims) for claims in (first, second, first, second)] == [0, 1, 0, 1]
    first[0].release()
    assert as_worker({}) == 0

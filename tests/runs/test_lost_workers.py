"""Workers that die, on clusters of real processes on the loopback.

Dask's 15 s for a lost worker are cut to less than any start takes.
"""

import multiprocessing
import os
import signal

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.runs.options import RunOptions
from knowmat.runs.runner import Run
from knowmat.runs.task_folder import TaskFolder

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


@pytest.fixture(autouse=True)
def _impatient_dask_whose_workers_start_quickly():
    settings = {
        "distributed.deploy.lost-worker-timeout": "1ms",
        "distributed.worker.multiprocessing-method": "forkserver",
    }
    with dask.config.set(settings):
        distributed.utils.get_mp_context()  # Its first call would replace the list below.
        modules = ["knowmat.runs.cluster", "knowmat.runs.compute", "torch._dynamo"]
        multiprocessing.set_forkserver_preload(modules)
        yield


@pytest.fixture
def no_restart(tmp_path):
    """A file. Once it exists, no worker can start."""
    flag = tmp_path / "no-restart"
    script = f"import os\nif os.path.exists({str(flag)!r}): raise MemoryError"
    with dask.config.set({"distributed.worker.preload": [script]}):
        yield flag


def own_cluster(**scheduler):
    return distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0", **scheduler},
    )


def test_only_the_input_that_kills_workers_fails(tmp_path):
    driver = os.getpid()

    class Rows(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            if index == 2 and os.getpid() != driver:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    model, x = nn.Linear(4, 3), torch.randn(6, 4)
    with pytest.raises(km.KnowmatError, match=r"1 of 6 inputs failed[\s\S]*died") as error:
        km.compute(model, Rows(x, torch.arange(6)), tmp_path, workers=1)
    assert list(error.value.failures) == ["2"]
    store = km.open_store(tmp_path)
    assert sorted(store) == ["0", "1", "3", "4", "5"]
    for name, matrix in store.items():
        torch.testing.assert_close(matrix.dense()[:, :-1], model.weight.detach() * x[int(name)])


def test_a_scheduler_blames_no_task_that_waited_and_forgives_one_death(tmp_path):
    def work(_, n):
        if n == 1 or (n == 2 and not (tmp_path / "once").exists()):
            (tmp_path / ("once" if n == 2 else "always")).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        own_cluster(allowed_failures=1) as cluster,
        Run(TaskFolder(None, "test", {}), RunOptions(scheduler=cluster.scheduler_address)) as run,
    ):
        found = dict(run.map("all", work, {str(n): n for n in range(5)}))
    assert found == {"0": 0, "2": 2, "3": 3, "4": 4} and list(run.failures) == ["all: 1"]


def test_a_model_that_kills_workers_as_it_loads_ends_the_run():
    def setup(device):
        os.kill(os.getpid(), signal.SIGKILL)

    with (
        Run(TaskFolder(None, "test", {}), RunOptions(workers=1)) as run,
        pytest.raises(km.KnowmatError, match="dying before they begin a task"),
    ):
        run.map("all", max, {"a": 1, "b": 2}, setup)


def lose_every_worker(options, flag, folder):
    def work(_, n):
        if n == 1:
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    with Run(TaskFolder(folder, "test", {}), options) as run:
        run.map("first", work, {"0": 0})
        run.map("second", work, {"0": 0, "1": 1, "2": 2})


def test_workers_that_cannot_start_again_end_the_run_and_it_resumes(no_restart, tmp_path):
    with pytest.raises(km.KnowmatError, match="did not start again"):
        lose_every_worker(RunOptions(workers=1), no_restart, tmp_path / "out")
    with Run(TaskFolder(tmp_path / "out", "test", {})) as run:
        assert dict(run.map("first", lambda *_: "again", {"0": 0})) == {"0": 0}


def test_a_scheduler_that_has_lost_all_its_workers_ends_the_run(no_restart):
    with (
        own_cluster() as cluster,
        dask.config.set({"distributed.scheduler.no-workers-timeout": "1ms"}),
        pytest.raises(km.KnowmatError, match="no workers left"),
    ):
        lose_every_worker(RunOptions(scheduler=cluster.scheduler_address), no_restart, None)

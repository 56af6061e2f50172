"""Limits on memory give `TooLarge`, not a kill. The control groups here are folders of files."""

import os

import psutil
import pytest
import torch

import knowmat as km
from knowmat.core import limits
from knowmat.runs.options import RunOptions
from knowmat.runs.runner import Run
from knowmat.runs.task_folder import TaskFolder

GB = 1 << 30
AMPLE = 1000 * GB
VERSIONS = {
    1: ("5:cpu,cpuacct:/\n4:memory:/job/step\n0::/", "memory", "limit_in_bytes", "usage_in_bytes"),
    2: ("0::/job/step", "", "max", "current"),
}


@pytest.fixture(autouse=True)
def _no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "_MOUNT", tmp_path)
    monkeypatch.setattr(limits, "_workers", 1)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def set_limit(root, version, group, limit, used, cached=0):
    membership, controller, limit_file, usage_file = VERSIONS[version]
    (root / "cgroup").write_text(membership + "\n")
    folder = root / controller / group
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"memory.{limit_file}").write_text(f"{limit}\n")
    (folder / f"memory.{usage_file}").write_text(f"{used}\n")
    prefix = "inactive_file 1\ntotal_" if version == 1 else ""
    (folder / "memory.stat").write_text(f"anon 5\n{prefix}inactive_file {cached}\n")


def result_of_40_megabytes():
    return km.matrix(lambda x: x[:100], torch.ones(100_000)).dense()


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("group", ["job/step", "job", ""], ids=["own", "parent", "container"])
def test_a_control_group_counts_all_its_processes(tmp_path, version, group):
    set_limit(tmp_path, version, "job/step", "max" if version == 2 else 2**63 - 4096, GB)
    assert limits.own_share(AMPLE) == AMPLE
    set_limit(tmp_path, version, group, 64 * GB, used=60 * GB, cached=10 * GB)
    assert limits.own_share(AMPLE) == 14 * GB
    set_limit(tmp_path, version, group, 64 * GB, used=64 * GB - 30_000_000)
    with pytest.raises(km.TooLarge, match="30 MB of memory is free"):
        result_of_40_megabytes()


@pytest.mark.parametrize(
    ("settings", "gigabytes", "tasks"),
    [
        ({"MEM_PER_NODE": 32768}, 32, 1),
        ({"MEM_PER_CPU": 16384}, 16, 1),
        ({"MEM_PER_CPU": 4096, "CPUS_PER_TASK": 4}, 16, 1),
        ({"MEM_PER_CPU": 4096, "CPUS_ON_NODE": 8, "CPUS_PER_TASK": 2}, 32, 1),
        ({"MEM_PER_CPU": 4096, "CPUS_ON_NODE": 8, "STEP_TASKS_PER_NODE": "4(x2),3"}, 32, 4),
    ],
)
def test_slurm(monkeypatch, settings, gigabytes, tasks):
    for name, value in settings.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    expected = gigabytes * GB / tasks - psutil.Process().memory_info().rss
    assert limits.own_share(AMPLE) == pytest.approx(expected, abs=GB / 100)


def test_a_job_that_is_full_refuses(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "10")
    with pytest.raises(km.TooLarge, match="0 B of memory is free"):
        result_of_40_megabytes()


def test_workers_share_what_is_left(tmp_path):
    set_limit(tmp_path, 2, "job", 64 * GB, used=64 * GB - 100_000_000)
    assert result_of_40_megabytes().shape == (100, 100_001)
    limits.share_among(4)
    with pytest.raises(km.TooLarge, match="25 MB of memory is free"):
        result_of_40_megabytes()


def test_local_workers_know_their_number():
    with Run(TaskFolder(None, "test", {}), RunOptions(workers=2, progress=False)) as run:
        shares = run.map("share", lambda _, free: limits.own_share(free), {"task": 1000})
    assert shares["task"] == 500

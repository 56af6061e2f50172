"""Real processes, killed, interrupted, short of disk, and racing each other."""

import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import knowmat as km
from tests.stores import assert_same, model_and_images, result_files, snapshot

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

COUNT = 96


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """run(job, ...) runs `knowmat compute` for all the jobs at once: [(exit code, output)]."""
    folder = tmp_path_factory.mktemp("forked")
    command = ["compute", *map(str, model_and_images(folder, COUNT))]
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("forker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    ) as server:

        def run(*jobs):
            for number, job in enumerate(jobs):
                job["arguments"] = [*command, "-o", str(job.pop("out")), *job.get("flags", ())]
                job["log"] = str(folder / f"{number}.log")
            print(json.dumps(jobs), file=server.stdin, flush=True)
            codes = json.loads(server.stdout.readline())
            return [(c, Path(job["log"]).read_text()) for c, job in zip(codes, jobs, strict=True)]

        yield run


@pytest.fixture(scope="module")
def whole(run, tmp_path_factory):
    """The store of an uninterrupted run, and the steps that it took."""
    out = tmp_path_factory.mktemp("whole")
    [(code, output)] = run({"out": out, "steps": -1})
    assert code == 0, output
    return km.open_store(out), int(re.search(r"steps: (\d+)", output)[1])


def finished(out):
    return {path: stamp for path, stamp in snapshot(out).items() if path in result_files(out)}


def resumes(run, out, whole):
    kept = finished(out)
    [(code, output)] = run({"out": out})
    assert code == 0, output
    assert kept.items() <= finished(out).items()
    assert sorted(os.listdir(out / "matrices")) == [p.name for p in result_files(whole[0].folder)]
    assert_same(km.open_store(out), whole[0])


def test_twenty_kills_at_random_moments(run, whole, tmp_path):
    moments, kept, mid_write = random.Random(0), {}, 0
    for _ in range(20):
        steps = moments.randint(1, whole[1] // 8)
        [(code, output)] = run({"out": tmp_path, "signal": signal.SIGKILL, "steps": steps})
        assert code == -signal.SIGKILL, output
        assert kept.items() <= finished(tmp_path).items()
        kept = finished(tmp_path)
        mid_write += any(tmp_path.glob("matrices/.*"))
        if kept:
            store = km.open_store(tmp_path)
            assert len(store) + store.pending == COUNT
    assert mid_write >= 5
    assert 5 <= len(kept) < COUNT // 4
    resumes(run, tmp_path, whole)


def test_ctrl_c(run, whole, tmp_path):
    [(code, output)] = run({"out": tmp_path, "signal": signal.SIGINT, "steps": whole[1] // 2})
    assert code == 130
    assert "same command to resume" in output
    assert "Traceback" not in output
    assert 0 < len(km.open_store(tmp_path)) < COUNT
    assert not any(tmp_path.glob("matrices/.*"))
    resumes(run, tmp_path, whole)


def test_a_full_disk(run, whole, tmp_path):
    run({"out": tmp_path, "signal": signal.SIGKILL, "steps": whole[1] // 2})
    [(code, output)] = run({"out": tmp_path, "file_limit": 10_000})
    assert code == 1
    assert re.search(r"Error: Cannot write \S+safetensors.*Free some space", output)
    assert "Traceback" not in output
    assert not any(tmp_path.glob("matrices/.*"))
    resumes(run, tmp_path, whole)


def test_two_shards_at_once(run, whole, tmp_path):
    ends = run(*({"out": tmp_path, "flags": ["--shard", f"{i}/2"]} for i in range(2)))
    for code, output in ends:
        assert code == 0, output
        assert f"{COUNT // 2} computed" in output
    assert_same(km.open_store(tmp_path), whole[0], exactly=False)
    assert "0 computed" in run({"out": tmp_path})[0][1]


def test_of_two_different_runs_started_at_once_one_is_refused(run, tmp_path):
    ends = run(*({"out": tmp_path, "flags": ["--classes", classes]} for classes in "01"))
    assert sorted(code for code, _ in ends) == [0, 1]
    assert "another run: classes" in max(ends)[1]
    assert len({matrix.classes for matrix in km.open_store(tmp_path).values()}) == 1

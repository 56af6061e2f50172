import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import knowmat as km
from knowmat.runs.options import RunOptions
from knowmat.runs.runner import Run, Unfinished
from knowmat.runs.task_folder import TaskFolder
from knowmat.runs.values import pack, unpack
from tests.stores import flip, snapshot, with_next_version

TASKS = {f"task {n}": n for n in range(7)}


def squares(folder, where=None, settings=None, bad=()):
    """The run, its results, and the arguments that were really worked on."""
    calls = []

    def work(state, n):
        calls.append(n)
        if n in bad:
            raise ValueError(f"no {n}")
        return {"square": n * n, "vector": torch.full((n,), state)}

    with Run(TaskFolder(folder, "squares", settings or {"seed": 0}), where) as run:
        return run, run.map("first", work, TASKS, setup=lambda device: 0.5), calls


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = st.sampled_from(["tensor", "dict", 3, (1, 2)])


@given(
    st.recursive(leaves, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(keys, v)),
)
def test_values_come_back_as_they_were(value):
    tree, tensors = pack(value)
    assert repr(unpack(tree, tensors.get)) == repr(value)


@pytest.mark.parametrize("kept", [False, True])
def test_tensors_arrays_and_nan_come_back(tmp_path, kept):
    tensors = [torch.ones(3, dtype=torch.bool), torch.randn(4, 3).T, torch.tensor(2.0).bfloat16()]
    value = tensors, np.arange(6.0)[::-2], np.float32(1.5), math.nan, torch.zeros(0, 2)
    with Run(TaskFolder(tmp_path if kept else None, "kinds", {})) as run:
        back = run.map("only", lambda state, _: value, {"a": None})["a"]
    expected = (tensors, np.array([5.0, 3, 1]), 1.5, *value[3:])
    torch.testing.assert_close(back, expected, rtol=0, atol=0, equal_nan=True)
    assert isinstance(back[1], np.ndarray)


def test_a_failure_is_named_and_only_it_is_retried(tmp_path):
    run, results, _ = squares(tmp_path, bad={2})
    assert list(results) == [name for name in TASKS if name != "task 2"]
    with pytest.raises(km.KnowmatError, match=r"1 of 7 (.|\n)*task 2: ValueError: no 2"):
        run.raise_failures()
    run, results, calls = squares(tmp_path)
    assert (calls, run.failures) == ([2], {})
    assert [result["square"] for result in results.values()] == [n * n for n in range(7)]
    assert results["task 3"]["vector"].tolist() == [0.5] * 3


def test_damaged_results_are_recomputed_and_newer_ones_refused(tmp_path):
    squares(tmp_path)
    empty, cut, flipped, newer, *_ = sorted((tmp_path / "tasks").iterdir())
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-3])
    flip(flipped, -20)
    assert len(squares(tmp_path)[2]) == 3
    with_next_version(newer)
    with pytest.raises(km.StoreError, match="version 4"):
        squares(tmp_path)


def test_other_settings_are_refused_even_without_the_manifest(tmp_path):
    squares(tmp_path, settings={"attack": {"steps": 10}})
    before = snapshot(tmp_path)
    with pytest.raises(km.StoreError, match="attack steps: was 10, now 20"):
        squares(tmp_path, settings={"attack": {"steps": 20}})
    assert snapshot(tmp_path) == before
    (tmp_path / "knowmat.json").unlink()
    with pytest.raises(km.StoreError, match="other settings"):
        squares(tmp_path, settings={"attack": {"steps": 20}})


def test_a_run_with_no_result_leaves_the_folder_free(tmp_path):
    squares(tmp_path, settings={"seed": 1}, bad=range(7))
    assert len(squares(tmp_path)[1]) == 7


def test_the_last_shard_has_all_results_and_all_failures(tmp_path):
    run, _, calls = squares(tmp_path, RunOptions(shard="2/3"))
    assert (calls, run.pending) == ([2, 5], 5)
    with pytest.raises(Unfinished):
        run.require_all_shards()
    squares(tmp_path, RunOptions(shard=(0, 3)), bad={3})
    run, results, calls = squares(tmp_path, RunOptions(shard="1/3"))
    run.require_all_shards()
    assert (calls, len(results), list(run.failures)) == ([1, 4], 6, ["first: task 3"])


def test_stages_share_a_setup_and_a_finished_run_needs_none(tmp_path):
    loads = []
    for _ in range(2):
        with Run(TaskFolder(tmp_path, "stages", {})) as run:
            first = run.map("first", lambda state, n: n + 1, TASKS, loads.append)
            second = run.map("second", lambda state, n: 2 * n, first, loads.append)
        assert list(second.values()) == [2, 4, 6, 8, 10, 12, 14]
        assert loads == [None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "4/4"}, "0 to N - 1"),
        ({"shard": "1"}, "I/N"),
        ({"shard": (-1, 2)}, "I/N"),
        ({"workers": 0}, "1 or more"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "only one"),
        ({"scheduler": 8786}, "Client"),
        ({"device": "gpu"}, "not usable"),
    ],
)
def test_bad_run_options_are_refused(tmp_path, options, message):
    with pytest.raises(km.InvalidInput, match=message):
        squares(tmp_path, RunOptions(**options))


def test_progress_gives_the_time_left_on_stderr(capsys):
    squares(None)
    out, err = capsys.readouterr()
    assert not out
    assert re.match(r"first: 1 of 7, about [\d.]+ \w+ left\n", err)
    squares(None, RunOptions(progress=False))
    assert capsys.readouterr().err == ""

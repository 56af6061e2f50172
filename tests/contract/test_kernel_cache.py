"""A kernel runs whatever becomes of the disk under its cache."""

import errno
import os
import runpy

import numba
import pytest
from numba.core import caching

SOURCE = """
from knowmat.contract.backends.live.threads import kernel

@kernel
def shifted(n):
    return n + {}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Defines a kernel afresh, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "made.py"

    def load(shift=1):
        if not path.exists() or path.read_text() != SOURCE.format(shift):
            path.write_text(SOURCE.format(shift))
        return runpy.run_path(str(path), run_name=__name__)["shifted"]

    return load


def failing(number, suffix=""):
    def open_or_fail(path, mode="r"):
        if suffix in str(path) and (mode == "wb" or number == errno.EIO):
            raise OSError(number, os.strerror(number))
        return open(path, mode)

    return open_or_fail


def is_cached(kernel):
    assert kernel(1) == 2
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO])
def test_a_failing_disk_runs_uncached_until_it_is_mended(load, monkeypatch, number):
    with monkeypatch.context() as patch:
        patch.setattr(caching, "open", failing(number), raising=False)
        assert not is_cached(load())
    assert [is_cached(load()) for _ in range(2)] == [False, True]


def test_a_half_written_cache_never_serves_an_older_version(load, monkeypatch):
    assert load(1)(1) == 2
    monkeypatch.setattr(caching, "open", failing(errno.EDQUOT, ".nbc"), raising=False)
    assert [load(10)(1) for _ in range(2)] == [11, 11]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("length", [0, 40])
def test_a_file_cut_short_is_replaced(load, tmp_path, suffix, length):
    load()(1)
    os.truncate(next(tmp_path.rglob(f"*.{suffix}")), length)
    assert [is_cached(load()) for _ in range(3)][::2] == [False, True]

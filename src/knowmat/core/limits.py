"""The memory limits that a container or a SLURM job sets, and the workers that share them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# For each controller, which version 2 leaves unnamed: the files of its limit and its usage, and
# the entry of memory.stat for the cached files that the kernel drops before it kills.
_FILES = {
    "": ("memory.max", "memory.current", "{}active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}active_file"),
}
_NO_LIMIT = 1 << 60

_workers = 1


def share_among(workers: int) -> None:
    """Say that this process is one of so many workers on its machine."""
    global _workers
    _workers = max(1, workers)


def own_share(free: int) -> int:
    """What this process may take of the machine's `free` bytes.

    Workers ask at the same moment and fill their memory later, so each gets an equal part.
    """
    workers = max(_workers, _slurm_number("STEP_TASKS_PER_NODE"))
    return max(0, min([free, *_room_in_groups(), *_room_in_job(workers)])) // workers


def _room_in_groups() -> Iterator[int]:
    """What is left under each limit from this process's control group up to the root."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in _FILES.keys() & controllers.split(","):
            limit_file, usage_file, cached = _FILES[controller]
            group = Path(path.lstrip("/"))
            for part in (group, *group.parents):
                folder = _MOUNT / controller / part
                limit, usage = _read(folder / limit_file), _read(folder / usage_file)
                if limit.isdigit() and int(limit) < _NO_LIMIT:
                    entry = rf"^{cached.format('(?:in)?')} (\d+)"
                    sizes = re.findall(entry, _read(folder / "memory.stat"), re.MULTILINE)
                    used = int(usage or 0) - sum(map(int, sizes))
                    yield int(limit) - max(used, _resident(psutil.Process()))


def _room_in_job(workers: int) -> Iterator[int]:
    """Some clusters set no control group, and kill a job whose processes' sizes add up too far."""
    cpus = _slurm_number("CPUS_ON_NODE") or _slurm_number("CPUS_PER_TASK") or 1
    megabytes = _slurm_number("MEM_PER_NODE") or _slurm_number("MEM_PER_CPU") * cpus
    if megabytes:
        # The other workers hold the same model, so they are about as large as this one.
        process = psutil.Process()
        driver = process.parent() if _workers > 1 else None
        yield (megabytes << 20) - workers * _resident(process) - _resident(driver)


def _slurm_number(name: str) -> int:
    """0 if it is not set. Of a list for several nodes, such as "4(x2),3", the first."""
    found = re.match(r"\d+", os.environ.get(f"SLURM_{name}", ""))
    return int(found[0]) if found else 0


def _resident(process: psutil.Process | None) -> int:
    with suppress(psutil.Error):
        return 0 if process is None else process.memory_info().rss
    return 0


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""

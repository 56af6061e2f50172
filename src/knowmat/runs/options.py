"""Where a run's tasks are carried out. None of it is part of a run's identity."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from knowmat.core.arguments import whole
from knowmat.core.devices import usable_device
from knowmat.core.errors import InvalidInput

T = TypeVar("T")


@dataclass(frozen=True)
class RunOptions:
    """The options that `compute` and the studies share.

    Attributes:
        device: a PyTorch device's name. On a Dask worker, "cuda" is a GPU of the worker's own.
        workers: the size of a Dask cluster to start on this machine's loopback.
        scheduler: a running Dask scheduler's address, or a `distributed.Client`.
        shard: (I, N) or "I/N", for the tasks at positions I, I + N, ..., counting from 0.
        progress: whether to report on stderr.
    """

    device: str | None = None
    workers: int | None = None
    scheduler: Any = None
    shard: tuple[int, int] | str | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        if self.workers is not None and self.scheduler is not None:
            raise InvalidInput(
                "workers starts a cluster on this machine, and scheduler joins one that is "
                "running. Give only one of them."
            )
        if self.workers is not None:
            whole(self.workers, "workers", 1)
        joinable = isinstance(self.scheduler, str | None) or hasattr(self.scheduler, "submit")
        if not joinable:
            raise InvalidInput(
                "scheduler takes an address or a Dask Client, not a "
                f"{type(self.scheduler).__name__}. For a cluster object, pass Client(cluster)."
            )
        _parse_shard(self.shard)

    @property
    def uses_dask(self) -> bool:
        return self.workers is not None or self.scheduler is not None

    def local_device(self) -> torch.device | None:
        """The device of this process. With Dask, `device` is meant for the workers alone."""
        return None if self.uses_dask else usable_device(self.device)

    def share(self, tasks: Sequence[T]) -> Sequence[T]:
        """This shard's tasks."""
        index, count = _parse_shard(self.shard)
        return tasks[index::count]


def _parse_shard(shard: tuple[int, int] | str | None) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InvalidInput(
            f"shard must be I/N with I from 0 to N - 1, not {text!r}. Four shards are 0/4, 1/4, "
            "2/4 and 3/4 (sbatch --array=0-3)."
        )
    return int(match[1]), int(match[2])

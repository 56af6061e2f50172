"""Files that appear whole or not at all, whenever the writer is killed."""

import contextlib
import errno
import os
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil
import xxhash

from knowmat.core.errors import StoreError

_SUFFIX = ".knowmat-partial"
_ABANDONED_SECONDS = 6 * 3600


class WriteFailed(StoreError):
    """The disk is full or refuses writes, so no later result would be saved either."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors into a `WriteFailed` that names `path`."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space" if full else "Check the path and its permissions"
        raise WriteFailed(
            f"Cannot write {path}: {error.strerror or error}. {fix}, then run it again; "
            "finished results are kept."
        ) from error


@contextlib.contextmanager
def replacing(path: Path, *, keep_existing: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the name `path` once it is complete and on the disk."""
    partial = path.parent / f".{_host()}-{os.getpid()}-{secrets.token_hex(4)}{_SUFFIX}"
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_existing:
                _link(partial, path)
            else:
                os.replace(partial, path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def remove_abandoned(folder: Path) -> None:
    """Delete what killed writers left in `folder`, and nothing that is still being written."""
    for partial in folder.glob(f".*-*-*{_SUFFIX}"):
        host, pid, _ = partial.name[1:].split("-", 2)
        with contextlib.suppress(OSError, ValueError):
            dead = host == _host() and not psutil.pid_exists(int(pid))
            if dead or time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def _link(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError:  # Either another writer came first, or the file system has no hard links.
        if not path.exists():
            os.replace(partial, path)


def _host() -> str:
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())

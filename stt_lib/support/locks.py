"""Locks between processes that also hold on file systems whose own locks fail or have no effect."""

import errno
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import Literal

import psutil
from filelock import BaseFileLock, FileLock, SoftFileLease

_NETWORK_FILE_SYSTEMS = re.compile(r"nfs|cifs|smb|afp|afs|lustre|gpfs|beegfs|ceph|gluster|panfs|weka|dvs|9p|fuse\.")
_UNSUPPORTED_ERRNOS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
_POLL_SECONDS = 0.005


def make_lock(path: Path, timeout: float = -1) -> BaseFileLock:
    """An exclusive lock. Creates the file `path` if it is missing.

    On a network file system, flock may succeed without excluding other hosts. There, and where flock fails, the lock
    is a lease file beside `path`, which its holder keeps renewing and which others take over if the holder is killed.
    """
    if not os.path.lexists(path):
        path.touch()
    if _is_on_network(path.parent) or not supports_locking(path, "flock"):
        return SoftFileLease(path.with_suffix(".lease"), timeout=timeout, poll_interval=_POLL_SECONDS)
    return FileLock(path, timeout=timeout, poll_interval=_POLL_SECONDS)


@cache
def supports_locking(path: Path, function: Literal["flock", "lockf"]) -> bool:
    """Whether that function of `fcntl` works on the existing file `path`. filelock needs flock, and SQLite lockf."""
    if sys.platform == "win32":
        return True
    import fcntl

    with path.open("rb") as file:
        try:
            getattr(fcntl, function)(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # EAGAIN only means that another process holds the lock
            return error.errno not in _UNSUPPORTED_ERRNOS
    return True


@cache
def _is_on_network(directory: Path) -> bool:
    resolved = directory.resolve()
    if resolved.drive.startswith("\\\\"):  # a Windows share
        return True
    mounts = [mount for mount in psutil.disk_partitions(all=True) if resolved.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))  # a later mount hides an earlier one
    return bool(_NETWORK_FILE_SYSTEMS.search(innermost.fstype.lower())) or "remote" in innermost.opts.split(",")

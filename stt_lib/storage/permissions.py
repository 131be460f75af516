"""Keep other users from reading the cache."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

_CACHE_NAMES = re.compile(
    r"cache\.(sqlite.*|lock|lease)|uploads|bench-.*|(matrices|int8|tensors|places|sample.*|t5|timings)-v1"
)
_GROUP_SHARED_BITS = stat.S_ISGID | stat.S_IWGRP


def restrict_permissions(directory: Path) -> None:
    """Make the cache's files private to the owner, or to the group if `directory` is setgid and group-writable.

    `directory` itself is restricted too, unless it is sticky or holds other files, as /tmp does.
    """
    with suppress(OSError):
        directory_mode = directory.stat().st_mode
        is_group_shared = directory_mode & _GROUP_SHARED_BITS == _GROUP_SHARED_BITS
        denied_bits = stat.S_IRWXO if is_group_shared else stat.S_IRWXO | stat.S_IRWXG
        names = [name for name in os.listdir(directory) if not name.startswith(".")]
        paths = [directory / name for name in names if _CACHE_NAMES.fullmatch(name)]
        if len(paths) == len(names) and not directory_mode & stat.S_ISVTX:
            paths.append(directory)
        for path in paths:
            with suppress(OSError):  # it may belong to another user
                if (mode := path.stat().st_mode) & denied_bits:
                    path.chmod(stat.S_IMODE(mode) & ~denied_bits)

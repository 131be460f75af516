"""The cache and output directories on file systems whose locks fail or have no effect."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from stt_lib.storage.store import Cache

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs cc and LD_PRELOAD")

# Loaded into the test's child processes. A lock call fails with the errno in a variable, or does nothing if that is 0.
LOCK_STUB_SOURCE = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int fail(const char *variable) {
    errno = atoi(getenv(variable));
    return errno ? -1 : 0;
}

int stub_fcntl(int fd, int command, struct flock *argument) {
    if (command != F_GETLK && command != F_SETLK && command != F_SETLKW)
        return syscall(SYS_fcntl, fd, command, argument);
    if (command == F_GETLK)
        argument->l_type = F_UNLCK;
    return fail("FCNTL_ERRNO");
}

int stub_flock(int fd, int operation) {
    return getenv("FLOCK_ERRNO") ? fail("FLOCK_ERRNO") : syscall(SYS_flock, fd, operation);
}

__asm__(".globl fcntl, fcntl64, flock; .set fcntl, stub_fcntl; .set fcntl64, stub_fcntl; .set flock, stub_flock");
"""

WORKER_SCRIPT = """
import os, sys
from pathlib import Path
from types import SimpleNamespace

import psutil

from stt_lib.storage.maintenance import measure_entries, prune_cache
from stt_lib.storage.store import Cache
from stt_lib.support.outputs import write_files

directory, name = Path(sys.argv[1]), sys.argv[2]
mount = SimpleNamespace(mountpoint="/", fstype=os.environ["FILE_SYSTEM"], opts="rw")
psutil.disk_partitions = lambda all: [mount]
print("ready", flush=True)
sys.stdin.read()
for position in range(20):
    Cache(directory).write([(name.encode(), position, name.encode() * 3000)], "retained")
    assert measure_entries(Cache(directory, readonly=True))["retained"][0] > position
    if position % 5 == 0:
        Cache(directory).write([(f"pruned by {name}".encode(), 0, b"1")], name)
        prune_cache(directory, [name])
write_files(directory.parent / "output", {name: name})
"""


@pytest.fixture(scope="module")
def lock_stub_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("stub") / "locks.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", path, "-"], input=LOCK_STUB_SOURCE, text=True, check=True)
    return path


@pytest.mark.parametrize(
    "variables",
    [
        {"FILE_SYSTEM": "lustre", "FCNTL_ERRNO": errno.ENOSYS, "FLOCK_ERRNO": errno.ENOSYS},
        {"FILE_SYSTEM": "nfs", "FCNTL_ERRNO": 0, "FLOCK_ERRNO": 0},
        {"FILE_SYSTEM": "unknown", "FCNTL_ERRNO": errno.ENOLCK, "FLOCK_ERRNO": errno.ENOLCK},
        {"FILE_SYSTEM": "unknown", "FCNTL_ERRNO": errno.EOPNOTSUPP},
    ],
    ids=["network, locks fail", "network, locks have no effect", "local, locks fail", "local, only flock works"],
)
def test_concurrent_processes_lose_nothing_without_working_locks(cache, lock_stub_library, variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    environment["LD_PRELOAD"] = str(lock_stub_library)
    names = ["a", "b", "c"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-W", "error", "-c", WORKER_SCRIPT, cache]
    workers = [subprocess.Popen([*command, name], env=environment, **pipes) for name in names]
    try:
        assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 3
        for worker in workers:
            worker.stdin.close()  # starts all three at once
        exit_codes = [worker.wait(timeout=60) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.stdout.read() for worker in workers] == [""] * 3
    assert exit_codes == [0] * 3
    for name in names:
        assert next(Cache(cache).read([name.encode()], 20)) == dict.fromkeys(range(20), name.encode() * 3000)
        assert (cache.parent / "output" / name).read_text() == name

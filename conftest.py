"""For tests, doctests and notebooks alike: a separate cache, and none of the user's data or keys."""

import os
import shutil
import signal
import tempfile


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # a worker inherits all this
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C, as would its children
    directory = tempfile.mkdtemp(prefix="stt-tests-")
    config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    for name in ("CACHE", "DATA", "EXPORT", "HOME"):
        os.environ[f"STT_{name}"] = f"{directory}/{name.lower()}"
    if config.getoption("numprocesses", None):  # workers that each took every core would spin against each other
        os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // config.getoption("numprocesses")))
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "STT_SERVER_KEY"):
        os.environ.pop(name, None)

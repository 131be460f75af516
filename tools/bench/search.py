"""The whole `stt search` command on an indexed directory, against `import torch`. It uses the user's cache."""

import subprocess
import sys
import uuid
from collections.abc import Iterator
from functools import partial

from tools.bench.measurement import Job, Row, measure_seconds


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def make_uncached_text() -> str:
    return f"on a beach {uuid.uuid4().int % 10**6}"


def measure_search(job: Job) -> Iterator[Row]:
    """Every text is new, so the text tower always runs. The reference is one of the directory's images."""
    paths = sorted(job.image_directory.glob("*.jpg"))
    settings = [f"--set={name}={value}" for name, value in job.encoder_settings.items()]

    def run_search(*options: object) -> None:
        run_python("-m", "stt_lib", "search", job.image_directory, "--text", make_uncached_text(), *settings, *options)

    by_text, by_reference = run_search, partial(run_search, "--image", paths[0])
    by_text(), by_reference()  # these index the directory, if the cache lacks it
    run_baseline = partial(run_python, "-c", "import torch")
    baseline, text, reference = measure_seconds(run_baseline, by_text, by_reference, repeats=job.scale_count(3))
    yield Row(f"stt search of {len(paths):,} indexed images by text", baseline, text, "s", max_slowdown=1.25)
    yield Row("The same with a reference", baseline, reference, "s", max_slowdown=1.5)

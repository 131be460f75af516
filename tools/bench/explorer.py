"""A query in the explorer, against `search()` in the same process. Both use the user's cache."""

from collections.abc import Iterator

from stt_lib import Explorer, search
from stt_lib.support.files import set_environment
from tools.bench.measurement import Job, Row, measure_seconds
from tools.bench.search import make_uncached_text


def measure_explorer(job: Job) -> Iterator[Row]:
    """Every text is new. The explorer's time lasts until it has the thumbnails of this page and the next."""
    paths = sorted(job.image_directory.glob("*.jpg"))

    def run_search() -> None:
        search(job.image_directory, image=paths[0], text=make_uncached_text(), **job.encoder_settings)

    def run_explorer() -> None:
        message = {"action": "search", "reference": str(paths[0]), "text": make_uncached_text()}
        explorer._actions.handle_message(message)
        assert explorer.results()["compose"], explorer._page.error

    with set_environment({"STT_HOME": job.temporary_directory / "home"}):  # the user's history stays as it is
        explorer = Explorer(job.image_directory, methods="compose", **job.encoder_settings)
        run_explorer(), run_search()  # these load the model, and index the directory if the cache lacks it
        baseline, ours = measure_seconds(run_search, run_explorer, repeats=job.scale_count(5))
    yield Row(f"A query by compose in the explorer, on {len(paths):,} indexed images", baseline, ours, "s")

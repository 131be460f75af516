"""Time each stage beside its baseline. Run it on an idle machine."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from stt_lib.errors import SttError
from stt_lib.evaluation.provenance import get_package_versions
from stt_lib.models.hardware import select_hardware
from tools.bench import clips, encoders, explorer, indexing, sampler, search, transport
from tools.bench.measurement import Job, Row, create_images

FORMAT_VERSION = "1"
STAGES: dict[str, Callable[[Job], Iterator[Row]]] = {
    "images": encoders.measure_images,
    "texts": encoders.measure_texts,
    "search": search.measure_search,
    "explorer": explorer.measure_explorer,
    "clips": clips.measure_clips,
    "ct": transport.measure_transport,
    "shortlist": transport.measure_shortlist,
    "pipeline": indexing.measure_pipeline,
    "indexing": indexing.measure_indexing,
    "captions": sampler.measure_sampler,
}
DEFAULT_STAGES = ["images", "texts", "search", "ct"]


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("stages", nargs="*", choices=list(STAGES), help=f"default: {' '.join(DEFAULT_STAGES)}")
    parser.add_argument("--images", type=Path, metavar="DIR", help="JPEG files (default: crops of the sample photos)")
    parser.add_argument("--encoder", action="append", help="default: OpenAI's CLIP, or what a search uses")
    parser.add_argument("--mllm", help="for captions (default: the laptop preset's)")
    parser.add_argument("--random-weights", action="store_true", help="CLIP L/14 and Qwen2-VL-7B, with no download")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the amount of work (default: 1)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="replace these stages' rows in DIR/bench.csv")
    return parser.parse_args(arguments)


def read_table(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig")
        if set(table["version"]) == {FORMAT_VERSION} and "stage" in table:
            return table
    except OSError, ValueError, KeyError:
        pass
    raise SttError(f"{path} is not a table of format version {FORMAT_VERSION}. Move it, or choose another --out.")


def save_rows(rows: pd.DataFrame, path: Path) -> None:
    """Replace the rows of the same stage in the table at `path`, and keep the others."""
    if path.exists():
        table = read_table(path)
        rows = pd.concat([table[~table["stage"].isin(rows["stage"])], rows])
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_csv(path, index=False, lineterminator="\n")


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    path = options.out / "bench.csv" if options.out else None
    if path and path.exists():
        read_table(path)  # fail before the work
    provenance = {
        "benchmark": options.images.name if options.images else "crops of the sample photos",
        "hardware": select_hardware().describe(),
        "commit": get_package_versions()["commit"],
        "version": FORMAT_VERSION,
    }
    print(provenance["hardware"])
    with tempfile.TemporaryDirectory(prefix="stt-bench-") as directory:
        images = options.images or create_images(Path(directory, "images"), 256)
        job = Job(Path(directory), images, options.encoder, options.mllm, options.random_weights, options.scale)
        for stage in options.stages or DEFAULT_STAGES:
            rows = []
            for row in STAGES[stage](job):
                cells = row.format_cells()
                details = "; ".join(f"{name}: {value}" for name, value in cells.items() if value and name != "measure")
                print(f"{row.measure}\n    {details}", flush=True)
                rows.append({"stage": stage} | cells | provenance)
            if path:
                save_rows(pd.DataFrame(rows), path)


if __name__ == "__main__":
    try:
        main()
    except SttError as error:
        sys.exit(str(error))

"""Read data_manifests/: each benchmark's files, counts and terms, and the papers' published tables."""

import tomllib
from functools import cache
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict

from stt_lib.support.files import shipped

if TYPE_CHECKING:
    import pandas as pd


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Counts(_FrozenModel):
    queries: int
    gallery: int | None = None


class Source(_FrozenModel):
    """One download. `path` is relative to the data root: the file itself, or the directory that an archive fills."""

    path: str
    url: str
    used_by: tuple[str, ...] = ()
    """The benchmarks that require it. Empty means all benchmarks of the manifest."""
    bytes: int | None = None
    sha256: str | None = None
    md5: str | None = None
    unpack_to: str | None = None


class Manifest(_FrozenModel):
    title: str
    source: str
    terms: str
    republish: bool
    """Whether published results may contain its annotations: the modification texts, references and targets."""
    layout: str
    steps: str = ""
    """The manual steps of the download."""
    counts: dict[str, Counts]
    files: tuple[Source, ...] = ()

    def list_sources(self, benchmark_name: str) -> list[Source]:
        return [source for source in self.files if not source.used_by or benchmark_name in source.used_by]


@cache
def find_manifest(benchmark_name: str) -> Manifest | None:
    """Return the manifest for the part of the name before the slash. The sample and users' tables have none."""
    path = shipped("data_manifests") / f"{benchmark_name.partition('/')[0]}.toml"
    return Manifest.model_validate(tomllib.loads(path.read_text(encoding="utf-8"))) if path.exists() else None


def is_republishable(benchmark_name: str, task: str = "") -> bool:
    """Whether published results may contain the annotations of a benchmark, or of one task of the suite.

    >>> is_republishable("suite", "objects"), is_republishable("suite", "styles"), is_republishable("queries.csv")
    (False, True, True)
    """
    family = benchmark_name.partition("/")[0]
    if family == "suite" and task:
        family = "genecis" if task == "objects" else task
    manifest = find_manifest(family)
    return manifest.republish if manifest else not family.startswith(("mteb:", "m-beir:"))


def published(table: int, paper: str = "stt", as_text: bool = False) -> pd.DataFrame:
    """Return a paper's table as printed. Columns are named `benchmark:metric`, and `attrs["note"]` is its source."""
    import pandas as pd  # a search imports this module, and does not need pandas

    path = shipped("data_manifests") / "published" / f"{paper}-table-{table:02d}.csv"
    rows = pd.read_csv(path, skiprows=1, dtype=str if as_text else None)
    rows.attrs["note"] = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
    return rows

"""Caption files in JSON Lines: a run writes one, and another run replays it without an MLLM."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from stt_lib.datasets.benchmarks.manifests import is_republishable
from stt_lib.datasets.names import redact_paths
from stt_lib.errors import SttError, summarize_error
from stt_lib.types import Benchmark, Item, Query

_TEXT_PLACEHOLDER = "{text}"  # replaces the instruction in the captions of a redacted row


class CaptionKey(NamedTuple):
    """The input for which captions were generated. `narration` is set only if the prompt uses it."""

    prompt: str
    reference: str
    instruction: str = ""
    narration: str = ""


class CaptionRow(BaseModel):
    """One line of a caption file. The field names are the file's keys."""

    version: Literal[1] = 1
    prompt: str = "target"
    reference: Annotated[str, AfterValidator(redact_paths)]
    instruction: str
    narration: str = Field("", exclude_if=lambda text: not text)
    captions: list[str] = Field(min_length=1)
    mllm: Annotated[str, AfterValidator(redact_paths)] = ""

    @property
    def key(self) -> CaptionKey:
        return CaptionKey(self.prompt, self.reference, self.instruction, self.narration)


def make_caption_key(prompt: str, source: Query | Item) -> CaptionKey:
    item, instruction = (source, "") if isinstance(source, Item) else (source.reference, source.instruction)
    return CaptionKey(prompt, redact_paths(item.id) if item else "", instruction)


def find_caption_row(rows: Mapping[CaptionKey, CaptionRow], key: CaptionKey) -> CaptionRow | None:
    """Return the row for `key`, restored if it is redacted. A row without a narration matches any narration."""
    for candidate in (key, key._replace(narration="")):
        if candidate in rows:
            return rows[candidate]
        if row := rows.get(_hash_key(candidate)):
            captions = [caption.replace(_TEXT_PLACEHOLDER, key.instruction) for caption in row.captions]
            return row.model_copy(update=candidate._asdict() | {"captions": captions})
    return None


def redact_captions(rows: Iterable[CaptionRow], benchmark: Benchmark) -> list[CaptionRow]:
    """Replace the query by its hash in each row whose annotations may not be republished. Such rows still replay."""
    queries = (query for query in benchmark.queries if not is_republishable(benchmark.name, query.task))
    restricted = {(make_caption_key("", query).reference, query.instruction) for query in queries}
    return [redact_caption_row(row) if (row.reference, row.instruction) in restricted else row for row in rows]


def redact_caption_row(row: CaptionRow) -> CaptionRow:
    captions = [caption.replace(row.instruction, _TEXT_PLACEHOLDER) for caption in row.captions]
    return row.model_copy(update=_hash_key(row.key)._asdict() | {"captions": captions})


def _hash_key(key: CaptionKey) -> CaptionKey:
    query = json.dumps([key.reference, key.instruction, key.narration])
    return CaptionKey(key.prompt, f"sha256:{hashlib.sha256(query.encode()).hexdigest()}")


def dump_captions(rows: Iterable[CaptionRow]) -> str:
    return "".join(row.model_dump_json() + "\n" for row in rows)


def read_captions(path: Path) -> dict[CaptionKey, CaptionRow]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise SttError(
            f"Cannot read the captions in {path}: {summarize_error(error)}. Give a captions.jsonl."
        ) from None
    rows: dict[CaptionKey, CaptionRow] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = CaptionRow.model_validate_json(line)
        except ValidationError as error:
            first_error = error.errors()[0]
            cause = " ".join([*map(str, first_error["loc"]), first_error["msg"].lower()])
            raise SttError(f"{path}, line {line_number}: {cause}. See docs/formats.md for the format.") from None
        if rows.setdefault(row.key, row).captions != row.captions:
            raise SttError(f"{path}, line {line_number}: an earlier line has other captions for this query. Keep one.")
    return rows

"""Write and read TREC run files, whose lines are `QUERY Q0 ITEM RANK SCORE TAG`."""

import logging
import math
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import quote, unquote

from stt_lib.errors import SttError, format_names, summarize_error
from stt_lib.evaluation.runs import Run
from stt_lib.types import Benchmark

log = logging.getLogger(__name__)

_MAX_SCORE = 1e38  # within float32, in which trec_eval sorts


def format_trec_files(run: Run) -> dict[str, str]:
    """Return the texts of run.txt and, if the benchmark has labels, qrels.txt."""

    @cache
    def encode(name: str) -> str:
        return "".join(quote(char) if char in "% " or not char.isprintable() else char for char in name)

    run_lines, qrel_lines, tag = [], [], encode(run.record["method"])
    for query, ranking in zip(run.benchmark.queries, run.rankings, strict=True):
        scores = _make_decreasing(ranking.scores or [0] * len(ranking.ids))
        for rank, (item_id, score) in enumerate(zip(ranking.ids, scores, strict=True), 1):
            run_lines.append(f"{encode(query.id)} Q0 {encode(item_id)} {rank} {score:.9g} {tag}\n")
        qrel_lines += [f"{encode(query.id)} 0 {encode(target)} 1\n" for target in dict.fromkeys(query.targets)]
    return {"run.txt": "".join(run_lines)} | ({"qrels.txt": "".join(qrel_lines)} if qrel_lines else {})


def _make_decreasing(scores: Sequence[float]) -> list[float]:
    """Make `scores` finite and strictly decreasing in float32, since other tools sort by score and break ties by id."""
    result: list[float] = []
    for score in scores:
        if score == -math.inf:
            score = result[-1] - 1 if result else 0
        score = min(max(score, -_MAX_SCORE), _MAX_SCORE)
        result.append(min(score, result[-1] - max(abs(result[-1]) * 2**-22, 1e-7)) if result else score)
    return result


def is_trec_file(path: Path) -> bool:
    """Whether `path` is a file that neither has the suffix .json nor starts as JSON does."""
    if path.suffix.lower() == ".json" or not path.is_file():
        return False
    return not _read_text(path).lstrip().startswith(("{", "["))


def read_trec_run(path: Path, benchmark: Benchmark, known_ids: Collection[str]) -> dict[str, list[str]]:
    """Return each query's names by descending score, and among ties by rank. An absent query has none.

    A name is percent-decoded unless it is among `known_ids` as it stands.
    """
    sort_keys: dict[str, dict[str, tuple[float, float]]] = {query.id: {} for query in benchmark.queries}
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            query_id, _, name, rank, score, _ = line.split()
            if math.isnan(float(score) + int(rank)):
                raise ValueError
        except ValueError:
            raise SttError(f"{path}, line {number}: expected QUERY Q0 ITEM RANK SCORE TAG, not {line!r:.80}.") from None
        query_id = query_id if query_id in sort_keys else unquote(query_id)
        name = name if name in known_ids else unquote(name)
        if query_id not in sort_keys:
            raise SttError(f"{benchmark.name} has no queries {query_id}. Is {path} for another split?")
        if name in sort_keys[query_id]:
            raise SttError(f"{path}, line {number}: the query {query_id} lists {name} twice.")
        sort_keys[query_id][name] = -float(score), int(rank)
    if not any(sort_keys.values()):
        raise SttError(f"{path} is empty. Give a TREC run, or a JSON file of predictions.")
    if absent := [query_id for query_id, keys in sort_keys.items() if not keys]:
        log.warning("%s lacks %d queries, which count as wrong: %s.", path.name, len(absent), format_names(absent))
    return {query_id: sorted(keys, key=keys.__getitem__) for query_id, keys in sort_keys.items()}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SttError(f"Cannot read {path} as UTF-8 text: {summarize_error(error)}.") from None

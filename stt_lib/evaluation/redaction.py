"""Replace the annotations that may not be republished by hashes.

Within a query equal ids have equal hashes, so a redacted ranking has the same metrics. Redacting twice changes nothing.
"""

from collections.abc import Iterable
from dataclasses import replace

from stt_lib.datasets.benchmarks.manifests import is_republishable
from stt_lib.evaluation.provenance import hash_json
from stt_lib.types import Benchmark, Query

_PREFIX = "sha256:"


def find_restricted_queries(benchmark: Benchmark) -> dict[str, Query]:
    """Return, by id, the queries whose annotations may not be republished."""
    tasks = {query.task for query in benchmark.queries}
    restricted_tasks = {task for task in tasks if not is_republishable(benchmark.name, task)}
    return {query.id: query for query in benchmark.queries if query.task in restricted_tasks}


def redact_name(name: str, query: Query | None = None) -> str:
    """Hash `name`. The salt is the reference and the text of `query`, so a list of image ids cannot reverse it."""
    salt = query and [query.reference and query.reference.id, query.text]
    return name if name.startswith(_PREFIX) else _PREFIX + hash_json([salt, name])[:12]


def redact_ids(ids: Iterable[str], query: Query) -> tuple[str, ...]:
    return tuple(redact_name(item_id, query) for item_id in ids)


def redact_queries(benchmark: Benchmark) -> tuple[Query, ...]:
    """Return all the queries, with the stored annotations of the restricted ones hashed."""
    if not (restricted := find_restricted_queries(benchmark)):
        return benchmark.queries
    # Every group is hashed, since one may hold queries of both a restricted and a public task.
    queries = {query.id: replace(query, group=redact_name(query.group)) for query in benchmark.queries}
    for query in restricted.values():
        queries[query.id] = replace(
            queries[query.id],
            text=redact_name(query.text, query),
            reference=query.reference and replace(query.reference, id=redact_name(query.reference.id, query)),
            targets=redact_ids(query.targets, query),
            exclude=redact_ids(query.exclude, query),
            subset=redact_ids(query.subset, query),
        )
    return tuple(queries.values())

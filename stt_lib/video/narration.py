"""MoRe's first stage: describe a clip's scene, action and entity separately, modify each, and fuse the results."""

from typing import NamedTuple

from stt_lib.methods.data import Data


class Narrations(NamedTuple):
    """The texts of one query, in the order in which they are generated. The dicts are by aspect."""

    reference: str
    descriptions: dict[str, str]
    edited_descriptions: dict[str, str]
    target: str


def get_narrations(data: Data) -> list[str]:
    """The narration of each query's reference. One that the query lacks is generated."""
    queries_without_narration = [query for query in data.queries if not query.narration]
    generated = iter(data.mllm.captions("narrate", queries_without_narration, 1, greedy=True))
    return [query.narration or next(generated)[0] for query in data.queries]


def narrate_targets(data: Data, aspects: str) -> list[Narrations]:
    """`aspects` is as the setting, such as "scene+action"."""
    narrations, names, mllm, queries = get_narrations(data), aspects.split("+"), data.mllm, data.queries
    descriptions = {name: mllm.captions(name, queries, 1, greedy=True) for name in names}
    edited = {name: mllm.rewrites(f"edit_{name}", queries, descriptions[name], narration=narrations) for name in names}

    def get_row(texts: dict[str, list[list[str]]], row: int) -> dict[str, str]:
        return {name: texts[name][row][0] for name in names}

    targets = edited[names[0]]
    if len(names) > 1:
        joined = [[" ".join(get_row(edited, row).values())] for row in range(len(queries))]
        targets = mllm.rewrites(f"fuse:{aspects}", queries, joined)
    return [
        Narrations(narrations[row], get_row(descriptions, row), get_row(edited, row), target)
        for row, (target, *_) in enumerate(targets)
    ]

"""text+not: a search by text alone that honors a negation. An encoder embeds "a room with no cat" much like "cat"."""

from stt_lib.errors import SttError
from stt_lib.index.requirements import Requirements
from stt_lib.methods.data import Data
from stt_lib.methods.method import Scored, register_method
from stt_lib.methods.parsing import split_description
from stt_lib.methods.queries import NEGATIVE_WEIGHT, embed_text_pairs, override_texts


@register_method("text+not", Requirements(images=True))
def score_text_with_negation(data: Data, positive_text: str | None = None, negative_text: str | None = None) -> Scored:
    """score = cos(y, positive text) - 0.4 cos(y, negative text)"""
    parsed = [override_texts({}, split_description(query.text), positive_text, negative_text) for query in data.queries]
    pairs = [(query.positive_text, query.negative_text) for query in parsed]
    if ("", "") in pairs:
        raise SttError("positive_text and negative_text are both empty. Give a text for one of them.")
    positive, negative = embed_text_pairs(data, pairs).unbind(1)
    embeddings = positive - NEGATIVE_WEIGHT * negative
    scores = embeddings.norm(dim=1, keepdim=True) * data.cosine(embeddings)
    return Scored(scores, query_embeddings=embeddings, parsed_queries=parsed)

"""Detect that no gallery image matches a text. docs/methods.md#weak-matches has the measurements."""

from stt_lib.inference import text_bank
from stt_lib.methods import subjects
from stt_lib.methods.data import Data
from stt_lib.methods.method import Scored
from stt_lib.methods.queries import embed_text_pairs
from stt_lib.searching.request import Request

TOLERANCE = 0.25  # in standard deviations of an image's cosines with the listed names
_IMAGE_COUNT = 50  # the images nearest to a text, which are the only ones examined


def find_weak_texts(request: Request, scored: Scored | None, data: Data) -> list[str] | None:
    """Return the texts that describe no image as well as its best listed name does, or None if that is unknown.

    The texts are the positive texts of a search by text, and the subjects of a composed search.
    """
    # A method without query embeddings may search captions, and must not load the image-text encoder for this.
    if not scored or scored.query_embeddings is None or not request.texts or request.like:
        return None
    if request.references:
        # A negative text may remove the subject, which then need not be found.
        texts = [query.subject for query in scored.parsed_queries if not query.negative_text]
    elif text_bank.contains_texts(data.encoder["model"], subjects.CAPTIONS):
        texts = [query.positive_text for query in scored.parsed_queries] or list(request.texts)
    else:
        return None  # the names would have to be embedded first
    return [text for text in texts if text and not _has_match(data, text)] if any(texts) else None


def _has_match(data: Data, text: str) -> bool:
    names = data.once(subjects.embed_captions)
    is_listed = text in subjects.NAME_PRIORS
    embedding = names[[subjects.NAMES.index(text)]] if is_listed else embed_text_pairs(data, [(text, "")])[:, 0]
    cosines = data.cosine(embedding)[0].masked_fill(~data.allowed[0], -1)
    nearest = cosines.topk(min(_IMAGE_COUNT, len(cosines)))
    name_cosines = data.only(columns=nearest.indices).pictures @ names.T
    return bool((nearest.values >= name_cosines.amax(1) - TOLERANCE * name_cosines.std(1)).any())

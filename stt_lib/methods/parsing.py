"""Split an English text into a positive and a negative text, because an encoder embeds "no dog" much like "dog".

A text in which no rule matches is returned whole, as the positive text. The word lists are general English, written
for this project by a language model.
"""

import re
from collections.abc import Container
from functools import cache
from typing import NamedTuple

type Tokens = list[str]


class _Removal(NamedTuple):
    """Token indices: [start:stop] is negative text, and parsing continues at `resume`."""

    start: int
    stop: int
    resume: int


def _split_phrases(phrases: str) -> list[Tokens]:
    return [phrase.split() for phrase in phrases.split(",")]


# The object of these verbs is negative, unless it is a quantity: "remove two dogs" still asks for dogs.
_REMOVAL_VERBS = _split_phrases(
    "remove, removes, by removing, delete, erase, eliminate, exclude, omit, ditch, lose, get rid of, take away,"
    "take out, take off, crop out, cut out, leave out"
)
# The object of these cues is always negative. Of two cues with a common prefix, the longer comes first.
_NEGATION_CUES = _split_phrases(
    "with no, with out, without, minus, lacks, lacking, free of, empty of, instead of, rather than, in place of,"
    "as opposed to, do not want, don't want, do not have, don't have, does not have, doesn't have, isn't, aren't,"
    "shouldn't be, no longer, no more, no, not so, not"
)
_AMBIGUOUS_CUES = {"no", "not", "minus", "less", "lose"}  # also words of other languages
_CUE_EXCEPTIONS = set("only just more less fewer than of parking entry smoking".split())  # as in "not only"
_REMOVED_SUFFIXES = _split_phrases("removed, gone, missing, no longer there, no longer visible")
_REPLACEMENT_VERBS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys("replace swap substitute exchange trade".split(), ("with", "by", "for")),
    **dict.fromkeys("change turn transform convert switch".split(), ("to", "into")),
}
_NEGATED_REMOVAL = (  # as in "don't remove the cat" and "without losing the mountains"
    r"\b(?:(?:do|should|must)(?: not|n'?t)|never|not|without|no need to) "
    r"(?:(?:remov|delet|eras|eliminat|exclud|los|chang|replac)(?:e|ing)|get\w* rid of|(?:tak|crop|cut|leav)\w* "
    r"(?:away|out|off))\b"
)
_REWRITES = {
    _NEGATED_REMOVAL: "with",
    r"\b(?:nobody|no[ -]one)\b": "no people",
    r"\b(?:remove|delete|erase) (?:all|every\w+)(?: \w+){0,3}? (?:but|except(?: for)?)\b": "only",
}

_PUNCTUATION = set(",.;:!?") | {""}
_CONJUNCTIONS = {",", "and", "or", "nor"}
_PHRASE_ENDS = _PUNCTUATION | _CONJUNCTIONS | set("but from so then while with at instead rather except".split())
_DETERMINERS = set("the his her their its that those".split())
_COLORS = set("black white grey gray red green blue yellow brown beige tan pink purple orange gold silver".split())
_QUANTIFIERS = set("some most half part few several one two three four five six seven eight nine ten".split())
_ATTRIBUTES = set("it this color colors colour colours shade style look picture photo image everything".split())
_CLAUSE_WORDS = set(
    "add make have has change put show place turn give keep let leave move replace swap switch zoom focus fill remove "
    "set paint get take use is are should they there he she it i no not more less in on at as just only".split()
)
FILLERS = _PUNCTUATION | set(
    "a an the this it i is are be has have there should can we same but and then with in just please".split()
)
_IMAGE_PHRASES = [[first, last] for first in ("the", "this", "same") for last in ("picture", "photo", "image", "scene")]
_PREPOSITIONS = "in|on|at|by|near|around|under|over|above|below|behind|beside|next|inside|outside|among|from|with|as"
_NEGATION = re.compile(r"(?i)\b(?:(?:no|not|without|nobody|instead of|rather than)(?! \w+ signs?\b)|\w+n['’]t)\b")
_SCENE_START = re.compile(r"(?i) (?=(?:\w+ing )?(?:in|on|near|around|under|behind|beside|next to) (?!it\b|them\b))")
_LOOKAHEAD = 4  # empty tokens appended to a text, so that looking ahead needs no bounds check
_MAX_OBJECT_LENGTH = 8  # tokens between a verb and its preposition, as in "swap ... for"


def split_modification(text: str) -> tuple[str, str]:
    """Return the positive and the negative text of a modification text. Either may be empty.

    >>> split_modification("Remove the dog, the cat and the rug, and add a red ball")
    ('add a red ball', 'the dog, the cat and the rug')
    """
    text = text.replace("’", "'")
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    tokens = re.findall(r"[,.;:!?]|[^\s,.;:!?]+", text)
    words = [token.lower() for token in tokens] + [""] * _LOOKAHEAD
    positive: Tokens = []
    negative: list[str] = []
    index = 0
    while index < len(tokens):
        start, stop, index = _find_removal(words, index) or _Removal(index, index, index + 1)
        if start == stop:
            positive += tokens[stop:index]
            continue
        negative.append(_join_tokens(tokens[start:stop]))
        if words[index] in _CONJUNCTIONS:
            positive = _trim_fillers(positive)
    if len(positive) == len(tokens):
        return text, ""
    return _join_tokens(_trim_fillers(positive)), " and ".join(negative)


def split_description(text: str) -> tuple[str, str]:
    """Split a text that describes an image. It has no imperatives, and the scene may continue after a negation.

    >>> split_description("a man without a hat sitting on a bench"), split_description("a man removing his hat")
    (('a man sitting on a bench', 'a hat'), ('a man removing his hat', ''))
    """
    if not _NEGATION.search(text):
        return text, ""
    positive, negative = split_modification(text)
    negative, *scene = _SCENE_START.split(negative, maxsplit=1)
    return " ".join([positive, *scene]).strip(), negative


def requests_replacement(text: str) -> bool:
    """Return whether `text` offers a noun phrase as a replacement, without saying what it replaces.

    >>> [requests_replacement(text) for text in ("a cat instead", "turn it into a cat", "on a bed instead")]
    [True, True, False]
    """
    verbs = "|".join(["make", *_REPLACEMENT_VERBS])
    if re.search(rf"(?i)\b(?:{verbs}) (?:it|this) (?:into |to |with |for |by )?an? (?!\w+ one\b)", text):
        return True
    clauses = re.split(r"(?i)[,.;]|\bbut\b", text)
    offers = [clause.strip() for clause in clauses if re.search(r"(?i)\binstead\b(?! of)", clause)]
    # A prepositional phrase, a participle or a pronoun modifies the subject: "on a bed", "sleeping", "a red one".
    return any(not re.search(rf"(?i)^(?:{_PREPOSITIONS}|\w+ing)\b|\b(?:it|them|ones?)\b", offer) for offer in offers)


@cache
def _load_dictionary() -> Container[str]:
    from spellchecker import SpellChecker

    return SpellChecker(language="en").word_frequency.dictionary


def _is_english(words: Tokens) -> bool:
    """Return whether over two thirds of `words`, apart from the ambiguous cues, are in an English dictionary."""
    dictionary = _load_dictionary()  # American, so "colour" is looked up as "color" too
    words = [word for word in words if word.isalpha() and word not in _AMBIGUOUS_CUES]
    known_count = sum(word in dictionary or word.replace("our", "or") in dictionary for word in words)
    return not words or 3 * known_count > 2 * len(words)


def _find_removal(words: Tokens, index: int) -> _Removal | None:
    """Return the removal that starts at `index`, if there is one."""
    if words[index] in _AMBIGUOUS_CUES:
        is_numero = words[index] == "no" and words[index + 1][:1].isdigit()  # "Route No 66"
        if is_numero or not _is_english(words[max(0, index - _MAX_OBJECT_LENGTH) : index + _MAX_OBJECT_LENGTH]):
            return None
    if start := _match_phrase(_REMOVAL_VERBS, words, index):
        stop = _find_list_end(words, start)
        if words[start] in _QUANTIFIERS or words[start].isdigit() or words[start : start + 2] == ["a", "few"]:
            return _Removal(start, start, stop)
        return _Removal(start, stop, stop) if start < stop else None
    if (start := _match_phrase(_NEGATION_CUES, words, index)) and words[start] not in _CUE_EXCEPTIONS | _PUNCTUATION:
        stop = _find_list_end(words, start)
        return _Removal(start, stop, stop) if start < stop else None
    if words[index] == "less" and words[index + 1] not in _CUE_EXCEPTIONS | _PUNCTUATION:
        return _Removal(index + 1, index + 2, index + 2)
    return _find_trailing_cue(words, index)


def _find_trailing_cue(words: Tokens, index: int) -> _Removal | None:
    """Match the removals whose cue follows the object: "swap X for", "take X away" and "X is gone"."""
    first = words[index]
    for stop in range(index + 1, min(index + _MAX_OBJECT_LENGTH, len(words) - _LOOKAHEAD) + 1):
        if words[stop] in _REPLACEMENT_VERBS.get(first, ()):
            changes_color = words[_find_phrase_end(words, stop + 1) - 1] in _COLORS
            keeps_object = changes_color or stop == index + 1 or _ATTRIBUTES.intersection(words[index + 1 : stop])
            return None if keeps_object else _Removal(index + 1, stop, stop + 1)
        if first == "take" and words[index + 1] in _DETERMINERS and words[stop] in ("away", "out"):
            return None if words[stop + 1] in ("of", "for") else _Removal(index + 1, stop, stop + 1)
        if first in _DETERMINERS or first in ("everyone", "everybody", "people"):
            resume = _match_phrase(_REMOVED_SUFFIXES, words, stop)
            if resume and words[resume] in _PHRASE_ENDS:
                return _Removal(index, stop - 1 if words[stop - 1] in ("is", "are") else stop, resume)
        if words[stop] in _PUNCTUATION or (words[stop] in ("and", "with") and first not in _REPLACEMENT_VERBS):
            break
    return None


def _match_phrase(phrases: list[Tokens], words: Tokens, index: int) -> int:
    """Return the index after the first of `phrases` that starts at `index`, or 0."""
    return next((index + len(phrase) for phrase in phrases if words[index : index + len(phrase)] == phrase), 0)


def _find_phrase_end(words: Tokens, index: int) -> int:
    """Return the index after the noun phrase at `index`. "A black and white dog" is one phrase."""
    while words[index] not in _PHRASE_ENDS or (
        words[index] == "and" and {words[index - 1], words[index + 1]} <= _COLORS
    ):
        index += 1
    return index


def _find_list_end(words: Tokens, start: int) -> int:
    """Return the index after the list of short noun phrases at `start`."""
    stop = confirmed_stop = _find_phrase_end(words, start)
    while words[stop] in _CONJUNCTIONS:
        first = stop + 2 if words[stop + 1] in _CONJUNCTIONS else stop + 1
        last = _find_phrase_end(words, first)
        phrase, conjunction = words[first:last], words[first - 1]
        is_indefinite = words[first] in ("a", "an")
        max_length = 4 if is_indefinite or words[first] in _DETERMINERS else 2
        is_list_item = (
            0 < len(phrase) <= max_length
            and _CLAUSE_WORDS.isdisjoint(phrase)
            and (phrase[0] not in _COLORS or words[start] in _COLORS)
            and (not is_indefinite or words[start] in ("a", "an"))
        )
        if conjunction != "or" and not is_list_item:
            break
        # A single comma does not make a list: "no dog, sunny day".
        if conjunction != "," or stop != confirmed_stop or phrase[0] in _DETERMINERS:
            confirmed_stop = last
        stop = last
    return confirmed_stop


def _trim_fillers(tokens: Tokens) -> Tokens:
    """Strip the function words that a removal leaves at either end of `tokens`."""
    words = [token.lower() for token in tokens]
    start, stop = 0, len(words)
    while stop and (words[stop - 1] in FILLERS or words[max(0, stop - 2) : stop] in _IMAGE_PHRASES):
        stop -= 1
    while start < stop and words[start] in _PHRASE_ENDS - {"from", "with", "at"}:
        start += 1
    return tokens[start:stop]


def _join_tokens(tokens: Tokens) -> str:
    return re.sub(r" ([,.;:!?])", r"\1", " ".join(tokens))

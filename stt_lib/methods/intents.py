"""Classify a text by its intent. An encoder makes little of "just one of them", but much of "a single zebra".

A kernel ridge regression on the examples of intents.toml is the classifier. Each intent has a direction in the
embedding space, from captions of its opposite to captions of itself.
"""

import re
import tomllib
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from stt_lib.methods.parsing import FILLERS

if TYPE_CHECKING:
    from stt_lib.methods.data import Data

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_CLASSES = [[text.strip() for text in entry["examples"].split("|")] for entry in (*_TABLE["intents"], _TABLE["other"])]
INTENTS = [entry["name"] for entry in _TABLE["intents"]]
EXAMPLES = [text for examples in _CLASSES for text in examples]
CAPTIONS = [
    entry[side].format(**forms)
    for entry in _TABLE["intents"]
    for side in ("caption", "opposite")
    for forms in _TABLE["things"]
]
_FUNCTION_WORDS = FILLERS | set(
    "s it its them they that these those of on at to now instead much very doing make".split()
)
_NGRAM_WEIGHT = 0.2  # shared words count a little, since an encoder can confuse "zoom in" with "zoom out"
_RIDGE = 0.1
_MIN_SCORE = 0.35  # of a regression output between about 0 and 1


def classify_intents(data: Data) -> list[str]:
    """Return the name of each query's intent, or "" for a text that has none."""
    examples, coefficients = data.once(_fit_classifier)
    scores = _compute_kernel([query.text for query in data.queries], data.edits, examples) @ coefficients
    return [[*INTENTS, ""][row.argmax()] if row.max() > _MIN_SCORE else "" for row in scores]


def extract_details(text: str, intent: str) -> list[str]:
    """Return the clauses of `text` that say more than `intent`: those with a word that none of its examples has.

    >>> extract_details("several of them, yellow", "a group of them")
    ['yellow']
    """
    examples = " ".join(_CLASSES[INTENTS.index(intent)])
    vocabulary = {word for word in _split_words(examples) if not word.endswith("ing")} | _FUNCTION_WORDS
    clauses = re.split(r"[,.;]|\bbut\b", text)
    return [clause.strip() for clause in clauses if not vocabulary.issuperset(_split_words(clause))]


def embed_intents(data: Data) -> dict[str, Tensor]:
    """Return each intent's unit direction [d]."""
    captions, opposites = data.embed_bank(CAPTIONS).unflatten(0, (len(INTENTS), 2, -1)).mean(2).unbind(1)
    return dict(zip(INTENTS, normalize(captions - opposites, dim=-1), strict=True))


def embed_modifications(data: Data) -> Tensor:
    """Return the embeddings [T, d] of the example texts that have no intent."""
    return data.embed_bank(_CLASSES[-1])


def _fit_classifier(data: Data) -> tuple[Tensor, Tensor]:
    """Return the examples' embeddings [E, d] and the regression's coefficients [E, classes]."""
    examples = data.embed_bank(EXAMPLES)
    labels = one_hot(torch.tensor([label for label, texts in enumerate(_CLASSES) for _ in texts])).float()
    kernel = _compute_kernel(EXAMPLES, examples, examples)
    return examples, torch.linalg.solve(kernel + _RIDGE * torch.eye(len(examples)), labels)


def _compute_kernel(texts: Sequence[str], embeddings: Tensor, examples: Tensor) -> Tensor:
    """Return the similarity [T, E] of `texts` with the examples, by embedding and by shared words."""
    mean = examples.mean(0)
    cosines = normalize(embeddings - mean, dim=-1) @ normalize(examples - mean, dim=-1).T
    overlaps = [
        [len(ngrams & other) / max(1, len(ngrams) * len(other)) ** 0.5 for other in _get_example_ngrams()]
        for ngrams in map(_extract_ngrams, texts)
    ]
    return (cosines - 1).exp() + _NGRAM_WEIGHT * torch.tensor(overlaps)


@cache
def _get_example_ngrams() -> list[set[str]]:
    return [_extract_ngrams(text) for text in EXAMPLES]


def _extract_ngrams(text: str) -> set[str]:
    words = _split_words(text)
    return {*words, *map(" ".join, pairwise(words))}


def _split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())

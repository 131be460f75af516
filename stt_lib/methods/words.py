"""The word lists of words.toml."""

import tomllib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from stt_lib.methods.data import Data


@cache
def load_words(category: str) -> tuple[str, ...]:
    """Return one list: "subjects", "styles", or a category of subject names such as "animals"."""
    words = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))[category]
    return tuple(word.strip() for word in words.split(","))


def embed_mean_noun(data: Data) -> Tensor:
    """Return the mean embedding [d] of the subject words, which is the component that all nouns share."""
    return data.embed_bank(load_words("subjects")).mean(0)

"""Turn a model's answer to a closed question into one probability for each option.

The model answers with a label. If the prompt is `lettered`, the labels are A, B, ... and the options are their names,
such as "tie". Otherwise the options are single words, such as "yes" and "no", and are their own labels.
"""

import math
import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase

# A label that is used as an ordinary word is no answer: "A man waves", "There is no dog".
_ARTICLE = r"A (?!is\b|or\b|and\b|matches\b|fits\b)[a-z]"
_DETERMINER = r"(?<=\w )no (?!because\b|since\b|as\b|or\b)[a-z]"


def list_spellings(options: Sequence[str], lettered: bool = True) -> list[list[str]]:
    """For each option, the spellings of its label.

    >>> list_spellings(["first", "tie"]), list_spellings(["no"], lettered=False)
    ([['A'], ['B']], [['no', 'No', 'NO']])
    """
    if lettered:
        return [[letter] for letter in ascii_uppercase[: len(options)]]
    return [[option.lower(), option.capitalize(), option.upper()] for option in options]


def parse_choice(answer: str, options: Sequence[str], lettered: bool = True) -> list[float]:
    """1 for the option that `answer` selects by label, or else by name. All are 0 if the answer is ambiguous.

    >>> parse_choice("The answer is **B**.", ["first", "second", "tie"]), parse_choice("A man waves.", ["x", "y"])
    ([0.0, 1.0, 0.0], [0.0, 0.0])
    >>> parse_choice("Yes, and there is no dog.", ["yes", "no"], lettered=False)
    [1.0, 0.0]
    """
    spellings = list_spellings(options, lettered)
    indices = {spelling: index for index, variants in enumerate(spellings) for spelling in variants}
    alternatives = "|".join(map(re.escape, indices))
    label = rf"(?<![\w'])(?!{_ARTICLE}|{_DETERMINER})({alternatives})(?![\w'])"
    leading = re.findall(rf"^\W*{label}(?=\W*$|[.):]{'' if lettered else '|[,!;]'})", answer)
    declared = leading or re.findall(rf"[Aa]nswer(?: is)?\W*{label}", answer)
    mentioned = re.findall(label, answer)
    candidates = [{indices[spelling] for spelling in matches} for matches in (declared, mentioned)]
    if lettered:
        candidates.append({index for index, name in enumerate(options) if re.search(rf"\b{name}\b", answer, re.I)})
    selected = next((candidate for candidate in candidates if len(candidate) == 1), set())
    return [float(index in selected) for index in range(len(options))]


def compute_option_probabilities(
    logprobs: Mapping[str, float], options: Sequence[str], lettered: bool = True
) -> list[float] | None:
    """Renormalize the first token's `logprobs` over the options. None if the options hold half of the mass or less."""
    masses = [
        sum(math.exp(logprob) for token, logprob in logprobs.items() if token.strip() in variants)
        for variants in list_spellings(options, lettered)
    ]
    total = sum(masses)
    return [mass / total for mass in masses] if total > 0.5 else None

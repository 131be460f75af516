"""Eq. 2: fill a prompt with the reference and the text, sample its answers, and clean them into captions."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from stt_lib.errors import SttError, summarize_error

_LABEL = re.compile(
    r"^(?:(?:edited |target |new )?(?:description|caption|picture|scene|action|subject)(?: \(.*?\))?"
    r"|sentence|assistant|answer)\s*:\s*",
    re.IGNORECASE,
)
_APOLOGY = r"(?:(?:i'm|i am) (?:\w+ )?(?:sorry|afraid)|sorry|i apologi[sz]e|unfortunately|as an? (?:\w+ )?(?:ai|model))"
_INABILITY = r"i(?: can ?not| can't| won't| will not| must decline|(?:'m| am) (?:unable|not able|not allowed) to)"
_TASK_VERBS = (
    "answer|assist|comply|continue|create|describe|do|edit|fulfil+|generate|help|identify|make|modify|process|provide"
    "|recogni[sz]e|respond|analy[sz]e|view|see (?:\\w+ )?(?:image|picture|photo)s?"
)
_REFUSAL = re.compile(
    rf"{_APOLOGY}[^.!?]{{0,40}}[.!]? {_INABILITY}\b|{_INABILITY} (?:\w+ly )?(?:{_TASK_VERBS})\b", re.IGNORECASE
)


class PromptTemplate(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    template: str
    max_tokens: int | None = Field(default=None, ge=1)
    answer_after: str = ""
    """Set where the model reasons first. The caption is what follows this label, or else the last line."""

    @property
    def fields(self) -> set[str]:
        return set(Template(self.template).get_identifiers())

    def fill[Image](self, **values: str | Image | tuple[Image, ...]) -> tuple[str | Image, ...]:
        """Values are inserted once and never scanned, so a `$` in a user's text stays one."""
        parts: list[str | Image] = [""]
        for index, piece in enumerate(re.split(r"\$(\$|\w+|\{\w+\})", self.template)):
            value = piece if index % 2 == 0 or piece == "$" else values[piece.strip("{}")]
            if isinstance(value, str) and isinstance(parts[-1], str):
                parts[-1] += value
            else:
                parts += value if isinstance(value, tuple) else [value]
        return tuple(part for part in parts if part)

    def extract_caption(self, answer: str) -> str:
        """Empty if the answer holds none."""
        if is_refusal(answer := strip_reasoning(answer)):
            return ""
        if self.answer_after:
            *reasoning, ending = re.split(re.escape(self.answer_after), answer.strip(), flags=re.IGNORECASE)
            answer = ending.lstrip("*: ") if reasoning else ending.rpartition("\n")[2]
        return clean_caption(answer)


@dataclass(frozen=True)
class Sampling:
    temperature: float
    """0 is greedy."""
    top_k: int
    top_p: float
    max_tokens: int
    one_line: bool = True
    """The answer may end with its first line."""


def sample_tokens(logits: Tensor, uniforms: Sequence[float], sampling: Sampling) -> list[int]:
    """One token for each row of `logits` [R, vocabulary], by top-k and nucleus sampling.

    Each row brings its own number in [0, 1), so a sample depends on its seed alone and not on its batch.
    """
    if sampling.temperature == 0:
        return logits.argmax(-1).tolist()
    top_logits, tokens = logits.float().topk(min(sampling.top_k, logits.shape[-1]))
    probabilities = torch.softmax(top_logits / sampling.temperature, -1).cpu()
    in_nucleus = probabilities.cumsum(-1) - probabilities < sampling.top_p
    cumulative = (probabilities * in_nucleus).cumsum(-1)
    indices = torch.searchsorted(cumulative, torch.tensor(uniforms)[:, None] * cumulative[:, -1:])
    return tokens.cpu().gather(1, indices)[:, 0].tolist()


def strip_reasoning(answer: str) -> str:
    """The text after a reasoning model's </think>. It is empty if the answer was truncated before that.

    >>> strip_reasoning("It is grey.</think> A cat."), strip_reasoning("<think>It is")
    ('A cat.', '')
    """
    text = answer.rpartition("</think>")[2].strip()
    return "" if text.startswith("<think>") else text


def is_refusal(answer: str) -> bool:
    """Whether an answer opens by declining, in English.

    >>> is_refusal("I'm sorry, but I can't help with that."), is_refusal("Sorry, a board game, on a table.")
    (True, False)
    """
    return bool(_REFUSAL.match(" ".join(answer.replace("’", "'").split()).lstrip('*"')))


def clean_caption(answer: str) -> str:
    """The first line with a word in it, without its label, its quotes or an unfinished last sentence.

    >>> clean_caption('Edited Description: "A cat at night. It sits on the"')
    'A cat at night.'
    """
    for line in answer.splitlines():
        text = _LABEL.sub("", " ".join(line.replace("**", "").split()).lstrip("-* ")).strip('"“”` ')
        if re.search(r"\w", text):
            complete = re.fullmatch(r"(.*\w{3}[.!?]) [^.!?]*", text)
            return complete[1] if complete else text
    return ""


def load_prompts(path: Path | None = None) -> dict[str, PromptTemplate]:
    """The built-in prompts, with those in `path` replacing the ones of the same name."""
    files = sorted(Path(__file__).parent.rglob("prompts.toml"))  # a paper keeps its own in its package
    prompts = {name: prompt for file in files for name, prompt in _read_prompts(file).items()}
    for name, prompt in (_read_prompts(path) if path else {}).items():
        if name not in prompts:
            raise SttError(f"{path} has an unknown prompt [{name}]. Choose from: {', '.join(prompts)}.")
        if prompt.fields != prompts[name].fields or not Template(prompt.template).is_valid():
            field_names = " and ".join(f"${field}" for field in sorted(prompts[name].fields))
            raise SttError(f"The prompt [{name}] in {path} must use {field_names}, and $$ for any other dollar sign.")
        prompts[name] = prompt
    return prompts


def _read_prompts(path: Path) -> dict[str, PromptTemplate]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return {name: PromptTemplate.model_validate(table) for name, table in tables.items()}
    except ValidationError as error:
        reason = "{loc}: {msg}".format(**error.errors()[0])
    except (OSError, ValueError, RecursionError) as error:
        reason = summarize_error(error)
    raise SttError(f"Cannot read the prompts in {path}: {reason}. Each needs a [name] and a template.")

"""The interface of a multimodal language model (MLLM), and its inputs and outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from PIL import Image

from stt_lib.media.images import load_frames, load_image, make_frame_grid
from stt_lib.querying import Sampling
from stt_lib.support.staleness import check_unchanged
from stt_lib.types import Item

MAX_IMAGE_SIDE = 1024  # bounds the tokens that one image costs
IMAGE_CACHE_SIZE = 128  # a back end keeps this many encoded images


@dataclass(frozen=True)
class PromptImage:
    """An image in a prompt. Two are equal if their content is."""

    digest: str
    item: Item = field(compare=False)
    frames: int = 1
    """The number of frames that are sampled from a clip."""
    frame: int | None = None
    """The index among those frames, or None for a grid of them all."""

    def load(self) -> Image.Image:
        """Raises StaleError if the file's content no longer matches `digest`."""
        if self.frame is not None:
            return _load_clip_frames(self.item, self.frames, self.digest.partition("/")[0])[self.frame]
        with check_unchanged(self.item.path, self.digest):
            if not self.item.is_clip:
                return load_image(self.item, MAX_IMAGE_SIDE)
            columns = math.ceil(math.sqrt(self.frames))
            return make_frame_grid(load_frames(self.item, self.frames, MAX_IMAGE_SIDE // columns), columns)


@lru_cache(maxsize=4)  # a clip's frames are requested one after another
def _load_clip_frames(item: Item, frame_count: int, digest: str) -> list[Image.Image]:
    with check_unchanged(item.path, digest):
        return load_frames(item, frame_count, MAX_IMAGE_SIDE)


Prompt = tuple[str | PromptImage, ...]
"""One user message."""

type Note = tuple[tuple[str, str], ...]
"""(topic, text) pairs that a run records of a server: the model that answered, and the parameters not applied."""


class Request(NamedTuple):
    """A prompt, and one seed for each answer to sample."""

    prompt: Prompt
    seeds: tuple[int, ...]


class Answer(NamedTuple):
    """The text generated for `requests[request].seeds[sample]`."""

    request: int
    sample: int
    text: str
    note: Note = ()


class Choice(NamedTuple):
    """The probability of each option for `prompts[request]`."""

    request: int
    probabilities: list[float]
    note: Note = ()


class Mllm(ABC):
    """Construction is cheap: the weights load on first use."""

    reads_prompts = True

    @abstractmethod
    def get_identity(self) -> dict[str, str]:
        """The checkpoint and precision. Cache keys hash this dict, so its keys and values must never be reworded."""

    def get_seed_identity(self) -> dict[str, str]:
        """The identity from which seeds are derived. It is the same for every precision."""
        return {name: "float32" if name == "precision" else value for name, value in self.get_identity().items()}

    @abstractmethod
    def load(self) -> None: ...

    def clear_image_cache(self) -> None:  # noqa: B027
        """Drop the encoded images, so that a timing starts cold."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[Answer]]:
        """Yield answers as they finish, in any order. It is fastest if consecutive prompts share a prefix."""

    def choose(
        self, prompts: Sequence[Prompt], options: Sequence[str], lettered: bool = True
    ) -> Iterator[list[Choice]]:
        """Yield each prompt's probabilities of the `options`. Only a model that `reads_prompts` implements this.

        If `lettered`, the prompt lists the options as A, B, ... Otherwise it asks for one of the words in `options`.
        """
        raise NotImplementedError

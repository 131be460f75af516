"""One MLLM's answers, generated once for each distinct prompt and then read from the cache."""

import json
import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import compress

from stt_lib.media.images import DECODING_VERSION
from stt_lib.models.hardware import Hardware
from stt_lib.models.mllms import get_mllm
from stt_lib.models.mllms.base import Mllm, Prompt, PromptImage, Request
from stt_lib.models.mllms.server import ServerMllm
from stt_lib.querying import PromptTemplate, Sampling
from stt_lib.settings import Settings
from stt_lib.storage.file_metadata import FileMetadata
from stt_lib.storage.store import Cache, make_key, replace_surrogates
from stt_lib.support.progress import make_progress_bar
from stt_lib.support.staleness import retry_if_stale
from stt_lib.support.usage import get_usage

log = logging.getLogger(__name__)
_model_lock = threading.Lock()  # a local model is not thread-safe


class CachedMllm:
    """The MLLM that `settings` name, behind the cache. A run records it under `role`."""

    def __init__(self, role: str, settings: Settings, hardware: Hardware, cache: Cache) -> None:
        self._role, self._settings, self._hardware, self._cache = role, settings, hardware, cache

    @cached_property
    def mllm(self) -> Mllm:
        mllm = get_mllm(self._settings, self._hardware)
        if isinstance(mllm, ServerMllm):
            mllm.served_identity = self._find_served_model(mllm)
        return mllm

    @retry_if_stale
    def generate(self, template: PromptTemplate, prompts: list[Prompt], count: int, greedy: bool) -> list[list[str]]:
        """`count` cleaned answers for each prompt. A smaller count gives a prefix of a larger one's answers."""
        sampling = self._get_sampling(template, greedy)
        with get_usage().time_stage("captions"), FileMetadata(self._cache).invalidate_if_changed():
            keys = self._make_answer_keys(self.mllm.get_identity(), prompts, sampling)
            self._store_answers(keys, count, sampling)
            entries = self._cache.read(list(keys.values()), count, self._model_name)
            answers = {
                prompt: [template.extract_caption(entry[sample].decode()) for sample in range(count)]
                for prompt, entry in zip(keys, entries, strict=True)
            }
            self._report_model(keys.values(), count)
        constant_count = sum(len(set(samples)) == 1 for samples in answers.values())
        if sampling.temperature and count > 1 and constant_count > len(answers) / 2:
            message = "All %d captions are equal for %d of %d prompts: is sampling on?"
            log.warning(message, count, constant_count, len(answers))
        return [answers[prompt] for prompt in prompts]

    def count_missing(self, template: PromptTemplate, prompts: list[Prompt], count: int, greedy: bool) -> int:
        """The number of answers that `generate` would not find in the cache."""
        keys = self._make_answer_keys(self.mllm.get_identity(), prompts, self._get_sampling(template, greedy))
        return sum(map(len, self._cache.find_missing(list(keys.values()), count)))

    @retry_if_stale
    def choose(self, prompts: list[Prompt], options: Sequence[str], lettered: bool = True) -> list[list[float]]:
        """For each multiple-choice prompt, the probability of each option. All are 0 if the answer names none.

        The model answers with an option's letter if `lettered`, and otherwise with the option itself.
        """
        key_options = (list(options),) if lettered else (list(options), "words")
        with get_usage().time_stage("judging"), FileMetadata(self._cache).invalidate_if_changed():
            keys = _make_prompt_keys("choice", self.mllm.get_identity(), prompts, *key_options)
            self._store_choices(keys, options, lettered)
            entries = dict(zip(keys, self._cache.read(list(keys.values()), 1, self._model_name), strict=True))
            self._report_model(keys.values(), 1)
            return [json.loads(entries[prompt][0]) for prompt in prompts]

    @property
    def _model_name(self) -> str:
        return self.mllm.get_identity()["model"]

    def _get_sampling(self, template: PromptTemplate, greedy: bool) -> Sampling:
        settings = self._settings
        max_tokens, one_line = template.max_tokens or settings.max_tokens, not template.answer_after
        if greedy or settings.temperature == 0:
            return Sampling(0.0, 1, 1.0, max_tokens, one_line)
        return Sampling(settings.temperature, settings.top_k, settings.top_p, max_tokens, one_line)

    def _make_answer_keys(
        self, identity: dict[str, str], prompts: list[Prompt], sampling: Sampling
    ) -> dict[Prompt, bytes]:
        seed = self._settings.seed if sampling.temperature else None
        return _make_prompt_keys("answer", identity, prompts, asdict(sampling), seed)

    def _store_answers(self, keys: dict[Prompt, bytes], count: int, sampling: Sampling) -> None:
        pairs = zip(keys, self._cache.find_missing(list(keys.values()), count), strict=True)
        missing_samples = {prompt: samples for prompt, samples in pairs if samples}
        if not (prompts := list(missing_samples)):
            return
        self._load_model()
        seed_keys = self._make_answer_keys(self.mllm.get_seed_identity(), prompts, sampling)
        requests = [
            Request(_sanitize_prompt(prompt), tuple(_make_seed(seed_keys[prompt], sample) for sample in samples))
            for prompt, samples in missing_samples.items()
        ]
        total = sum(map(len, missing_samples.values()))
        with _model_lock, make_progress_bar("Sampling captions", total, "captions") as bar:
            for answers in self.mllm.generate(requests, sampling):
                self._write_answers(
                    (keys[prompts[request]], missing_samples[prompts[request]][sample], text, note)
                    for request, sample, text, note in answers
                )
                get_usage().counts["captions generated"] += len(answers)
                bar.update(len(answers))

    def _store_choices(self, keys: dict[Prompt, bytes], options: Sequence[str], lettered: bool) -> None:
        if not (prompts := list(compress(keys, self._cache.find_missing(list(keys.values()))))):
            return
        self._load_model()
        with _model_lock, make_progress_bar("Judging", len(prompts), "prompts") as bar:
            for choices in self.mllm.choose(list(map(_sanitize_prompt, prompts)), options, lettered):
                self._write_answers(
                    (keys[prompts[request]], 0, json.dumps(probabilities), note)
                    for request, probabilities, note in choices
                )
                get_usage().counts["choices made"] += len(choices)
                bar.update(len(choices))

    def _write_answers(self, answers: Iterable[tuple[bytes, int, str, tuple]]) -> None:
        entries = []
        for key, position, text, note in answers:
            entries.append((key, position, text.encode(errors="replace")))
            if note:
                entries.append((make_key("note", key.hex()), position, json.dumps(note).encode()))
        self._cache.write(entries, self._model_name)

    def _report_model(self, keys: Iterable[bytes], count: int) -> None:
        """Report the model to the run, with the notes that a server attached to these answers."""
        notes = set()
        if isinstance(self.mllm, ServerMllm):
            for entry in self._cache.read([make_key("note", key.hex()) for key in keys], count):
                notes |= {(name, value) for note in entry.values() for name, value in json.loads(note)}
        get_usage().add_model(self._role, self._settings.mllm, self.mllm.get_identity(), notes)

    @retry_if_stale
    def _find_served_model(self, server: ServerMllm) -> dict[str, str]:
        """The server's last reply is cached, so that its cached answers still serve while it is down."""
        key, current = make_key("served", server.get_configured_identity()), server.fetch_served_model()
        previous = json.loads(next(self._cache.read([key])).get(0, b"{}"))
        if current not in (None, previous) and self._cache.writable:
            self._cache.execute_many("DELETE FROM entries WHERE key = ?", [(key,)])
            self._cache.write(
                [(key, 0, json.dumps(current).encode())], (server.get_configured_identity() | (current or {}))["model"]
            )
        return previous if current is None else current

    def _load_model(self) -> None:
        with _model_lock, get_usage().time_stage("loading"):
            self.mllm.load()


def get_rejected_settings(checkpoints: dict[str, dict[str, str]]) -> dict[str, None]:
    """None for each setting that a server did not accept. The seed is kept, since it still distinguishes runs."""
    names = {name for model in checkpoints.values() for name in model.get("refused", "").split(", ")}
    return dict.fromkeys(sorted(names - {"", "seed"}))


def _make_prompt_keys(series: str, identity: dict[str, str], prompts: list[Prompt], *options: object) -> dict:
    """The cache key of each distinct prompt, sorted so that prompts with a common prefix are adjacent.

    The strings and `options` that are hashed must not change, or released caches would stop serving.
    """
    namespace = make_key(identity, *options, DECODING_VERSION).hex()
    ordered = sorted(set(prompts), key=_serialize_prompt)
    return {prompt: make_key(series, namespace, _serialize_prompt(prompt)) for prompt in ordered}


def _serialize_prompt(prompt: Prompt) -> list[tuple[str, str]]:
    return [("picture", part.digest) if isinstance(part, PromptImage) else ("text", part) for part in prompt]


def _sanitize_prompt(prompt: Prompt) -> Prompt:
    return tuple(part if isinstance(part, PromptImage) else replace_surrogates(part) for part in prompt)


def _make_seed(key: bytes, sample: int) -> int:
    return int.from_bytes(make_key(key.hex(), sample)[:4]) >> 1  # every server accepts 31 bits

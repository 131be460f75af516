"""The MLLM with the workbook's prompts. Every caption is reported to the run, so that the run can be replayed."""

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from stt_lib.datasets.caption_files import CaptionKey, CaptionRow, find_caption_row, make_caption_key, read_captions
from stt_lib.errors import SttError
from stt_lib.inference.cached_mllm import CachedMllm
from stt_lib.models.hardware import Hardware
from stt_lib.models.mllms.base import Mllm, Prompt, PromptImage
from stt_lib.models.mllms.server import SERVER_PREFIX, ServerMllm
from stt_lib.querying import PromptTemplate, load_prompts
from stt_lib.settings import PRESETS, Settings
from stt_lib.storage.file_metadata import FileMetadata
from stt_lib.storage.store import Cache, make_key
from stt_lib.support.staleness import retry_if_stale
from stt_lib.support.usage import get_usage
from stt_lib.types import Item, Query, get_references

log = logging.getLogger(__name__)

_ASK_PREFIX, _JUDGE_PREFIX = "ask-", "judge-"  # of the name under which a user's prompt is recorded
_TOLERATED_EMPTY_COUNT = 10  # so few empty captions are no evidence against a model

type Fields = Sequence[str] | Sequence[Item]
"""The values of one field of a template, one for each prompt."""
type CustomFields = Mapping[str, Sequence[Any]]
"""The further fields of a user's prompt, each with a text for each query."""


class Generator:
    def __init__(self, settings: Settings, hardware: Hardware, cache: Cache) -> None:
        self._settings, self._file_metadata = settings, FileMetadata(cache)
        self._templates = load_prompts(settings.prompts)
        self._custom_prompts: dict[str, str] = {}
        self._cached_mllm = CachedMllm("mllm", settings, hardware, cache)
        if name := settings.captioner:  # it is local unless its name says otherwise, wherever the MLLM is
            settings = settings.but(mllm=name, base_url=settings.base_url if name.startswith(SERVER_PREFIX) else None)
        self._captioner = CachedMllm("captioner", settings, hardware, cache)
        self._replay_rows = read_captions(settings.captions) if settings.captions else None
        self._edited_captions: Mapping[CaptionKey, list[str]] = {}

    def with_captions(self, edited_captions: Mapping[CaptionKey, list[str]]) -> Generator:
        """A copy that returns these captions, which a user has edited, in place of the MLLM's."""
        other = copy(self)
        other._edited_captions = edited_captions
        return other

    @property
    def mllm(self) -> Mllm:
        return self._chat_model.mllm

    @property
    def captioner(self) -> Mllm:
        return self._captioner.mllm

    @retry_if_stale
    def captions(self, name: str, queries: Sequence[Query], count: int, greedy: bool = False) -> list[list[str]]:
        """`count` captions for each query, from the prompt `name`. A smaller count gives a prefix of a larger one."""
        get_references(queries)  # which refuses a query with none, even where captions are replayed
        keys = [make_caption_key(name, query) for query in queries]
        if all(key in self._edited_captions for key in keys):
            return [self._edited_captions[key][:count] for key in keys]
        if self._replay_rows is not None:
            return self._replay_captions(keys, count)
        return self._generate_captions(name, keys, self._build_query_prompts(name, queries), count, greedy)

    @retry_if_stale
    def ask(self, prompt: str, queries: Sequence[Query], count: int, fields: CustomFields) -> list[list[str]]:
        """`count` answers for each query to a user's prompt, which follows the reference."""
        if count not in range(1, 101):
            raise SttError(f"data.ask takes a k from 1 to 100, not {count!r}.")
        name = self._register_prompt(_ASK_PREFIX, prompt, "${image}", fields, len(queries))
        references, keys = get_references(queries), [make_caption_key(name, query) for query in queries]
        if fields:  # their values distinguish the answers to one query
            rows = zip(keys, zip(*fields.values(), strict=True), strict=True)
            keys = [key._replace(narration=" | ".join(values)) for key, values in rows]
        if self._replay_rows is not None:
            return self._replay_captions(keys, count)
        prompts = self.build_prompts(name, image=references, text=[query.instruction for query in queries], **fields)
        return self._generate_captions(name, keys, prompts, count, greedy=False)

    def judge(
        self, prompt: str, queries: Sequence[Query], pairs: Sequence[tuple[int, Item]], fields: CustomFields
    ) -> list[float]:
        """P(yes) for each pair of a query's index and a candidate. An answer that is neither yes nor no gives 0.5."""
        name = self._register_prompt(_JUDGE_PREFIX, prompt, "${image}${candidate}", fields, len(queries))
        if not pairs:
            return []
        rows, candidates = zip(*pairs, strict=True)
        pair_fields = {field: [values[row] for row in rows] for field, values in fields.items()}
        pair_fields["image"] = [queries[row].reference or "" for row in rows]
        pair_fields["text"] = [queries[row].instruction for row in rows]
        answers = self.choose(name, ("yes", "no"), False, candidate=candidates, **pair_fields)
        probabilities = [yes / (yes + no) if yes + no else 0.5 for yes, no in answers]
        judgements = get_usage().judgements
        for (row, candidate), probability in zip(pairs, probabilities, strict=True):
            key = make_caption_key(name, queries[row])
            line = {"prompt": name, "reference": key.reference, "text": key.instruction, "candidate": candidate.id}
            field_values = [values[row] for values in fields.values()]
            judgements[*line.values(), *field_values] = line | {"probability": probability}
        return probabilities

    def rewrites(
        self, name: str, queries: Sequence[Query], captions: Sequence[Sequence[str]], **fields: Sequence[str]
    ) -> list[list[str]]:
        """Each of each query's `captions`, rewritten greedily with no image. `fields` have a value for each query.

        A suffix after a colon in `name` distinguishes the uses of one prompt in a run's caption file.
        """
        keys = [make_caption_key(name, query)._replace(narration=query.narration) for query in queries]
        if self._replay_rows is not None:
            return self._replay_captions(keys, len(captions[0]))
        name = name.partition(":")[0]
        fields["text"] = [query.instruction for query in queries]
        rows = [row for row, query_captions in enumerate(captions) for _ in query_captions]
        repeated_fields = {field: [values[row] for row in rows] for field, values in fields.items()}
        flat_captions = [caption for query_captions in captions for caption in query_captions]
        prompts = self.build_prompts(name, caption=flat_captions, **repeated_fields)
        answers = iter(self._chat_model.generate(self._templates[name], prompts, 1, greedy=True))
        rewrites = [[next(answers)[0] for _ in query_captions] for query_captions in captions]
        return self._report_captions(keys, self.mllm, rewrites)

    @retry_if_stale
    def gallery_captions(self, items: Sequence[Item]) -> list[list[str]]:
        """The captioner's captions of each item. BLIP gives only one."""
        keys = [make_caption_key("gallery", item) for item in items]
        if self._replay_rows is not None:
            return [captions[: self._settings.gallery_captions] for captions in self._replay_captions(keys, None)]
        if self._upload_is_unauthorized:
            self.count_missing_gallery_captions(items)
        captions = self._captioner.generate(*self._build_gallery_request(items))
        return self._report_captions(keys, self.captioner, captions)

    @retry_if_stale
    def choose(
        self, name: str, options: Sequence[str], lettered: bool = True, /, **fields: Fields
    ) -> list[list[float]]:
        """The probability of each option of the multiple-choice prompt `name`, for each row of `fields`."""
        return self._chat_model.choose(self.build_prompts(name, **fields), options, lettered)

    def count_missing_captions(self, queries: Sequence[Query], count: int) -> int:
        """The number of these queries' target captions that the cache lacks."""
        prompts = self._build_query_prompts("target", queries)
        return self._cached_mllm.count_missing(self._templates["target"], prompts, count, greedy=False)

    def count_missing_gallery_captions(self, items: Sequence[Item]) -> int:
        """The number that the cache lacks. Any is an error if it would go to a server that is not the `captioner`."""
        missing_count = self._captioner.count_missing(*self._build_gallery_request(items))
        if missing_count and self._upload_is_unauthorized:
            raise SttError(
                "Captioning the gallery would upload all its images to the server. To allow that, set captioner="
                f"{SERVER_PREFIX}{self._settings.mllm.removeprefix(SERVER_PREFIX)}. To keep them here, name a local "
                f"model, as in captioner={PRESETS['laptop']['mllm']}."
            )
        return missing_count

    def build_prompts(self, name: str, /, **fields: Fields) -> list[Prompt]:
        """The template `name`, filled with the first value of each field, then with the second, and so on."""
        template = self._templates[name]
        get_usage().prompts[name] = self._custom_prompts.get(name, template.template)
        items = list({value for values in fields.values() for value in values if isinstance(value, Item)})
        digests = self._file_metadata.get_digests(items)
        images = {item: self._make_prompt_images(item, digest) for item, digest in zip(items, digests, strict=True)}
        columns = [
            [images[value] if isinstance(value, Item) else value for value in values] for values in fields.values()
        ]
        return [template.fill(**dict(zip(fields, row, strict=True))) for row in zip(*columns, strict=True)]

    @property
    def _chat_model(self) -> CachedMllm:
        if not self._cached_mllm.mllm.reads_prompts:
            raise SttError(f"{self._settings.mllm} only captions, and cannot follow a prompt. Set it as the captioner.")
        return self._cached_mllm

    def _generate_captions(
        self, name: str, keys: Sequence[CaptionKey], prompts: list[Prompt], count: int, greedy: bool
    ) -> list[list[str]]:
        captions = self._chat_model.generate(self._templates[name], prompts, count, greedy)
        return self._report_captions(keys, self.mllm, captions)

    def _register_prompt(self, prefix: str, prompt: str, images: str, fields: CustomFields, query_count: int) -> str:
        """Add a user's prompt to the templates, after the placeholders `images`, and return its name."""
        if not isinstance(prompt, str) or not prompt.strip():
            raise SttError(f"The prompt is {prompt!r}. Give a question as text, such as 'Is this {{text}}?'.")
        for field, values in fields.items():
            if field in ("image", "candidate", "text") or f"{{{field}}}" not in prompt:
                raise SttError(
                    f"The field {field} must appear in the prompt as {{{field}}}, and not be a reserved name."
                )
            is_list = isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)
            if not is_list or len(values) != query_count:
                raise SttError(f"The field {field} must be a list of {query_count} texts, one for each query.")
        template = prompt.replace("$", "$$")
        for field in ("text", *fields):
            template = template.replace(f"{{{field}}}", f"${{{field}}}")
        name = prefix + make_key(prompt, *sorted(fields)).hex()[:12]
        self._templates[name], self._custom_prompts[name] = PromptTemplate(template=images + template), prompt
        get_usage().prompts[name] = prompt
        return name

    @property
    def _upload_is_unauthorized(self) -> bool:
        return not self._settings.captioner and isinstance(self.captioner, ServerMllm)

    def _build_query_prompts(self, name: str, queries: Sequence[Query]) -> list[Prompt]:
        return self.build_prompts(name, image=get_references(queries), text=[query.instruction for query in queries])

    def _build_gallery_request(self, items: Sequence[Item]) -> tuple[PromptTemplate, list[Prompt], int, bool]:
        greedy = not self.captioner.reads_prompts
        count = 1 if greedy else self._settings.gallery_captions
        return self._templates["gallery"], self.build_prompts("gallery", image=items), count, greedy

    def _make_prompt_images(self, item: Item, digest: str) -> tuple[PromptImage, ...]:
        if not item.is_clip:
            return (PromptImage(digest, item),)
        count = self._settings.mllm_frames
        frames = [None] if self._settings.clip_layout == "grid" else list(range(count))
        return tuple(PromptImage(f"{digest}/{count}/{frame}", item, count, frame) for frame in frames)

    def _report_captions(self, keys: Sequence[CaptionKey], mllm: Mllm, captions: list[list[str]]) -> list[list[str]]:
        """Report the captions to the run. The query's text replaces an empty one, unless most are empty."""
        usage, model_name = get_usage(), mllm.get_identity()["model"]
        is_custom = any(key.prompt.startswith(_ASK_PREFIX) for key in keys)  # the text answers no such prompt
        empty_count, total = sum(samples.count("") for samples in captions), sum(map(len, captions))
        if empty_count and not is_custom:
            if empty_count > max(total / 2, _TOLERATED_EMPTY_COUNT):
                raise SttError(
                    f"{empty_count:,} of {total:,} captions by {model_name} were empty or refused, so the result would "
                    "not be this method's. Choose another model or prompt or, for a model that reasons, set "
                    "max_tokens=2048."
                )
            usage.counts["empty captions"] += empty_count
            log.warning("%d captions were empty or refused. The text, or 'a picture', replaces each.", empty_count)
            captions = [
                [caption or key.instruction or "a picture" for caption in samples]
                for key, samples in zip(keys, captions, strict=True)
            ]
        for key, samples in zip(keys, captions, strict=True):
            usage.captions[key] = CaptionRow(**key._asdict(), captions=samples, mllm=model_name)
        return captions

    def _replay_captions(self, keys: Sequence[CaptionKey], count: int | None) -> list[list[str]]:
        """The first `count` captions of each key in the file `settings.captions`, or all of them."""
        usage, rows, key_by_line = get_usage(), self._replay_rows or {}, dict[CaptionKey, CaptionKey]()
        for key in keys:
            row = find_caption_row(rows, key)
            captions = row.captions if row else []
            if not row or len(captions) < (count or 1):
                raise SttError(
                    f"{self._settings.captions} has {len(captions)} of the {count or 1} [{key.prompt}] captions needed "
                    f"for {key.reference} with {key.instruction!r}. Use the file of this benchmark and method, or ask "
                    "for fewer."
                )
            if key_by_line.setdefault(row.key, key) != key:
                message = "One replayed line serves several narrations of %s with %r."
                log.warning(message, key.reference, key.instruction)
            usage.captions[key] = row.model_copy(update=key._asdict() | {"captions": captions[:count]})
            usage.add_model("replayed", None, {"revision": "replayed"}, [("model", row.mllm or "unnamed")])
        return [usage.captions[key].captions for key in keys]

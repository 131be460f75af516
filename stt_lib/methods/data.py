"""A method's input. The built-in methods get nothing else, so a user's function can do all that they do."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.datasets.caption_files import CaptionKey
from stt_lib.errors import SttError
from stt_lib.index.index import Index
from stt_lib.inference.generation import Generator
from stt_lib.inference.models import Models
from stt_lib.methods.candidates import compute_candidate_costs
from stt_lib.methods.method import Method, MethodSpec, bind_method
from stt_lib.methods.queries import parse_queries
from stt_lib.settings import Settings
from stt_lib.support.tiling import Cost, compute_set_distance
from stt_lib.support.usage import get_usage
from stt_lib.types import Item, ParsedQuery, Query, get_references

_GALLERY_SAMPLE_SIZE = 4096
_MAX_FLOAT16_QUERIES = 4  # up to this count, converting the gallery to float32 costs more than the products

type Indices = Sequence[int] | Tensor


class Data:
    """Q queries and a gallery of N items. Each embedding is computed, through the cache, only if it is read.

    Every tensor is the reader's own copy, and may be changed. `settings` default to those of the index's models, and
    `edited_captions` replace the MLLM's.
    """

    def __init__(
        self,
        queries: Sequence[Query],
        index: Index,
        settings: Settings | None = None,
        edited_captions: Mapping[CaptionKey, list[str]] | None = None,
    ) -> None:
        self.queries, self._settings = tuple(queries), settings or index.models.settings
        self._index, self._edited_captions = index.with_settings(self._settings), edited_captions
        # A subset of the queries refers to them all, so that the models see them in full batches, once.
        self._all_queries, self._rows = self.queries, torch.arange(len(self.queries))
        self._query_values: dict[Hashable, Any] = {}

    # The queries

    @cached_property
    def references(self) -> Tensor:
        """The embedding of each query's reference: [Q, d]."""
        embed_images = self.models.features.embed_images
        return normalize(self._map_queries("references", lambda queries: embed_images(get_references(queries))), dim=-1)

    @cached_property
    def reference_regions(self) -> Tensor:
        """[Q, 49, d]"""
        features = self.models.features
        regions = self._map_queries("regions", lambda rows: features.embed_regions(get_references(rows), "references"))
        return regions.float()

    @cached_property
    def edits(self) -> Tensor:
        """The embedding of each query's text: [Q, d]."""
        return self._map_queries("texts", lambda queries: self.embed([query.text for query in queries]))

    @cached_property
    def captions(self) -> Tensor:
        """The embeddings of each query's target captions, Eq. 2: [Q, K, d]."""
        k = self.settings.k
        return self._map_queries(("captions", k), lambda queries: self.embed(self.mllm.captions("target", queries, k)))

    @cached_property
    def joint_embeddings(self) -> Tensor:
        """A joint encoder's embedding of each query's reference and text together: [Q, d]."""
        return normalize(self._map_queries("joint", self.models.features.embed_queries), dim=-1)

    def parse_queries(
        self, subject: str = "", positive_text: str | None = None, negative_text: str | None = None
    ) -> list[ParsedQuery]:
        """Each query's candidate subjects, positive text and negative text. An argument replaces what is parsed."""
        return parse_queries(self, subject, positive_text, negative_text)

    # The gallery

    @property
    def gallery(self) -> tuple[Item, ...]:
        return self._index.items

    @cached_property
    def pictures(self) -> Tensor:
        """The embedding of each whole gallery image: [N, d]."""
        return _copy_normalized(self._index.get_views(1).vectors[:, 0])

    @cached_property
    def views(self) -> Tensor:
        """Eq. 5, as [N, M, d]. A clip's views are the mean of its frames, and then those frames."""
        return _copy_normalized(self._index.get_views(self.settings.m).vectors)

    @cached_property
    def regions(self) -> Tensor:
        """[N, 49, d]. They have unit length to four digits."""
        return self._index.get_regions().to(torch.float32, copy=True)

    def load_regions(self) -> None:
        """Load all regions, for shortlists to read. Call it before reading `pictures`: one pass embeds both."""
        self._index.get_regions()
        if self.queries:
            _ = self.reference_regions

    @cached_property
    def typical(self) -> Tensor:
        """A sample of up to 4,096 gallery embeddings, [S, d], for statistics of the gallery."""

        def sample_gallery() -> Tensor:
            return self._index.get_views(1).vectors[sample_columns(self.gallery, _GALLERY_SAMPLE_SIZE), 0].float()

        return self._index.memoize("gallery sample", sample_gallery).clone()

    @property
    def columns(self) -> dict[str, int]:
        """The column of each gallery item, by id."""
        return self._index.columns

    @cached_property
    def candidates(self) -> Tensor:
        """[Q, N]: true for a query's candidates, or for every item if it lists none."""
        mask = torch.ones(len(self.queries), len(self.gallery), dtype=torch.bool)
        for row, query, columns in zip(mask, self.queries, self.candidate_columns, strict=True):
            if columns is not None:
                row.fill_(False)[columns] = True
            elif query.candidates and not any(item_id in self.columns for item_id in query.candidates):
                row.fill_(False)  # a subset of the gallery that has none of them
        return mask

    @cached_property
    def allowed(self) -> Tensor:
        """[Q, N]: true for the items that a query ranks, which are its candidates without its exclusions."""
        mask = self.candidates.clone()
        for row, query in zip(mask, self.queries, strict=True):
            row[self._find_columns(query.exclude)] = False
        return mask

    @cached_property
    def candidate_columns(self) -> list[Tensor | None]:
        """The columns of each query's candidates. None stands for the whole gallery."""
        converted: dict[int, Tensor | None] = {}  # queries often share one long list, which is converted once
        for query in self.queries:
            if id(query.candidates) not in converted:
                columns = self._find_columns(query.candidates or ())
                is_subset = 0 < len(set(columns)) < len(self.columns)
                converted[id(query.candidates)] = torch.tensor(columns) if is_subset else None
        return [converted[id(query.candidates)] for query in self.queries]

    # Models

    @property
    def models(self) -> Models:
        return self._index.models

    @property
    def settings(self) -> Settings:
        get_usage().read_settings = True
        return self._settings

    @property
    def encoder(self) -> dict[str, str]:
        """The encoder's model, revision and precision."""
        return self.models.features.encoder.get_identity()

    @property
    def frames(self) -> int:
        """The number of frames of a clip that are embedded."""
        return self.models.features.frames

    @property
    def device(self) -> str:
        """The fastest device for heavy arithmetic. The tensors here are on the CPU."""
        return self.models.hardware.device

    def embed(self, texts: Any, whole: bool = False, model: str | None = None, role: str = "sentences") -> Tensor:
        """Unit vectors [T, d] of a list of texts, or [Q, K, d] of K texts for each query.

        With `whole`, and always in a search, a text that exceeds the encoder's context is embedded in chunks. `model`
        is a sentence encoder to use in place of the image-text encoder, and the run records it under `role`.
        """
        texts = [texts] if isinstance(texts, str) else list(texts)
        if texts and all(isinstance(group, list | tuple) and len(group) == len(texts[0]) for group in texts):
            flat_texts = [text for group in texts for text in group]
            return self.embed(flat_texts, whole, model, role).unflatten(0, (len(texts), -1))
        if not texts or not all(isinstance(text, str) for text in texts):
            raise SttError("data.embed takes a list of one or more texts, or lists of texts that are equally long.")
        models = self.models
        features = models.get_sentence_features(role, model) if model else models.features
        embed_texts = features.embed_long_texts if whole or models.split_long_texts else features.embed_texts
        return normalize(embed_texts(texts), dim=-1)

    def embed_bank(self, texts: Sequence[str]) -> Tensor:
        """As `embed`, for a fixed list. The built-in lists ship with their embeddings by the default encoder."""
        return self.models.features.embed_bank(texts)

    def ask(self, prompt: str, k: int = 1, **fields: Sequence[str]) -> list[list[str]]:
        """For each query, `k` answers by the MLLM, which is shown the reference.

        In `prompt`, `{text}` is the query's text, and `{name}` is the query's value in the list `fields[name]`.
        """
        if fields:
            return self.mllm.ask(prompt, self.queries, k, fields)
        answers = self._map_queries(("ask", prompt, k), lambda queries: self.mllm.ask(prompt, queries, k, {}))
        return [list(samples) for samples in answers]

    def judge_candidates(self, prompt: str, **fields: Sequence[str]) -> Tensor:
        """[Q, N]: the MLLM's probability of "yes", shown the reference, if there is one, and then the candidate.

        `prompt` and `fields` are as in `ask`. Each pair costs a forward pass, so call this on a shortlist, as `rerank`
        gives one. An item that is not among a query's candidates is not judged, and gets 0.
        """
        probabilities, pairs = torch.zeros(self.candidates.shape), self.candidates.nonzero().tolist()
        candidates = [(row, self.gallery[column]) for row, column in pairs]
        probabilities[self.candidates] = torch.tensor(self.mllm.judge(prompt, self.queries, candidates, fields))
        return probabilities

    @property
    def mllm(self) -> Generator:
        """The MLLM with the workbook's named prompts: `captions`, `rewrites`, `choose` and `gallery_captions`."""
        generator = self.models.querying
        return generator.with_captions(self._edited_captions) if self._edited_captions else generator

    # Scores

    def scores(self, method: MethodSpec, /, **parameters: Any) -> Tensor:
        """The scores [Q, N] of any method. The keywords are its parameters, or settings."""
        bound_method, settings = bind_method(method, self.settings, parameters)
        data = self._copy(self._index, settings)
        data.report_call(bound_method)
        return bound_method(data)

    def cosine(self, probes: Tensor) -> Tensor:
        """The cosines [Q, N] of one embedding for each query, [Q, d], with the gallery, which is not copied."""
        return self._compute_cosines(probes, self._index.get_views(1).vectors)

    def compute_mean_view_cosines(self, embeddings: Tensor) -> Tensor:
        """As `cosine`, with the mean of each item's views."""
        means = self._index.get_mean_views(self.settings.m)
        if len(embeddings) <= _MAX_FLOAT16_QUERIES:
            return torch.stack([means[:, 0] @ row for row in normalize(embeddings, dim=-1).to(means)]).float()
        return self._compute_cosines(embeddings, means)

    def match(self, embeddings: Tensor, cost: Cost, products: torch.dtype | None = None) -> Tensor:
        """`cost` between each query's set [Q, K, d] and each item's views, as [Q, N]. See transport.py.

        It is computed for a query's candidates only. Any other item gets the highest cost among them.
        """
        views = self._index.get_views(self.settings.m).vectors
        return compute_candidate_costs(embeddings.to(self.device), views, self.candidate_columns, cost, products)

    # Derived data

    def using(self, encoder: Any) -> Data:
        """The same queries and gallery under another encoder. An image-only encoder has no `edits`."""
        return self.under(encoder=encoder)

    def under(self, **settings: Any) -> Data:
        """The same queries and gallery under other settings, such as `m=1`."""
        return self._copy(self._index, self._settings.but(**settings))

    def only(self, rows: Indices | None = None, columns: Indices | None = None) -> Data:
        """A subset of the queries, or of the gallery. Only the images in that subset are embedded for it."""
        index = self._index if columns is None else self._index.select(torch.as_tensor(columns).long().tolist())
        subset = self._copy(index, self._settings)
        if rows is not None:
            subset._rows = self._rows[torch.as_tensor(rows, dtype=torch.long)]
            subset.queries = tuple(self._all_queries[row] for row in subset._rows.tolist())
        return subset

    def once[T](self, build: Callable[..., T], *arguments: Hashable) -> T:
        """`build(data, *arguments)`, memoized while the gallery is open. It must not depend on the queries.

        It is computed again if it read a setting, such as `m` through `data.views`, and the settings have changed.
        """
        return self._index.memoize((build, *arguments), lambda: build(self.only(), *arguments), self._settings)

    # What the run records

    @property
    def counts(self) -> Counter[str]:
        """Counts that run.json records."""
        return get_usage().counts

    def report_call(self, method: Method) -> None:
        """Record in run.json that `method` was called on this data."""
        get_usage().method_calls[method.name] = method.get_arguments(self.settings)

    def warn(self, message: str) -> None:
        """Log `message` as a warning about the result, once."""
        get_usage().warn(message)

    def _copy(self, index: Index, settings: Settings) -> Data:
        """A copy without the cached properties."""
        other = copy(self)
        other.__dict__ = {name: value for name, value in vars(self).items() if not hasattr(Data, name)}
        other._index, other._settings = index.with_settings(settings), settings
        return other

    def _map_queries(self, name: Hashable, compute: Callable[[tuple[Query, ...]], Any]) -> Any:
        """This subset's rows of `compute(all queries)`, which is memoized."""
        if (key := (name, self.models.key)) not in self._query_values:
            self._query_values[key] = compute(self._all_queries)
        values = self._query_values[key]
        return values[self._rows] if isinstance(values, Tensor) else [values[row] for row in self._rows.tolist()]

    def _find_columns(self, ids: Sequence[str]) -> list[int]:
        columns = self.columns
        return [columns[item_id] for item_id in ids if item_id in columns]

    def _compute_cosines(self, embeddings: Tensor, views: Tensor) -> Tensor:
        return compute_set_distance(embeddings[:, None].to(self.device), views, lambda cosines: cosines[0, :, 0]).cpu()


def sample_columns(gallery: Sequence[Item], max_count: int) -> list[int]:
    """Columns at even steps through the sorted ids, so that the sample does not depend on the gallery's order."""
    step = -(-len(gallery) // max_count)
    return sorted(range(len(gallery)), key=lambda column: gallery[column].id)[::step]


def _copy_normalized(vectors: Tensor) -> Tensor:
    vectors = vectors.to(torch.float32, copy=True)
    return normalize(vectors, dim=-1, out=vectors)

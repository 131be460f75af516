"""One gallery's embeddings under one encoder, in memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple

from torch import Tensor

from stt_lib.index.requirements import Requirements
from stt_lib.inference.image_features import Views
from stt_lib.inference.models import Models, make_models_key
from stt_lib.settings import Settings
from stt_lib.support.usage import Usage, get_usage, record_usage
from stt_lib.types import Item


class Progress(NamedTuple):
    stage: str
    """One of "regions", "images", "captions" or "views"."""
    completed: int
    total: int


class _Memo(NamedTuple):
    value: Any
    usage: Usage
    """What computing the value used. Every run that reads the value records that."""
    settings: Settings | None


class Index:
    """Each embedding is read from the cache, or computed, on first use. It then stays in memory with the index.

    A search, an evaluation and the explorer all rank through `Data(queries, Index(items, models))`. If the
    caller has just read the items' content `digests`, passing them saves reading each file's metadata again.
    """

    def __init__(self, items: Sequence[Item], models: Models, digests: Sequence[str] | None = None) -> None:
        self.items, self.models, self._digests = tuple(items), models, digests
        self._memos: dict[Hashable, _Memo] = {}
        self._siblings: dict[Hashable, Index] = {}
        self._parent: tuple[Index, list[int]] | None = None

    @cached_property
    def columns(self) -> dict[str, int]:
        """The column of each item in a score matrix, by id."""
        return {item.id: column for column, item in enumerate(self.items)}

    def build(self, requirements: Requirements, m: int = 1) -> Iterator[Progress]:
        """Fill the cache with what `requirements` name, ahead of any query. It may be stopped after any step."""
        features = self.models.features
        if requirements.regions:  # first, since the same forward pass embeds the whole image
            yield from (Progress("regions", *step) for step in features.index_regions(self.items))
        if requirements.images:
            yield from (Progress("images", *step) for step in features.index_views(self.items, 1))
        if requirements.gallery_captions:
            completed = 0
            for batch in batched(self.items, self.models.hardware.batch_size):
                yield Progress("captions", completed, len(self.items))
                completed += len(self.models.querying.gallery_captions(batch))
            yield Progress("captions", completed, len(self.items))
        if requirements.views:
            yield from (Progress("views", *step) for step in features.index_views(self.items, m))

    def get_views(self, m: int) -> Views:
        """The first `m` views of every item."""
        if self._parent and self._parent[0]._count_loaded_views() >= m:
            parent, columns = self._parent
            return Views(parent.get_views(m).vectors[columns])
        if self._count_loaded_views() < m:
            self._memos.pop("views", None)
        views = self.memoize("views", lambda: self.models.features.read_views(self.items, m, self._digests))
        return views.take_first(m)

    def get_mean_views(self, m: int) -> Tensor:
        """The normalized mean of each item's first `m` views: [N, 1, d] in float16."""
        return self.memoize(("mean views", m), lambda: self.models.features.compute_mean_views(self.get_views(m)))

    def get_regions(self) -> Tensor:
        """Read-only unit vectors [N, 49, d] in float16."""
        if self._parent and "regions" in self._parent[0]._memos:
            parent, columns = self._parent
            return parent.get_regions()[columns]
        return self.memoize("regions", lambda: self.models.features.embed_regions(self.items, digests=self._digests))

    def select(self, columns: Sequence[int]) -> Index:
        """An index of some columns. It reads what this index has in memory, and embeds only its own items."""
        subset = Index([self.items[column] for column in columns], self.models)
        root, root_columns = self._parent or (self, range(len(self.items)))
        subset._parent = root, [root_columns[column] for column in columns]
        return subset

    def with_settings(self, settings: Settings) -> Index:
        """The index of the same items under the models that `settings` name, which may be this one."""
        if (key := make_models_key(settings)) == self.models.key:
            return self
        if key not in self._siblings:
            if self._parent:
                self._siblings[key] = self._parent[0].with_settings(settings).select(self._parent[1])
            else:
                self._siblings[key] = Index(self.items, self.models.with_settings(settings), self._digests)
        return self._siblings[key]

    def memoize[T](self, key: Hashable, compute: Callable[[], T], settings: Settings | None = None) -> T:
        """The value of `compute()`. If computing it read `data.settings`, it is valid for those `settings` only."""
        memo = self._memos.get(key)
        if memo is None or (memo.usage.read_settings and memo.settings != settings):
            with record_usage() as usage, usage.time_stage("gallery"):
                memo = self._memos[key] = _Memo(compute(), usage, settings)
        get_usage().add_provenance(memo.usage)
        return memo.value

    def _count_loaded_views(self) -> int:
        return self._memos["views"].value.m if "views" in self._memos else 0

"""The page's thumbnails. A card is rendered at once, and its image follows."""

from stt_lib.searching.contact_sheet import load_thumbnails
from stt_lib.types import Item

_CAPACITY = 2000
_BATCH_SIZE = 12


class ThumbnailCache:
    def __init__(self) -> None:
        self.missing: list[Item] = []
        """The items whose thumbnails the page has requested, and that are not loaded."""
        self._data_urls: dict[Item, str] = {}

    def get_data_url(self, item: Item) -> str:
        if item not in self._data_urls:
            self.missing.append(item)
        return self._data_urls.get(item, "")

    def get_next_batch(self, prefetched_items: list[Item]) -> list[Item]:
        """The items to load next: those that are missing on the page, or else `prefetched_items`."""
        items = self.missing or [item for item in prefetched_items if item not in self._data_urls]
        return list(dict.fromkeys(items))[:_BATCH_SIZE]

    def load_batch(self, items: list[Item]) -> None:
        data_urls = self._data_urls | dict(zip(items, load_thumbnails(items), strict=True))
        self._data_urls = dict(list(data_urls.items())[-_CAPACITY:])

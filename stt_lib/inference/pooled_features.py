"""`crops=pooled`: a crop is the mean of the regions that it covers, so all views cost one pass. This is not Eq. 5."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn.functional import normalize

from stt_lib.errors import SttError
from stt_lib.inference.image_features import Digests, Features, Steps, Views
from stt_lib.types import Item
from stt_lib.views import compute_region_weights

_VARIANT = ".pooled"  # part of the name of a stored matrix


class PooledFeatures(Features):
    def index_views(self, items: Sequence[Item], m: int) -> Steps:
        return self.index_regions(_require_images(items))

    def find_missing_views(self, items: Sequence[Item], m: int) -> list[list[int]]:
        return [list(range(m)) if missing else [] for missing in self.find_missing_regions(_require_images(items))]

    def _read_views(self, items: Sequence[Item], m: int, digests: Digests = None) -> Views:
        if m == 1:
            return super()._read_views(items, 1, digests)
        regions = self.embed_regions(_require_images(items))
        whole_images = super()._read_views(items, 1, digests)

        def pool_rows(start: int) -> Iterator[np.ndarray]:
            for row, digest in enumerate(self._file_metadata.get_digests(items[start:]), start):
                weights = torch.tensor([compute_region_weights(digest, index) for index in range(1, m)])
                crops = normalize(weights @ regions[row].float(), dim=-1).half()
                yield torch.cat([whole_images.vectors[row], crops]).numpy()[None]

        return Views(self._matrices.get_matrix(whole_images.keys, m, pool_rows, _VARIANT), whole_images.keys, _VARIANT)


def _require_images(items: Sequence[Item]) -> Sequence[Item]:
    if any(item.is_clip for item in items):
        raise SttError("crops=pooled is for images, and a clip's views are its frames. Leave the setting out.")
    return items

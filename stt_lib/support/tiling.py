"""Cosines between many sets of vectors, computed one tile at a time."""

from collections.abc import Callable
from functools import cache

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.errors import SttError
from stt_lib.support.batching import AdaptiveBatchSize, parallel_map

type Cost = Callable[[Tensor], Tensor]
"""Maps cosines [K, Q, M, N] to a distance for each pair of sets, [Q, N]."""

_CPU_TILE_SIDE = 640  # vectors; a tile of cosines then stays in the CPU's cache
_GPU_TILE_SIDE = 8192


def compute_set_distance(
    captions: Tensor | ArrayLike, views: Tensor | ArrayLike, cost: Cost, products: torch.dtype | None = None
) -> Tensor:
    """Return `cost` between every query [Q, K, d] and every gallery item [N, M, d], as [Q, N].

    Each tile is computed on the device of `captions`, so `views` may be float16 and memory-mapped.
    `products` is a lower precision for the matrix products alone.
    """
    captions, views = torch.as_tensor(captions), torch.as_tensor(views)
    shapes = list(captions.shape), list(views.shape)
    if (captions.ndim, views.ndim) != (3, 3) or shapes[0][2] != shapes[1][2] or 0 in (shapes[0][1], shapes[1][1]):
        raise SttError(f"Expected captions [Q, K, d] and views [N, M, d], not {shapes[0]} and {shapes[1]}.")
    dtype, device = torch.promote_types(captions.dtype, torch.float32), captions.device
    (query_count, k, d), (item_count, m, _) = shapes
    tile_side = _CPU_TILE_SIDE if captions.is_cpu else _GPU_TILE_SIDE
    query_blocks = normalize(captions.to(dtype), dim=-1).split(max(1, tile_side // k))
    caption_blocks = [block.transpose(0, 1).reshape(-1, d).to(products or dtype) for block in query_blocks]
    scale_cosines = query_count * k < d  # there are then fewer cosines to normalize than coordinates

    def compute_columns(item_views: Tensor) -> Tensor:
        rows = item_views.to(device).transpose(0, 1).to(dtype, memory_format=torch.contiguous_format).reshape(-1, d)
        inverse_norms = rows.norm(dim=-1).clamp_min(1e-12).reciprocal()
        rows = (rows if scale_cosines else rows * inverse_norms[:, None]).to(products or dtype)
        distances = []
        for block in caption_blocks:
            cosines = multiply_matrices(block, rows).to(dtype)
            cosines = cosines * inverse_norms if scale_cosines else cosines
            distances.append(cost(cosines.view(k, len(block) // k, m, -1)))
        return torch.cat(distances)

    distances, start = torch.empty(query_count, item_count, dtype=dtype, device=device), 0
    column_count = AdaptiveBatchSize(max(1, 2 * tile_side // m))
    map_tiles = parallel_map if captions.is_cpu else map
    while query_count and start < item_count:
        with column_count.shrink_on_out_of_memory():
            for columns in map_tiles(compute_columns, views[start:].split(column_count.size)):
                distances[:, start : start + columns.shape[1]] = columns
                start += columns.shape[1]
    return distances


def compute_paired_distance(captions: Tensor, views: Tensor, cost: Cost) -> Tensor:
    """Return `cost` between each query [Q, K, d] and its own candidates [Q, N, M, d], as [Q, N]."""
    views = views.to(captions.device, captions.dtype)
    products = torch.einsum("qkd,qnmd->kqmn", normalize(captions, dim=-1), views)
    return cost((products / views.norm(dim=-1).transpose(1, 2).clamp_min(1e-12)).contiguous())


def multiply_matrices(rows: Tensor, columns: Tensor) -> Tensor:
    """Return `rows @ columns.T`. Torch calls MKL, which beats oneDNN on AVX2 but leaves AMD's AVX-512 unused."""
    is_supported = rows.is_cpu and rows.dtype == torch.float32 and not rows.requires_grad
    if is_supported and torch.cpu.get_capabilities().get("avx512_f") and has_onednn():
        return torch.ops.mkldnn._linear_pointwise(rows, columns, None, "none", [], "")
    return rows @ columns.T


@cache
def has_onednn() -> bool:
    """Test oneDNN's operators once, since they are private to torch and may change."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")):
        return False
    ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    try:
        for weights in (ones, torch.ops.mkldnn._reorder_linear_weight(ones, 2)):
            torch.ops.mkldnn._linear_pointwise(ones, weights, None, "none", [], "")
    except AttributeError, RuntimeError, TypeError:
        return False
    return True

"""CLIP on a CPU, against a plain open_clip loop in float32. Loading and one warm-up pass are not timed."""

from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from PIL import Image

from stt_lib.errors import SttError
from stt_lib.models.encoders.openclip import OpenClipEncoder
from stt_lib.models.hardware import Hardware
from tools.bench.measurement import Job, Row, measure_seconds

QUERY_TABLE = Path(__file__).parents[2] / "data_manifests" / "edits" / "everyday.csv"


def load_baseline(name: str) -> tuple[Any, Any, Any]:
    """Return open_clip's own model, transform and tokenizer."""
    encoder = OpenClipEncoder(name, Hardware("cpu", "float32"), "auto")
    return *encoder._model_and_transform, encoder._tokenizer


def measure_images(job: Job) -> Iterator[Row]:
    for name in job.encoders or ["openai-b32", "openai-l14"]:
        yield from _measure_images(job, name)


def _measure_images(job: Job, name: str) -> Iterator[Row]:
    model, transform, _ = load_baseline(name)
    is_large = sum(parameter.numel() for parameter in model.visual.parameters()) > 2e8
    items = job.copy_images(job.scale_count(4 if is_large else 32))

    @torch.inference_mode()
    def run_baseline(count: int | None = None) -> None:
        for batch in batched(items[:count], 16):
            model.encode_image(torch.stack([transform(Image.open(item.path)) for item in batch]))

    def run_ours(regions: bool = False) -> None:
        features = job.create_models(encoder=name, precision="int8").features
        list(features.index_regions(items) if regions else features.index_views(items, 1))

    run_baseline(1)
    for _ in range(5 if is_large else 3):  # until the weights are packed, as in any job of a realistic size
        run_ours()
    baseline, ours, regions = measure_seconds(
        run_baseline, run_ours, lambda: run_ours(True), repeats=1 if is_large else 3
    )
    capabilities = torch.cpu.get_capabilities()
    target = 2.5 if capabilities.get("avx512_vnni") or capabilities.get("avx_vnni") else 1.6
    scale = 1000 / len(items)
    yield Row(f"An image, {name}, int8, mean of {len(items)}", scale * baseline, scale * ours, "ms", target)
    yield Row("The same with its regions", scale * baseline, scale * regions, "ms")


def measure_texts(job: Job) -> Iterator[Row]:
    """The gain falls as texts grow, so time the modification texts of a query table, and longer ones like captions."""
    name, table = (job.encoders or ["openai-b32"])[0], pd.read_csv(QUERY_TABLE)
    for texts in table["text"], "a photo of " + table["description"] + ", " + table["text"]:
        yield _measure_texts(job, name, list(texts.unique()[: job.scale_count(64)]))


def _measure_texts(job: Job, name: str, texts: list[str]) -> Row:
    model, _, tokenizer = load_baseline(name)

    @torch.inference_mode()
    def run_baseline() -> torch.Tensor:
        return torch.cat([model.encode_text(tokenizer(list(batch)), normalize=True) for batch in batched(texts, 32)])

    def run_ours() -> torch.Tensor:
        return job.create_models(encoder=name, precision="float32", device="cpu").features.embed_texts(texts)

    for _ in range(5):  # until the weights are packed
        embeddings = run_ours()
    if (cosine := torch.cosine_similarity(embeddings, run_baseline()).min()) < 0.9999:
        raise SttError(f"The text embeddings differ from open_clip's, at a cosine of {cosine:.5f}.")
    baseline, ours = (1000 * seconds / len(texts) for seconds in measure_seconds(run_baseline, run_ours, repeats=2))
    token_count = (tokenizer(texts).argmax(1) + 1).float().mean()
    return Row(f"A text of {token_count:.1f} tokens, {name}, float32, mean of {len(texts)}", baseline, ours, "ms", 6)

"""Fine-tune the T5 encoder for caption search, and store the weights as user data.

The paper does not describe its tuning. The loss here is symmetric InfoNCE on pairs of human captions of one image.
"""

import json
import math
import os
import random
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch.nn.functional import cross_entropy, normalize

from stt_lib.errors import SttError
from stt_lib.models.encoders.sentences import SentenceEncoder
from stt_lib.models.hardware import Hardware, select_hardware
from stt_lib.settings import get_cache_directory, wrap_validation_errors
from stt_lib.storage.migrations import resolve_migrated_path
from stt_lib.storage.store import make_key
from stt_lib.storage.user_data import TUNED_MODELS_DIRECTORY, create_user_data_directory, get_user_data_directory
from stt_lib.support.files import write_atomically
from stt_lib.support.progress import make_progress_bar
from stt_lib.types import Benchmark

if TYPE_CHECKING:
    from stt_lib.evaluation.study import Study

FORMAT_VERSION = 1
_RECORD_FILE = "tuning.json"
_FINGERPRINT_FILE = ".tuning/photos.txt"  # a hidden directory does not count in a model's revision


class Recipe(BaseModel):
    """The hyperparameters of the tuning. They are hashed into the tuned model's name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    base: str = "google-t5/t5-small"
    epochs: int = Field(1, ge=1)
    batch: int = Field(32, ge=2)
    learning_rate: float = Field(1e-3, gt=0)
    temperature: float = Field(0.05, gt=0)
    seed: int = 0


def tune(study: Study, **recipe: Any) -> Path:
    """Tune T5 on the captions of the images outside the study's gallery. The keywords are fields of `Recipe`."""
    with wrap_validation_errors("parameter"):
        validated_recipe = Recipe(**recipe)
    device = select_hardware(study.settings.device, study.settings.precision).device
    return train_t5(study.benchmark.outside, validated_recipe, device)


def train_t5(caption_lists: Sequence[Sequence[str]], recipe: Recipe, device: str) -> Path:
    """Return the directory of a model tuned on each image's captions. Equal inputs are trained on only once."""
    caption_lists = [captions for captions in caption_lists if len(captions) > 1]
    if len(caption_lists) < 2:
        raise SttError(
            "Tuning needs the captions of images outside the gallery, and there are none. For COCO val2017, put "
            "captions_train2017.json, from COCO's annotations_trainval2017.zip, in coco/annotations."
        )
    encoder = SentenceEncoder(recipe.base, Hardware(device, "float32"))
    name = _make_model_name(encoder, recipe, caption_lists)
    directory = _find_stored(name) or create_user_data_directory(TUNED_MODELS_DIRECTORY) / name
    if not directory.exists():
        losses = list(_run_training(encoder.model, caption_lists, recipe))
        if not all(map(math.isfinite, losses)):
            raise SttError(f"Training diverged at learning_rate={recipe.learning_rate}, and nothing was stored.")
        try:
            with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                encoder.model.save(f"{temporary_directory}/model", create_model_card=False)
                record = {"version": FORMAT_VERSION, "recipe": recipe.model_dump(), "losses": losses}
                Path(temporary_directory, "model", _RECORD_FILE).write_text(json.dumps(record))
                Path(temporary_directory, "model").rename(directory)
        except OSError as error:
            if not directory.exists():  # otherwise a concurrent process stored it first
                raise SttError(f"Cannot store the tuned model in {directory.parent}: {error}.") from None
    if not (directory / _FINGERPRINT_FILE).exists():  # without this file, `check_held_out` is stricter
        with suppress(SttError), write_atomically(directory / _FINGERPRINT_FILE) as temporary_path:
            temporary_path.write_text("\n".join(map(_compute_fingerprint, caption_lists)))
    return directory


def check_held_out(name: str | None, benchmark: Benchmark) -> None:
    """Refuse to score a model that was tuned on images of `benchmark`. An image is identified by its captions."""
    directory = Path(find_t5(name)).expanduser()
    if not benchmark.descriptions or not os.path.isfile(directory / _RECORD_FILE):
        return
    remedy = f"Tune one for it with `stt run tune_t5 -p benchmark {benchmark.name}`, or name another with t5=NAME."
    if (directory / _FINGERPRINT_FILE).exists():
        trained_on = set((directory / _FINGERPRINT_FILE).read_text().split())
        fingerprints = (_compute_fingerprint(benchmark.descriptions[item.id]) for item in benchmark.gallery)
        if count := sum(fingerprint in trained_on for fingerprint in fingerprints):
            raise SttError(f"{directory.name} was tuned on {count:,} of the gallery's images. {remedy}")
    elif not benchmark.name.startswith("sample"):  # whose images are in no training split
        # The model's name hashes its training captions, so it can prove that it was tuned for this benchmark.
        recipe = Recipe(**json.loads((directory / _RECORD_FILE).read_text())["recipe"])
        caption_lists = [captions for captions in benchmark.outside if len(captions) > 1]
        encoder = SentenceEncoder(recipe.base, Hardware("cpu", "float32"))
        if directory.name != _make_model_name(encoder, recipe, caption_lists):
            raise SttError(f"{directory.name} was tuned for another benchmark, perhaps on this one's images. {remedy}")


def tuning_losses(directory: Path) -> list[float]:
    """The loss of each training step."""
    return json.loads((directory / _RECORD_FILE).read_text())["losses"]


def make_default_t5(directory: Path) -> None:
    """Let `caption-t5` use this model whenever the setting `t5` is unset."""
    with write_atomically(create_user_data_directory(TUNED_MODELS_DIRECTORY) / "default") as temporary_path:
        temporary_path.write_text(directory.name)


def find_t5(name: str | None) -> str:
    """Resolve the setting `t5`: a model tuned here, a hub model or a directory, or else the default tuned model."""
    if name:
        directory = _find_stored(name) or resolve_migrated_path(Path(name).expanduser())
        return str(directory) if os.path.isfile(directory / _RECORD_FILE) else name
    if not (pointer := _find_stored("default")) or not (default := _find_stored(pointer.read_text())):
        raise SttError(
            "caption-t5 needs tuned weights, and there are none yet. Make them with `stt run tune_t5 -p benchmark "
            "coco-captions/val2017 -p gallery_limit 100`, or use `--set t5=sentence-transformers/sentence-t5-base`."
        )
    return str(default)


def _find_stored(name: str) -> Path | None:
    """A model is still in the cache directory if that is read-only, or has not been opened since an upgrade."""
    parents = get_user_data_directory(TUNED_MODELS_DIRECTORY), get_cache_directory() / TUNED_MODELS_DIRECTORY
    return next((parent / name for parent in parents if os.path.exists(parent / name)), None)


def _make_model_name(encoder: SentenceEncoder, recipe: Recipe, caption_lists: Sequence[Sequence[str]]) -> str:
    key = make_key(encoder.get_identity(), recipe.model_dump(exclude={"base"}), caption_lists).hex()
    return f"{re.split(r'[/@]', encoder.get_identity()['model'])[-1]}-tuned-{key[:10]}"


def _compute_fingerprint(captions: Sequence[str]) -> str:
    """Ignores order, case and punctuation, in which annotation files of the same images differ."""
    return make_key(sorted({re.sub(r"\W", "", caption.lower()) for caption in captions})).hex()[:16]


def _run_training(model: Any, caption_lists: Sequence[Sequence[str]], recipe: Recipe) -> Iterator[float]:
    """Yield each step's loss. Dropout is off, so the sampling of pairs is the only source of randomness."""
    rng, batches = random.Random(recipe.seed), []
    for _ in range(recipe.epochs):
        pairs = [rng.sample(captions, 2) for captions in rng.sample(caption_lists, len(caption_lists))]
        batches += [batch for batch in batched(pairs, recipe.batch) if len(batch) > 1]
    model.eval()[0].auto_model.get_input_embeddings().requires_grad_(False)  # most of the vocabulary never occurs
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], recipe.learning_rate)
    steps, warmup = len(batches), max(1, len(batches) // 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / warmup, 1 - step / steps))
    with make_progress_bar("Tuning T5", steps, "steps") as bar:
        for batch in batches:
            tokens = model.tokenizer([text for pair in batch for text in pair], padding=True, return_tensors="pt")
            embeddings = normalize(model(dict(tokens.to(model.device)))["sentence_embedding"], dim=-1)
            logits = embeddings[0::2] @ embeddings[1::2].T / recipe.temperature
            labels = torch.arange(len(batch), device=logits.device)
            loss = (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)) / 2
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            bar.update()
            yield loss.item()

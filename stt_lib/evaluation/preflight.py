"""Whether the models that a method requires are available, and how much work the cache leaves. No weights load."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from stt_lib.errors import SttError
from stt_lib.index.requirements import Requirements
from stt_lib.inference.models import Models
from stt_lib.inference.precomputed_features import PrecomputedFeatures
from stt_lib.models.checkpoints import Checkpoint
from stt_lib.models.encoders.base import Encoder
from stt_lib.models.mllms.server import ServerMllm
from stt_lib.settings import Settings
from stt_lib.types import Item, Query, get_references

VIEWS, TEXTS, CAPTIONS = "views embedded", "texts embedded", "captions generated"  # keys of `counts` in run.json
_GENERATOR_ROLES = ("mllm", "captioner")


def list_models(requirements: Requirements, settings: Settings, uses_judge: bool = False) -> list[tuple[str, Any]]:
    """The role and the name of each model that would be used. Replayed captions need no generator."""
    models = [("encoder", settings.encoder)] if requirements.images else []
    if requirements.mllm and not settings.captions:
        models.append(("mllm", settings.mllm))
    if requirements.gallery_captions and not settings.captions:
        models.append(("captioner", settings.captioner or settings.mllm))
    return [*models, *requirements.sentence_encoders, *([("judge", settings.judge)] if uses_judge else [])]


def find_model(role: str, name: Any, models: Models) -> Any:
    if role not in ("encoder", *_GENERATOR_ROLES):
        return models.get_sentence_features(role, name).encoder
    if name != (getattr(models.settings, role) or models.settings.mllm):
        models = models.with_settings(models.settings.but(**{role: name}))
    return models.features.encoder if role == "encoder" else getattr(models.querying, role)


def get_checkpoints(model: Any) -> list[Checkpoint]:
    """A server has none, and neither has a custom encoder."""
    return getattr(model, "checkpoints", [])


def check_models(
    requirements: Requirements,
    queries: Sequence[Query],
    gallery: Sequence[Item],
    models: Models,
    uses_judge: bool = False,
) -> None:
    """Before any work, find every model, and download those for which the cache leaves something to do."""
    required = list_models(requirements, models.settings, uses_judge)
    found_models = [(role, find_model(role, name, models)) for role, name in required]
    check_regions(requirements, models)
    if unavailable := [(role, model) for role, model in found_models if not _is_available(model)]:
        _, pending = count_work(requirements, queries, gallery, [models])
        for role, model in unavailable:
            if has_work(role, requirements, pending):
                prepare_model(model)


def check_regions(requirements: Requirements, models: Models) -> None:
    if requirements.regions:
        Encoder.require_regions(models.features.encoder)  # which may be a file of vectors


def prepare_model(model: Any) -> None:
    for checkpoint in get_checkpoints(model):
        checkpoint.fetch()
    if isinstance(model, ServerMllm):
        model.load()  # which reads the API key, and sends nothing


def has_work(role: str, requirements: Requirements, pending: Counter[str]) -> bool:
    """True where that is unknown: for a sentence encoder, or where a prompt may depend on earlier answers."""
    if role in _GENERATOR_ROLES:
        return requirements.prompts or bool(pending[CAPTIONS])
    return role != "encoder" or requirements.prompts or bool(pending[VIEWS] or pending[TEXTS])


def count_work(
    requirements: Requirements, queries: Sequence[Query], gallery: Sequence[Item], models_by_seed: Sequence[Models]
) -> tuple[Counter[str], Counter[str]]:
    """The total work, and the part of it that is not in the cache.

    The text counts are approximate: captions that are yet to be sampled may be equal, and a method may embed others.
    """
    total, pending = Counter[str](), Counter[str]()
    texts, unsampled_count = {query.text for query in queries}, 0
    queries = [query for query in queries if query.reference] or queries  # the others are ranked by their text
    for models in models_by_seed:
        settings = models.settings
        if requirements.target_captions:
            digests = models.file_metadata.get_digests(get_references(queries))
            count = settings.k * len(set(zip(digests, (query.instruction for query in queries), strict=True)))
            missing_count = 0 if settings.captions else models.querying.count_missing_captions(queries, settings.k)
            total[CAPTIONS] += count
            pending[CAPTIONS] += missing_count
            if missing_count:
                unsampled_count += count
            else:
                texts.update(*models.querying.captions("target", queries, settings.k))
        if requirements.gallery_captions and not settings.captions:
            count_per_image = settings.gallery_captions if models.querying.captioner.reads_prompts else 1
            total[CAPTIONS] += count_per_image * len(set(models.file_metadata.get_digests(gallery)))
            pending[CAPTIONS] += models.querying.count_missing_gallery_captions(gallery)
    models = models_by_seed[0]
    if requirements.images and not isinstance(models.features, PrecomputedFeatures):
        references = get_references(queries) if requirements.reference_embedding else []
        total[VIEWS], pending[VIEWS] = _count_forward_passes(models, gallery, references, requirements)
        total[TEXTS] = len(texts) + unsampled_count
        pending[TEXTS] = models.features.count_missing_texts(list(texts)) + unsampled_count
    return total, pending


def _count_forward_passes(
    models: Models, gallery: Sequence[Item], references: Sequence[Item], requirements: Requirements
) -> tuple[int, int]:
    """The total and the pending count. Copies of a file share their passes, and regions come with view 0."""
    features = models.features
    total, pending = set[tuple[str, int | None]](), set[tuple[str, int | None]]()
    for items, m in ((gallery, models.settings.m if requirements.views else 1), (references, 1)):
        digests, missing_views = models.file_metadata.get_digests(items), features.find_missing_views(items, m)
        missing_regions = features.find_missing_regions(items) if requirements.regions else [False] * len(items)
        for item, digest, missing, lacks_regions in zip(items, digests, missing_views, missing_regions, strict=True):
            views, region_pass = (range(features.frames), None) if item.is_clip else (range(m), 0)
            total.update((digest, view) for view in views)
            pending.update((digest, view) for view in (views if item.is_clip and missing else missing))
            if requirements.regions:
                total.add((digest, region_pass))
            if lacks_regions:
                pending.add((digest, region_pass))
    return len(total), len(pending)


def _is_available(model: Any) -> bool:
    try:
        if isinstance(model, ServerMllm):
            model.load()
        return not any(checkpoint.missing_files for checkpoint in get_checkpoints(model))
    except SttError:
        return False

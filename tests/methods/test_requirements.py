"""What each built-in method declares, against what it reads."""

import pytest

from stt_lib import Data, Index, Models, Query, record_usage, search
from stt_lib.errors import NoReferenceError
from stt_lib.methods.registry import METHODS


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"joint"}))  # joint needs another encoder
def test_a_method_declares_what_it_reads(name, settings, items):
    parameters = {"rewrites": 1, "t5": settings.judge, "pool": 2, "verify_depth": 1, "trust": "full"}
    method = METHODS[name]
    settings = settings.but(
        gallery_captions=1, **{key: parameters[key] for key in parameters.keys() & method.parameters}
    )
    index, declared = Index(items[:3], Models(settings)), method.get_requirements(settings)
    with record_usage() as usage:
        method(Data([Query(text="red", reference=items[0])], index))
    roles = usage.describe_models().keys()
    assert ("encoder" in roles, "mllm" in roles) == (declared.images, declared.mllm)
    assert ("gallery" in usage.prompts, "target" in usage.prompts) == (
        declared.gallery_captions,
        declared.target_captions,
    )
    assert roles - {"encoder", "mllm", "captioner"} == {role for role, _ in declared.sentence_encoders}
    features = index.models.features
    assert features.find_missing_regions(items[1:2]) == [not declared.regions]
    assert (features.find_missing_views(items[1:2], settings.m) == [[]]) == declared.views
    if not declared.reference or name == "verify":  # verify replaces a first stage that needs a reference
        method(Data([Query(text="red")], index))
    else:
        with pytest.raises(NoReferenceError):
            method(Data([Query(text="red")], index))


def test_a_function_that_memoizes_by_id_sees_only_real_embeddings(image_directory, tiny_settings):
    embeddings = {}

    def score_memoized(data):
        for item, embedding in zip(data.gallery, data.pictures, strict=True):
            embeddings.setdefault(item.id, embedding)
        return [[float(embeddings[item.id] @ text) for item in data.gallery] for text in data.edits]

    expected = [hit.path for hit in search(image_directory, "red", method="text", **tiny_settings)]
    assert [hit.path for hit in search(image_directory, "red", method=score_memoized, **tiny_settings)] == expected

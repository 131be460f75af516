import json
import shutil

import pytest

from stt_lib.datasets.caption_files import dump_captions
from stt_lib.errors import SttError
from stt_lib.inference.models import Models
from stt_lib.querying import clean_caption, load_prompts
from stt_lib.storage.store import Cache
from stt_lib.support.usage import record_usage
from stt_lib.types import Item, Query


def sample_and_count(settings, queries, k=3):
    with record_usage() as usage:
        captions = Models(settings).querying.captions("target", queries, k)
    return captions, usage.counts["captions generated"]


@pytest.fixture
def queries(items):
    return [Query(text=text, reference=items[index]) for index, text in [(0, "red"), (0, "blue"), (1, "red")]]


def test_one_generation_for_each_distinct_query(settings, queries, image_directory):
    copy = Item("copy", image_directory / "copy.png")
    shutil.copy(queries[0].reference.path, copy.path)
    captions, count = sample_and_count(settings, [*queries, Query(text="red", reference=copy)])
    assert count == 9 and captions[3] == captions[0]
    assert len({caption for samples in captions for caption in samples}) > 6


def test_a_sample_depends_on_its_seed_and_index_alone(settings, queries, tmp_path):
    together, _ = sample_and_count(settings, queries, 5)
    alone = Models(settings, Cache(tmp_path / "other")).querying
    assert alone.captions("target", queries[1:2], 2) == [together[1][:2]]
    assert alone.captions("target", queries[1:2], 5) == [together[1]]
    assert sample_and_count(settings.but(alpha=0.9), queries, 4) == ([samples[:4] for samples in together], 0)
    for change in ({"seed": 1}, {"temperature": 2}, {"top_p": 0.1}, {"max_tokens": 3}):
        assert sample_and_count(settings.but(**change), queries, 5)[0] != together


def test_a_prompt_can_be_replaced(settings, queries, tmp_path):
    before, _ = sample_and_count(settings, queries)
    (tmp_path / "p.toml").write_text('[target]\ntemplate = "$image costs $$1: $text"')
    assert load_prompts(tmp_path / "p.toml")["target"].fill(image="I", text="$image {x}") == ("I costs $1: $image {x}",)
    after, count = sample_and_count(settings.but(prompts=tmp_path / "p.toml"), queries)
    assert count == 9 and after != before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[target]\ntemplate = "$text"', r"must use \$image and \$text"),
        ('[taget]\ntemplate = "x"', "unknown prompt"),
        ('target = "x"', "Each needs"),
        ("[target", "Cannot read"),
    ],
)
def test_bad_prompts_are_explained(tmp_path, content, message):
    (tmp_path / "p.toml").write_text(content)
    with pytest.raises(SttError, match=message):
        load_prompts(tmp_path / "p.toml")


@pytest.mark.parametrize(
    ("answer", "caption"),
    [
        ("\n **Edited Description (add a hat):** A cat in a hat.\nPicture: a dog", "A cat in a hat."),
        ("Description:\n“A  dog”", "A dog"),
        ("A bus on St. Mary road", "A bus on St. Mary road"),
        (" ...", ""),
    ],
)
def test_cleaning(answer, caption):
    assert clean_caption(answer) == caption


def test_reasoning_is_left_out_of_the_caption():
    osrcir = load_prompts()["osrcir"]
    assert osrcir.extract_caption("Original: a\nThought: b\n**Target:** A red bus.\n") == "A red bus."
    assert osrcir.extract_caption("It thinks.\nA red bus.") == "A red bus."


def test_exported_captions_replay_with_no_mllm(settings, queries, tmp_path):
    models, path = Models(settings), tmp_path / "captions.jsonl"
    with record_usage() as usage:
        captions = models.querying.captions("target", queries, 3)
    path.write_text("\ufeff" + dump_captions(usage.captions.values()).replace("\n", "\r\n\r\n"))
    replay = settings.but(mllm="not a model", captions=path)
    assert sample_and_count(replay, queries, 2) == ([samples[:2] for samples in captions], 0)
    with pytest.raises(SttError, match="has 3 of the 4"):
        sample_and_count(replay, queries, 4)
    path.write_text(json.dumps({"version": 2, "reference": "a", "instruction": "b", "captions": ["c"]}))
    with pytest.raises(SttError, match="line 1: version"):
        sample_and_count(replay, queries)

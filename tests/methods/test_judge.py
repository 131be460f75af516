"""data.judge_candidates, the method verify and prompts with fields, against a server whose answers are known."""

import base64
import io
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from stt_lib import Benchmark, Data, Index, Item, Models, Query, SttError, configure, evaluate, load_run, search
from stt_lib.methods.verify import TEXT_PROMPT
from tests.searching.test_search import ColourEncoder
from tests.servers import run_chat_server

REDS = [250, 200, 150, 100, 50]  # the red level of each image, in the order in which the text "red" ranks them


@pytest.fixture
def gallery(tmp_path):
    for level in REDS:
        Image.new("RGB", (32, 32), (level, 100, 0)).save(tmp_path / f"{level}.png")
    return [Item(str(level), tmp_path / f"{level}.png") for level in REDS]


@pytest.fixture
def server():
    """It answers yes with the probability `state.judge(red level of the last image)`, and logs each prompt."""
    state = SimpleNamespace(prompts=[], judge=lambda level: level / 500)

    def describe_part(part):
        if part["type"] == "text":
            return part["text"]
        image = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
        return int(round(np.asarray(image)[..., 0].mean(), -1))

    def respond(request):
        body = json.loads(request.body)
        state.prompts.append(parts := [describe_part(part) for part in body["messages"][-1]["content"]])
        probability = state.judge([part for part in parts if isinstance(part, int)][-1])
        top = [{"token": "Yes", "logprob": math.log(probability)}, {"token": "No", "logprob": math.log1p(-probability)}]
        best = max(top, key=lambda entry: entry["logprob"])
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": parts[-1]}}
        if body.get("logprobs"):
            choice["message"]["content"], choice["logprobs"] = (
                best["token"],
                {"content": [best | {"top_logprobs": top}]},
            )
        return 200, {"Content-Type": "application/json"}, json.dumps({"choices": [choice]}).encode()

    with run_chat_server(respond) as address:
        state.settings = configure(encoder=ColourEncoder(), mllm="server:judge", base_url=f"{address}/v1")
        yield state


def test_the_judge_sees_the_reference_and_then_the_candidate_once(server, gallery):
    queries = [Query(text="a $5 {text}", reference=gallery[4]), Query(text="b", candidates=["200", "100"])]
    data = Data(queries, Index(gallery, Models(server.settings)))
    expected = torch.tensor([[0.5, 0.4, 0.3, 0.2, 0.1], [0, 0.4, 0, 0.2, 0]])
    for _ in range(2):
        torch.testing.assert_close(data.judge_candidates("Is it {text}?"), expected)
    with_reference = [[50, level, "Is it a $5 {text}?"] for level in REDS]
    assert sorted(server.prompts, key=str) == sorted([*with_reference, [200, "Is it b?"], [100, "Is it b?"]], key=str)


def test_a_local_model_gives_cached_probabilities(settings, items):
    data = Data([Query(text="red", reference=items[0])], Index(items[1:3], Models(settings)))
    probabilities = data.judge_candidates("Is it {text}?")
    assert probabilities.shape == (1, 2) and ((probabilities > 0) & (probabilities < 1)).all()
    assert data.only(columns=[1]).judge_candidates("Is it {text}?").item() == probabilities[0, 1]


def test_one_answer_feeds_the_next_prompt(server, gallery):
    queries = [Query(text=text, reference=gallery[0]) for text in ("red", "blue")]
    data = Data(queries, Index(gallery, Models(server.settings)))
    captions = [answers[0] for answers in data.ask("Say {text} $x")]  # the server repeats its prompt
    assert data.ask("Edit {caption} by {text}", caption=captions) == [
        ["Edit Say red $x by red"],
        ["Edit Say blue $x by blue"],
    ]


@pytest.mark.parametrize("call", [Data.ask, Data.judge_candidates])
@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        (" ", {}, "The prompt is"),
        ("{caption}", {"caption": ["one", "two"]}, "list of 1 texts"),
        ("{caption}", {"caption": "a"}, "list of 1 texts"),
        ("{text}", {"caption": ["a"]}, "must appear in the prompt"),
        ("{text}", {"text": ["a"]}, "reserved"),
    ],
)
def test_a_bad_prompt_or_field_is_a_clear_error(settings, gallery, call, prompt, fields, message):
    with pytest.raises(SttError, match=message):
        call(Data([Query(text="a", reference=gallery[0])], Index(gallery, Models(settings))), prompt, **fields)


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        (lambda level: 0.99 - level / 1000, REDS),  # yes to all, and surest of the worst
        (lambda level: 0.4 - level / 1000, REDS),  # no to all
        (lambda level: 0.9 if level in (150, 50) else 0.1, [150, 250, 200, 100, 50]),
    ],
)
def test_verify_moves_only_rejected_candidates_and_saves_its_judgements(server, gallery, tmp_path, judge, expected):
    server.judge = judge
    benchmark = Benchmark(queries=[Query(text="red", targets="150")], gallery=gallery)
    run = evaluate(benchmark, "verify", server.settings, first_stage="text", verify_depth=3)
    assert list(map(int, run.rankings[0].ids)) == expected and list(run.record["calls"]) == ["text"]
    run.save(tmp_path / "run")
    judgements = {line["candidate"]: line["probability"] for line in load_run(tmp_path / "run").judgements}
    assert judgements == pytest.approx({str(level): judge(level) for level in REDS[:3]})


@pytest.mark.parametrize("composed_count", [0, 1])
def test_verify_judges_the_queries_without_a_reference_too(server, gallery, composed_count):
    composed = [Query(id="composed", text="blue", reference=gallery[4], targets="150")][:composed_count]
    benchmark = Benchmark(queries=[Query(id="text", text="red", targets="150"), *composed], gallery=gallery)
    run = evaluate(benchmark, "verify", server.settings, first_stage="slerp", verify_depth=2)
    assert sum(prompt[-1] == TEXT_PROMPT.format(text="red") for prompt in server.prompts) == 2
    assert "text+not" in run.record["calls"]


def test_verify_takes_the_parameters_of_its_first_stage_only(server, gallery):
    benchmark = Benchmark(queries=[Query(text="red", reference=gallery[4], targets="150")], gallery=gallery)
    run = evaluate(benchmark, "verify", server.settings, first_stage="slerp", slerp=0.3)
    assert run.record["calls"] == {"slerp": {"slerp": 0.3}}
    for changes, message in (
        ({"first_stage": "slerp", "alpha": 1}, "no parameter alpha"),
        ({"first_stage": "verify"}, "another method"),
        ({"first_stage": "nope"}, "Unknown method"),
    ):
        with pytest.raises(SttError, match=message):
            evaluate(benchmark, "verify", server.settings, **changes)


def test_verify_takes_the_parameters_of_a_method_that_its_first_stage_calls(settings, clips):
    benchmark = Benchmark(queries=[Query(text="jump", reference=clips[0], targets=clips[1])], gallery=clips[:3])
    changes = {"first_stage": "more", "selection": "compose", "tournament": "none", "verify_depth": 1}
    run = evaluate(benchmark, "verify", settings, **changes, steady_weight=0.3)
    assert run.record["calls"]["compose"]["steady_weight"] == 0.3


def test_a_subset_without_a_querys_candidates_judges_nothing(server, gallery):
    data = Data([Query(text="red", candidates=["250", "200"])], Index(gallery, Models(server.settings)))
    assert data.only(columns=[3]).judge_candidates("Is it {text}?").tolist() == [[0]] and not server.prompts


def test_a_search_judges_one_shortlist_after_stt(server, gallery, tmp_path, monkeypatch):
    monkeypatch.setattr("stt_lib.searching.execution.SHORTLIST_SIZE", 3)
    calls, judge_candidates = [], Data.judge_candidates
    monkeypatch.setattr(Data, "judge_candidates", lambda *arguments: calls.append(1) or judge_candidates(*arguments))
    options = server.settings.explicit_values | {"first_stage": "stt", "verify_depth": 2, "k": 1}
    assert len(search(tmp_path, "red", gallery[0].path, method="verify", **options)) == 4 and len(calls) == 1

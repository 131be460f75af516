"""The client for OpenAI-compatible servers, against mocks on 127.0.0.1."""

import json
import math
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from transformers import AutoModelForImageTextToText

from stt_lib import configure
from stt_lib.datasets.benchmarks import sample
from stt_lib.errors import SttError
from stt_lib.inference.models import Models
from stt_lib.models.hardware import Hardware
from stt_lib.models.mllms.local import LocalMllm
from stt_lib.models.mllms.server import ServerMllm
from stt_lib.storage.store import Cache
from stt_lib.support.usage import record_usage
from stt_lib.types import Query
from tests.servers import run_chat_server, run_http_server, run_server_process

OPTIONS = ["first", "second", "tie", "neither"]
API_KEY = "sk-test-0123456789"
JSON_HEADERS = {"Content-Type": "application/json", "Retry-After-Ms": "1"}


def make_reply(content, finish_reason="stop", **message_fields):
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content, **message_fields},
    }
    return 200, JSON_HEADERS, json.dumps({"choices": [choice]}).encode()


def make_error(status, message="no", code=None):
    return status, JSON_HEADERS, json.dumps({"error": {"message": message, "code": code}}).encode()


def make_choice_reply(content, first_token_probabilities):
    completion = json.loads(make_reply(content)[2])
    if first_token_probabilities:
        top_logprobs = [
            {"token": token, "logprob": math.log(value)} for token, value in first_token_probabilities.items()
        ]
        completion["choices"][0]["logprobs"] = {"content": [top_logprobs[0] | {"top_logprobs": top_logprobs}]}
    return 200, JSON_HEADERS, json.dumps(completion).encode()


def fetch_choices(address, options, lettered=True, prompt_count=1):
    mllm = ServerMllm(configure(mllm="server:mock", base_url=f"{address}/v1", concurrency=1))
    batches = mllm.choose([("A question.",)] * prompt_count, options, lettered)
    return [choice.probabilities for batch in batches for choice in batch]


@pytest.fixture
def fetch_captions(items):
    def fetch_from(address, k=3, **settings):
        models = Models(configure(mllm="server:mock", base_url=f"{address}/v1", **settings))
        return models.querying.captions("target", [Query(text="at night", reference=items[0])], k)[0]

    return fetch_from


def test_each_sample_is_a_request_and_concurrency_is_bounded(fetch_captions):
    bodies, in_flight, in_flight_counts, barrier = [], [], [], threading.Barrier(3, timeout=30)

    def respond(request):
        bodies.append(body := json.loads(request.body))
        in_flight.append(1)
        in_flight_counts.append(len(in_flight))
        barrier.wait()
        in_flight.pop()
        return make_reply(f"caption {body['seed']}")

    with run_chat_server(respond) as address:
        captions = fetch_captions(address, k=9, concurrency=3)
        assert fetch_captions(address, k=9) == captions and len(bodies) == len(set(captions)) == 9
    assert max(in_flight_counts) == 3 and "n" not in bodies[0]
    assert [part["type"] for part in bodies[0]["messages"][0]["content"]] == ["text", "image_url", "text"]


@pytest.mark.parametrize("server", ["vllm", "transformers"])
@pytest.mark.parametrize("is_configured", [False, True])
def test_a_checkpoints_top_k_of_1_never_makes_the_samples_equal(fetch_captions, server, is_configured):
    def respond(request):
        body = json.loads(request.body)
        if server == "transformers" and (unknown := body.keys() & {"top_k", "repetition_penalty"}):
            return 422, JSON_HEADERS, json.dumps({"detail": f"Unexpected fields in the request: {unknown}"}).encode()
        parameters = body if server == "vllm" else json.loads(body.get("generation_config", "{}"))
        used = {"top_k": 1, "repetition_penalty": 1.05} | parameters  # as Qwen2-VL ships
        return make_reply(f"{used['top_k']} {used['repetition_penalty']} {body['seed'] if used['top_k'] > 1 else 0}")

    with run_chat_server(respond) as address:
        captions = fetch_captions(address, server=server if is_configured else "generic")
    assert len(set(captions)) == 3 and all(caption.startswith("50 1.0 ") for caption in captions)


@pytest.mark.parametrize(
    ("content", "first_token", "expected"),
    [
        ("B", {"B": 0.6, " A": 0.15, "A": 0.05, "The": 0.2}, [0.25, 0.75, 0, 0]),
        ("The answer is C.", {"The": 0.9, "A": 0.1}, [0, 0, 1, 0]),
        ("Neither of them.", None, [0, 0, 0, 1]),
        ("A dog runs.", None, [0, 0, 0, 0]),
    ],
)
def test_lettered_choices_come_from_logprobs_or_else_from_the_text(content, first_token, expected):
    with run_chat_server(lambda _: make_choice_reply(content, first_token)) as address:
        assert fetch_choices(address, OPTIONS) == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("content", "first_token", "expected"),
    [
        ("Yes", {"Yes": 0.5, " yes": 0.1, "No": 0.15, "NO": 0.05, "Not": 0.2}, [0.75, 0.25]),
        ("**No**", {"**": 0.9, "Yes": 0.1}, [0, 1]),
        ("Yes, there is no dog.", None, [1, 0]),
        ("No, although a yes would be close.", None, [0, 1]),
        ("The answer is no because it is day.", None, [0, 1]),
        ("There is no doubt, so yes.", None, [1, 0]),
        ("I cannot say yes or no.", None, [0, 0]),
        ("Nothing changed.", None, [0, 0]),
    ],
)
def test_word_choices_come_from_logprobs_or_else_from_the_text(content, first_token, expected):
    with run_chat_server(lambda _: make_choice_reply(content, first_token)) as address:
        assert fetch_choices(address, ["yes", "no"], lettered=False) == [pytest.approx(expected)]


def test_logprobs_are_omitted_once_the_server_rejects_them():
    responses = [make_error(400, "logprobs is not supported"), make_reply("B"), make_reply("C")]
    with run_chat_server(lambda _: responses.pop(0)) as address:
        assert fetch_choices(address, OPTIONS, prompt_count=2) == [[0, 1, 0, 0], [0, 0, 1, 0]]


def test_retries_are_made_and_bounded(fetch_captions):
    responses = [make_error(429), make_error(500), make_reply("at last"), *[make_error(503)] * 9]
    with run_chat_server(lambda _: responses.pop(0)) as address:
        assert fetch_captions(address, k=1, retries=2) == ["at last"]
        with pytest.raises(SttError, match="503"):
            fetch_captions(address, k=2, retries=2)
    assert len(responses) == 6


@pytest.mark.parametrize(
    "response",
    [
        make_reply(None, refusal="I cannot"),
        make_reply("x", "content_filter"),
        make_reply(" "),
        make_error(400, code="content_filter"),
        make_reply("I\u2019m sorry, but I can\u2019t assist with that."),
        make_reply("I am unable to describe people in images."),
    ],
)
def test_the_modification_text_replaces_a_refusal_or_an_empty_reply(fetch_captions, response, caplog):
    with run_chat_server(lambda _: response) as address:
        assert fetch_captions(address, k=1) == ["at night"]
    assert "empty or refused" in caplog.text


def test_equal_answers_warn(fetch_captions, caplog):
    with run_chat_server(lambda _: make_reply("the same")) as address:
        fetch_captions(address)
    assert "All 3 captions are equal" in caplog.text


def test_finished_answers_survive_a_failure(fetch_captions):
    responses = [make_reply("one"), make_reply("two"), make_error(401), make_reply("three"), make_reply("four")]
    with run_chat_server(lambda _: responses.pop(0)) as address:
        with pytest.raises(SttError, match="resumes"):
            fetch_captions(address, k=4, concurrency=1)
        assert fetch_captions(address, k=4, concurrency=1) == ["one", "two", "three", "four"]


def test_the_key_is_sent_but_never_written(stt, flags, monkeypatch, tmp_path):
    monkeypatch.setenv("STT_SERVER_KEY", API_KEY)
    authorizations, is_broken = set(), []

    def respond(request):
        authorizations.add(request.headers["Authorization"])
        return make_error(401, f"bad key {API_KEY}") if is_broken else make_reply("fine")

    with run_chat_server(respond) as address:
        command = [
            "evaluate",
            "sample",
            "--limit",
            2,
            "--out",
            tmp_path / "out",
            *flags,
            "--set",
            f"base_url={address}",
        ]
        success = stt(*command)
        is_broken.append(True)
        failure = stt(*command, "--set", "seed=1")
    assert (success.code, failure.code, authorizations) == (0, 1, {f"Bearer {API_KEY}"})
    assert API_KEY not in success.out + success.err + failure.out + failure.err
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and API_KEY.encode() in path.read_bytes()]


def test_a_secret_in_the_address_is_refused_without_being_repeated():
    with pytest.raises(SttError, match="Put the key in the variable") as error:
        configure(base_url=f"http://me:{API_KEY}@127.0.0.1/v1")
    assert API_KEY not in str(error.value)


@pytest.mark.real_models
def test_a_real_transformers_server(tmp_path):
    # As shipped, it reads an image as 13 tiles and in bfloat16, which takes minutes on some CPUs.
    mllm, name = LocalMllm("HuggingFaceTB/SmolVLM-256M-Instruct", Hardware("cpu", "float32")), str(tmp_path / "smol")
    mllm.processor.image_processor.do_image_splitting = False
    mllm.processor.save_pretrained(name)
    AutoModelForImageTextToText.from_pretrained(mllm.checkpoint.fetch(), dtype="float32").save_pretrained(name)
    serve = [Path(sys.executable).with_name("transformers"), "serve", "--host", "127.0.0.1", "--port", "{port}"]
    with run_server_process(serve, tmp_path / "log") as address:
        settings = configure(mllm=name, base_url=f"{address}/v1", concurrency=1, max_tokens=16)
        query = Query(text="describe", reference=sample.get_sample_image("cat", "colour"))
        [[caption]] = Models(settings.but(top_k=1), Cache(tmp_path)).querying.captions("describe", [query], 1)
    assert "cat" in caption.lower()


def make_gemini_error(message):
    return (
        400,
        JSON_HEADERS,
        json.dumps([{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}]).encode(),
    )


@pytest.mark.portable
def test_rejected_parameters_are_omitted(fetch_captions, caplog):
    errors, bodies = {}, []
    errors["seed"] = make_gemini_error('Invalid JSON payload received. Unknown name "seed": Cannot find field.')
    errors["temperature"] = make_error(400, "Unsupported value: 'temperature' does not support 0.7 with this model.")
    for name in ("top_p", "max_tokens", "top_k", "repetition_penalty", "generation_config"):
        errors[name] = make_error(400, f"Unsupported parameter: '{name}' is not supported with this model.")

    def respond(request):
        bodies.append(body := json.loads(request.body))
        return next((errors[name] for name in errors if name in body), make_reply("fine"))

    with run_chat_server(respond) as address:
        assert fetch_captions(address, concurrency=1) == ["fine"] * 3
    assert len(bodies) == 10 and bodies[-1].keys() == {"model", "messages", "max_completion_tokens"}
    assert all(f"does not take {name}" in caplog.text for name in ("seed", "temperature", "top_p"))


@pytest.mark.parametrize(
    "response",
    [
        make_gemini_error("A\ntemperature is high"),
        (400, {}, b"<p>\ntemperature is high"),
        (422, JSON_HEADERS, b'{"x": "temperature is high"}'),
    ],
)
def test_the_body_of_an_error_is_shown(fetch_captions, response):
    with run_chat_server(lambda _: response) as address, pytest.raises(SttError, match="temperature is high"):
        fetch_captions(address)


@pytest.mark.parametrize(
    ("response", "k", "cause"),
    [
        (make_reply("", "length"), 1, "thinking. Set max_tokens"),
        (make_reply("<think>The image", "length"), 3, "thinking. Set max_tokens"),
        (make_reply(None), 3, "were empty"),
        (make_reply(None), 100, "were empty"),
        ((200, JSON_HEADERS, b'{"choices": []}'), 1, "not a chat completion"),
        ((200, JSON_HEADERS, b'{"error": "busy"}'), 1, "busy"),
        ((200, JSON_HEADERS, b"[1]"), 1, "not a chat completion"),
    ],
)
def test_mostly_unusable_replies_abort_the_run_and_are_not_cached(fetch_captions, response, k, cause):
    responses, requests = [response], []
    with run_chat_server(lambda request: requests.append(request) or responses[-1]) as address:
        with pytest.raises(SttError, match=cause):
            fetch_captions(address, k=k)
        assert len(requests) < 100
        responses.append(make_reply("better"))
        assert fetch_captions(address, k=1) == ["better"]


def test_a_few_empty_replies_do_not_abort_the_run(fetch_captions):
    responses = [make_reply("one"), make_reply("", "length"), make_reply("", "length"), make_reply("three")]
    with run_chat_server(lambda _: responses.pop(0)) as address:
        assert fetch_captions(address, concurrency=1) == ["one", "at night", "three"]


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a "}, {"type": "text", "text": "cat?"}],
        ["a cat?"],
        "<think>hm\nhm</think>\na cat?",
        "a cat\ud83d",
    ],
)
def test_text_is_extracted_from_every_content_format(fetch_captions, content):
    with run_chat_server(lambda _: make_reply(content)) as address:
        assert fetch_captions(address, k=1) == ["a cat?"]


def test_ctrl_c_ends_a_run_whose_server_hangs(image_directory, flags):
    request_received, test_ended = threading.Event(), threading.Event()
    command = [
        sys.executable,
        "-m",
        "stt_lib",
        "index",
        image_directory,
        "--captions",
        *flags,
        "--set",
        "captioner=server:mock",
    ]
    command.append("--set")
    with run_chat_server(lambda _: request_received.set() or (test_ended.wait(300) and make_reply("late"))) as address:
        with subprocess.Popen([*command, f"base_url={address}"], stderr=subprocess.PIPE, text=True) as process:
            try:
                assert request_received.wait(200)
                process.send_signal(signal.SIGINT)
                stderr = process.communicate(timeout=60)[1]  # a request would give up only after 120 s
            finally:
                test_ended.set(), process.kill()
        assert process.returncode == 130 and "Traceback" not in stderr


def test_mostly_refusals_abort_the_run_also_from_the_cache(fetch_captions):
    with run_chat_server(lambda _: make_reply(None, refusal="I cannot")) as address:
        for _ in range(2):
            with pytest.raises(SttError, match="12 of 12 captions .* empty or refused"):
                fetch_captions(address, k=12)


@pytest.mark.parametrize("parsed", [False, True])
def test_truncated_reasoning_without_a_think_tag_is_not_a_caption(fetch_captions, parsed):
    def respond(request):
        if json.loads(request.body)["max_tokens"] < 100:
            return make_reply(
                "Okay, the user wants", "length", reasoning_content="Okay, the user wants" if parsed else None
            )
        return make_reply("Okay, the user wants a caption.</think>A cat at night.")

    with run_chat_server(respond) as address:
        for _ in range(2):
            with pytest.raises(SttError, match="thinking. Set max_tokens"):
                fetch_captions(address)
        assert fetch_captions(address, k=1, max_tokens=2048) == ["A cat at night."]


def test_a_truncated_caption_is_kept_after_one_probe(fetch_captions):
    probe_flags = []

    def respond(request):
        probe_flags.append(is_probe := json.loads(request.body)["max_tokens"] > 100)
        return make_reply("ready") if is_probe else make_reply("A cat at night. It sits on", "length")

    with run_chat_server(respond) as address:
        assert fetch_captions(address) == ["A cat at night."] * 3 and sum(probe_flags) == 1


def fetch_caption_and_identity(address, items, mllm="server:mock", **settings):
    """One caption, and the description of its model that a run would record."""
    models = Models(configure(mllm=mllm, base_url=f"{address}/v1", **settings))
    with record_usage() as usage:
        [[caption]] = models.querying.captions("target", [Query(text="at night", reference=items[0])], 1)
    return caption, usage.describe_models()["mllm"]


@pytest.mark.parametrize(
    ("card", "after_restart", "after_new_weights", "name"),
    [
        ({"id": "mock", "owned_by": "vllm", "root": "a/first"}, {"created": 2}, {"root": "/home/me/second"}, "second"),
        ({"id": "mock:latest", "owned_by": "library", "created": 1}, {}, {"created": 2}, "mock"),
        ({"id": "first.gguf", "owned_by": "llamacpp"}, {"created": 2}, {"id": "second.gguf"}, "second.gguf"),
        ({"id": "mock", "meta": {"n_params": 2, "size": 4}}, {"created": 2}, {"meta": {"n_params": 7}}, "mock"),
    ],
    ids=["vllm", "ollama", "llama.cpp", "llama.cpp with an alias"],
)
def test_answers_are_cached_under_the_weights_that_the_server_reports(
    items, card, after_restart, after_new_weights, name
):
    cards, responses = [card], [make_reply("one"), make_reply("two")]
    with run_chat_server(lambda _: responses.pop(0), cards) as address:
        first = fetch_caption_and_identity(address, items)
        cards[0] = card | after_restart
        assert fetch_caption_and_identity(address, items) == first and first[0] == "one"
        cards[0] = card | after_new_weights
        second = fetch_caption_and_identity(address, items)
    assert second[0] == "two" and second[1]["model"] == name and "/home" not in str(second)
    assert fetch_caption_and_identity(address, items) == second  # while the server is down


@pytest.mark.parametrize(
    ("name", "model_id", "owner"),
    [
        ("hf.co/ada/model-GGUF:Q4_K_M", "hf.co/ada/model-GGUF:Q4_K_M", "ada"),
        ("hf.co/ada/model-GGUF", "hf.co/ada/model-GGUF:latest", "ada"),
        ("hf.co/Ada/model-gguf:q4_k_m", "hf.co/ada/model-GGUF:Q4_K_M", "ada"),
        ("registry.ollama.ai/library/llava", "llava:latest", "library"),
        ("ada/llava", "ada/llava:latest", "ada"),
    ],
)
def test_weights_that_ollama_pulls_again_get_new_captions(items, name, model_id, owner):
    card = {"id": model_id, "owned_by": owner, "created": 1}
    cards, responses = (
        [{"id": "other:latest", "owned_by": "library", "created": 1}, card],
        [make_reply("one"), make_reply("two")],
    )
    with run_chat_server(lambda _: responses.pop(0), cards) as address:
        captions = [fetch_caption_and_identity(address, items, mllm=name)[0] for _ in range(2)]
        card["created"] = 2
        captions.append(fetch_caption_and_identity(address, items, mllm=name)[0])
    assert captions == ["one", "one", "two"]


def test_a_run_on_ollama_does_not_record_the_top_k_that_it_ignores(stt, flags, tmp_path):
    completion = json.loads(make_reply("a cat")[2]) | {"system_fingerprint": "fp_ollama"}
    with run_chat_server(lambda _: (200, JSON_HEADERS, json.dumps(completion).encode())) as address:
        for name in ("fresh", "cached"):
            server_flags = ["--set", "mllm=server:mock", "--set", f"base_url={address}"]
            assert stt("evaluate", "sample", "--limit", 1, "--out", tmp_path / name, *flags, *server_flags).code == 0
            record = json.loads((tmp_path / name / "run.json").read_text())
            assert record["settings"]["top_k"] is None and record["checkpoints"]["mllm"]["refused"] == "top_k"


def test_new_weights_during_a_run_abort_it(items):
    cards = [{"id": "mock", "root": "a/first"}]
    with run_chat_server(lambda _: make_reply("a cat"), cards) as address:
        querying = Models(configure(mllm="server:mock", base_url=f"{address}/v1")).querying
        querying.captions("target", [Query(text="at night", reference=items[0])], 1)
        cards[0] = {"id": "mock", "root": "a/second"}
        with pytest.raises(SttError, match="no longer serves the same weights as a/first"):
            querying.captions("target", [Query(text="by day", reference=items[0])], 1)


@pytest.mark.parametrize("response", [(404, {}, b""), (200, {}, b"<html>"), (200, JSON_HEADERS, b'{"data": [1]}')])
def test_a_server_need_not_list_its_models(fetch_captions, response):
    with run_http_server(lambda request: response if request.command == "GET" else make_reply("a cat")) as address:
        assert fetch_captions(address, k=1) == ["a cat"]


def test_a_run_records_the_answering_model_and_rejected_parameters(stt, flags, tmp_path):
    def respond(request):
        if "temperature" in json.loads(request.body):
            return make_error(400, "Unsupported value: 'temperature' does not support 0.7 with this model.")
        return 200, JSON_HEADERS, json.dumps(json.loads(make_reply("a cat")[2]) | {"model": "mock-2025-08-07"}).encode()

    with run_chat_server(respond) as address:
        for name in ("fresh", "cached"):
            server = ["--set", "mllm=server:mock", "--set", f"base_url={address}"]
            assert stt("evaluate", "sample", "--limit", 1, "--out", tmp_path / name, *flags, *server).code == 0
            record = json.loads((tmp_path / name / "run.json").read_text())
            assert record["checkpoints"]["mllm"]["answered as"] == "mock-2025-08-07"
            assert record["settings"]["temperature"] is None and record["settings"]["top_p"] == 0.8


def test_the_openai_key_is_sent_only_to_openai_base_url(fetch_captions, monkeypatch):
    secrets = {
        "OPENAI_API_KEY": API_KEY,
        "OPENAI_ORG_ID": f"org-{API_KEY}",
        "OPENAI_CUSTOM_HEADERS": f"api-key: {API_KEY}",
    }
    for name, value in (secrets | {"STT_SERVER_KEY": "for-others"}).items():
        monkeypatch.setenv(name, value)
    trusted_headers, other_headers = [], []
    with (
        run_http_server(lambda request: trusted_headers.append(str(request.headers)) or make_reply("a")) as proxy,
        run_http_server(lambda request: other_headers.append(str(request.headers)) or make_reply("a")) as address,
    ):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{proxy}/v1/")
        fetch_captions(proxy, k=1), fetch_captions(address, k=1)
    assert trusted_headers
    assert all(f"Bearer {API_KEY}" in headers and "for-others" not in headers for headers in trusted_headers)
    assert other_headers
    assert all("Bearer for-others" in headers and API_KEY not in headers for headers in other_headers)


def test_a_caption_search_uploads_a_gallery_only_to_an_explicit_captioner(stt, flags, image_directory):
    bodies = []
    with run_chat_server(lambda request: bodies.append(request.body) or make_reply("a cat")) as address:
        search = ["search", image_directory, "--text", "a cat", "--method", "caption-bm25", *flags]
        search += ["--set", "mllm=server:mock", "--set", f"base_url={address}"]
        refused = stt(*search)
        assert refused.code == 1 and "captioner=server:mock" in refused.err and not bodies
        assert stt(*search, "--set", "captioner=server:mock").code == 0 and len(bodies) == 8 * 3
        assert stt(*search).code == 0 and len(bodies) == 8 * 3  # what is cached needs no upload

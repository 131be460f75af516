"""Any OpenAI-compatible server. Each sample is a separate request with its own seed, since few servers honour `n`."""

import json
import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from stt_lib.errors import SttError
from stt_lib.media.images import encode_data_url
from stt_lib.models.mllms.base import IMAGE_CACHE_SIZE, Answer, Choice, Mllm, Note, Prompt, PromptImage, Request
from stt_lib.models.mllms.choices import compute_option_probabilities, parse_choice
from stt_lib.models.mllms.model_cards import identify_served_model, strip_directory
from stt_lib.querying import Sampling, is_refusal, strip_reasoning
from stt_lib.settings import Settings

log = logging.getLogger(__name__)

SERVER_PREFIX = "server:"
_OPENAI_URL = "https://api.openai.com/v1"
_OPTIONAL_PARAMETERS = ("seed", "temperature", "top_p", "logprobs", "max_tokens")  # max_tokens has a second name
# OpenAI's API has no top-k. These extra fields are tried in order: vLLM's, other servers', and `transformers serve`'s.
_TOP_K_DIALECTS = [("top_k", "repetition_penalty"), ("top_k",), ("generation_config",)]
_UNSUPPORTED = re.compile(r"(?i)un(known|recogni|expected|support)|deprecated|not (\w+ )?(support|permit|allow)")
_LISTING_TIMEOUT, _REQUEST_TIMEOUT, _INTERRUPT_TIMEOUT = 10, 120, 2  # seconds
_CHOICE_SAMPLING = Sampling(temperature=0, top_k=1, top_p=1, max_tokens=16)
_REASONING_TOKENS = 2048
_MIN_REPLIES_TO_ABORT = 40

# Why a reply has no text. Each completes "3 of 4 replies from MODEL ...".
_REFUSED = "were refused. Choose another model or prompt"
_EMPTY = "were empty. Choose another model or prompt"
_TRUNCATED = "ran out of tokens while the model was thinking. Set max_tokens=2048, or choose one that does not reason"


class _Reply(NamedTuple):
    text: str = ""
    error: str = ""
    logprobs: Any = None
    model: Any = None


class ServerMllm(Mllm):
    def __init__(self, settings: Settings) -> None:
        self._settings, self._model = settings, settings.mllm.removeprefix(SERVER_PREFIX)
        trusted_url = (os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL).rstrip("/")
        self._url = (settings.base_url or trusted_url).rstrip("/")
        self._key_variable = "OPENAI_API_KEY" if self._url in (_OPENAI_URL, trusted_url) else "STT_SERVER_KEY"
        self._rejected_parameters: set[str] = set()
        self._top_k_dialects = _TOP_K_DIALECTS[-1:] if settings.server == "transformers" else _TOP_K_DIALECTS
        if self._url == _OPENAI_URL:
            self._rejected_parameters, self._top_k_dialects = {"max_tokens"}, []
        self._probe_lock = threading.Lock()
        self.served_identity: dict[str, str] = {}
        """The result of `fetch_served_model` that is part of the identity."""

    def get_identity(self) -> dict[str, str]:
        return self.get_configured_identity() | self.served_identity

    def get_configured_identity(self) -> dict[str, str]:
        """The identity that follows from the settings alone."""
        address = self._url.partition("//")[2].rpartition("@")[2]
        return {"model": self._model, "revision": f"served at {address}", "server": self._settings.server}

    def get_seed_identity(self) -> dict[str, str]:
        """Without the address, since the port often changes."""
        return {"model": self._model}

    def fetch_served_model(self) -> dict[str, str] | None:
        """What the server reports of its weights, or None if it does not answer. OpenAI's names suffice."""
        import openai

        if self._url == _OPENAI_URL:
            return {}
        try:
            client = self._client.with_options(max_retries=0, timeout=_LISTING_TIMEOUT)
            return identify_served_model(self._model, client.get("/models", cast_to=object))
        except openai.OpenAIError, ValueError, RecursionError:
            return None

    def load(self) -> None:
        """Raises if the server was restarted with other weights, whose answers must not go under the old keys."""
        _ = self._client
        served = self.fetch_served_model()
        if served is not None and served != self.served_identity:
            model, self.served_identity = self.get_identity()["model"], served
            raise SttError(f"The server no longer serves the same weights as {model}. Run again to use the new ones.")

    @cached_property
    def _client(self) -> Any:
        import openai

        key = os.environ.get(self._key_variable, "").strip()
        if not key and self._url == _OPENAI_URL:
            raise SttError("OpenAI needs a key. Set the variable OPENAI_API_KEY, or set base_url to another server.")
        headers: dict[str, Any] = {}
        if self._key_variable != "OPENAI_API_KEY":  # the client would add these headers from the environment
            custom_names = re.findall(r"(?m)^\s*([^:\s]+)\s*:", os.environ.get("OPENAI_CUSTOM_HEADERS", ""))
            headers = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *custom_names], openai.Omit())
            headers |= {"Authorization": f"Bearer {key or 'none'}"}
        limits: dict[str, Any] = {"max_retries": self._settings.retries, "timeout": _REQUEST_TIMEOUT}
        return openai.OpenAI(base_url=self._url, api_key=key or "none", default_headers=headers, **limits)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[Answer]]:
        def fetch_answer(index: int, sample: int) -> tuple[Answer, str]:
            reply = self._fetch_reply(requests[index].prompt, sampling, seed=requests[index].seeds[sample])
            return Answer(index, sample, reply.text, self._make_note(reply)), reply.error

        samples = ((index, sample) for index, (_, seeds) in enumerate(requests) for sample in range(len(seeds)))
        return self._collect_results(partial(fetch_answer, *sample) for sample in samples)

    def choose(
        self, prompts: Sequence[Prompt], options: Sequence[str], lettered: bool = True
    ) -> Iterator[list[Choice]]:
        """From the first token's logprobs if the server returns them, and from the text otherwise."""

        def fetch_choice(index: int) -> tuple[Choice, str]:
            reply = self._fetch_reply(prompts[index], _CHOICE_SAMPLING, seed=0, logprobs=True)
            tokens = getattr(reply.logprobs, "content", None)
            logprobs = {entry.token: entry.logprob for entry in tokens[0].top_logprobs or []} if tokens else {}
            probabilities = compute_option_probabilities(logprobs, options, lettered)
            probabilities = probabilities or parse_choice(reply.text, options, lettered)
            return Choice(index, probabilities, self._make_note(reply)), reply.error

        return self._collect_results(partial(fetch_choice, index) for index in range(len(prompts)))

    def _collect_results[T](self, calls: Iterator[Callable[[], tuple[T, str]]]) -> Iterator[list[T]]:
        """Run `calls`, which return (result, error), and raise if most have an error.

        Empty and truncated results are yielded last, so that they are not cached if the run is aborted.
        """
        error_counts: Counter[str] = Counter()
        deferred: list[T] = []

        def abort_if_majority(error_count: int) -> None:
            if error_count > error_counts.total() / 2:
                cause = max(filter(None, error_counts), key=error_counts.__getitem__)
                raise SttError(f"{error_counts[cause]} of {error_counts.total()} replies from {self._model} {cause}.")

        for batch in _run_concurrently(calls, self._settings.concurrency):
            error_counts.update(error for _, error in batch)
            deferred += [result for result, error in batch if error in (_EMPTY, _TRUNCATED)]
            yield [result for result, error in batch if error not in (_EMPTY, _TRUNCATED)]
            if error_counts.total() >= _MIN_REPLIES_TO_ABORT:
                abort_if_majority(error_counts.total() - error_counts[""])
        if error_counts[_TRUNCATED] or len(deferred) > 2:
            abort_if_majority(len(deferred))
        yield deferred

    def _fetch_reply(self, prompt: Prompt, sampling: Sampling, **parameters: Any) -> _Reply:
        """An empty reply is retried once, with another seed and at least the setting `max_tokens`."""
        messages = [{"role": "user", "content": [_encode_part(part) for part in prompt]}]
        parameters |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "max_tokens": sampling.max_tokens}
        for is_retry in (False, True):
            completion = self._send_request(parameters | {"messages": messages}, _make_top_k_fields(sampling))
            if completion is None:
                return _Reply(error=_REFUSED)
            choices = getattr(completion, "choices", None)
            if not (isinstance(choices, list) and choices and hasattr(choices[0], "message")):
                if is_retry:
                    body = completion.to_json(warnings=False) if hasattr(completion, "to_json") else completion
                    raise self._make_error(f"its reply is not a chat completion with choices: {body}")
                continue
            message, finish_reason = choices[0].message, choices[0].finish_reason
            content, reasoning = _split_message(message)
            text = strip_reasoning(content)
            if finish_reason == "content_filter" or getattr(message, "refusal", None) or is_refusal(text):
                return _Reply(error=_REFUSED)
            if text and not (finish_reason == "length" and self._is_truncated_reasoning(content, reasoning)):
                return _Reply(text, logprobs=choices[0].logprobs, model=getattr(completion, "model", None))
            parameters["max_tokens"] = max(sampling.max_tokens, self._settings.max_tokens)
            parameters["seed"] ^= 1
        return _Reply(error=_TRUNCATED if finish_reason == "length" else _EMPTY)

    def _is_truncated_reasoning(self, content: str, reasoning: str) -> bool:
        """For a truncated reply. If the chat template opened `<think>`, the reply itself has no sign of that."""
        if "</think>" in content or reasoning:
            return content.strip() == reasoning.strip()  # some servers repeat unfinished reasoning as the content
        with self._probe_lock:
            return self._is_reasoning_model

    @cached_property
    def _is_reasoning_model(self) -> bool:
        """Probed with one short question and enough tokens to finish."""
        messages = [{"role": "user", "content": "Reply with the one word: ready"}]
        completion = self._send_request({"messages": messages, "max_tokens": _REASONING_TOKENS}, {})
        if not (choices := getattr(completion, "choices", None)):
            return True
        content, reasoning = _split_message(choices[0].message)
        return bool(reasoning) or "</think>" in content or choices[0].finish_reason == "length"

    def _make_note(self, reply: _Reply) -> Note:
        """The topics are stored in the cache and in run.json."""
        rejected = [name for name in ("seed", "temperature", "top_p") if name in self._rejected_parameters]
        note: list[tuple[str, str]] = [("refused", name) for name in rejected]
        if not self._top_k_dialects:
            note.append(("refused", "top_k"))
        if reply.model not in (None, "", self._model):
            note.append(("answered as", strip_directory(str(reply.model))))
        return tuple(note)

    def _send_request(self, parameters: dict[str, Any], top_k_fields: dict[str, Any]) -> Any:
        """The completion, or None for a refusal. A parameter that the server rejects is omitted from then on."""
        import openai

        dialects = self._top_k_dialects
        while True:
            body = {name: value for name, value in parameters.items() if name not in self._rejected_parameters}
            if "logprobs" in body:
                body["top_logprobs"] = 10
            if "max_tokens" not in body:
                body["max_completion_tokens"] = parameters["max_tokens"]
            if dialects and top_k_fields:
                body["extra_body"] = {name: top_k_fields[name] for name in dialects[0]}
            try:
                completion = self._client.chat.completions.create(model=self._model, **body)
            except openai.APIStatusError as error:
                if error.code in ("content_policy_violation", "content_filter"):
                    return None
                message, is_invalid = _extract_error_message(error.body), error.status_code in (400, 422)
                mentioned = {name for name in _OPTIONAL_PARAMETERS if name in body and name in message.lower()}
                if (mentioned and is_invalid and _UNSUPPORTED.search(message)) or "logprobs" in mentioned:
                    if names := sorted(mentioned - self._rejected_parameters - {"logprobs", "max_tokens"}):
                        log.warning("%s does not take %s. Continuing without.", self._model, " or ".join(names))
                    self._rejected_parameters |= mentioned
                elif is_invalid and "extra_body" in body:  # not every server names the field that it rejects
                    dialects = dialects[1:]
                else:
                    raise self._make_error(f"HTTP {error.status_code}, {message}") from None
            except (openai.OpenAIError, ValueError, RecursionError) as error:
                raise self._make_error(str(error)) from None
            else:
                if getattr(completion, "system_fingerprint", None) == "fp_ollama":
                    dialects = []  # Ollama accepts top_k and ignores it
                self._top_k_dialects = min(dialects, self._top_k_dialects, key=len)
                return completion

    def _make_error(self, cause: str) -> SttError:
        if key := os.environ.get(self._key_variable, "").strip():
            cause = cause.replace(key, "[key]")  # some servers echo it
        cause = " ".join(cause.split())[:500].rstrip(".")
        return SttError(
            f"{self._model}, {self.get_identity()['revision']}, failed: {cause}. Check base_url, the model's name and "
            f"{self._key_variable}. Every answer so far is cached, so the same command resumes."
        )


def _run_concurrently[T](calls: Iterator[Callable[[], T]], concurrency: int) -> Iterator[list[T]]:
    """After an error or an interrupt no call starts, but the results of running calls are still yielded."""
    running: set[Future[T]] = set()
    first_error: BaseException | None = None
    while running := running | set(map(_start_thread, islice(calls, 0 if first_error else concurrency - len(running)))):
        try:
            done, running = wait(running, 1, FIRST_COMPLETED)  # Windows handles Ctrl-C only between waits
        except KeyboardInterrupt:
            yield [future.result() for future in wait(running, _INTERRUPT_TIMEOUT).done if not future.exception()]
            raise
        first_error = first_error or next((error for future in done if (error := future.exception())), None)
        yield [future.result() for future in done if not future.exception()]
    if first_error:
        raise first_error


def _start_thread[T](call: Callable[[], T]) -> Future[T]:
    """A daemon thread, since Python joins an executor's threads at exit, however long a server hangs."""
    future: Future[T] = Future()

    def run_call() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_call, daemon=True).start()
    return future


def _extract_error_message(body: Any) -> str:
    """The message in an error's `body`, which Gemini wraps in a list, or else the whole body."""
    error = body[0] if isinstance(body, list) and body else body
    error = error.get("error", error) if isinstance(error, dict) else error
    message = error.get("message") if isinstance(error, dict) else None
    return str(message or body)


def _make_top_k_fields(sampling: Sampling) -> dict[str, Any]:
    """Servers default to the checkpoint's values, and Qwen2-VL ships a top-k of 1 and a repetition penalty."""
    fields = {"top_k": sampling.top_k, "repetition_penalty": 1.0}
    return fields | {"generation_config": json.dumps(fields | {"do_sample": sampling.temperature > 0})}


def _split_message(message: Any) -> tuple[str, str]:
    """The text of the content, which may be a list of parts, and any reasoning that the server returns separately."""
    content = getattr(message, "content", None)
    if isinstance(content, list):
        parts = [part if isinstance(part, dict) else {"text": part} for part in content]
        content = "".join(str(part.get("text") or "") for part in parts if part.get("type", "text") == "text")
    reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    return content if isinstance(content, str) else "", str(reasoning or "")


@lru_cache(maxsize=IMAGE_CACHE_SIZE)
def _encode_image(image: PromptImage) -> str:
    return encode_data_url(image.load(), quality=92)


def _encode_part(part: str | PromptImage) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": _encode_image(part)}}

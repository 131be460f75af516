"""Identify the weights behind a model name, from the model cards that a server returns for `GET /models`."""

import hashlib
import json
import re
from typing import Any

type Card = dict[str, Any]


def identify_served_model(name: str, response: Any) -> dict[str, str]:
    """The entries to add to the identity of the model `name`, which feeds cache keys. Empty if the name suffices.

    >>> card = {"id": "mine", "root": "Qwen/Qwen2-VL-2B-Instruct", "owned_by": "vllm"}
    >>> identify_served_model("mine", {"data": [card]})["model"]
    'Qwen/Qwen2-VL-2B-Instruct'
    """
    entries = response.get("data") if isinstance(response, dict) else None
    cards = [card for card in entries if isinstance(card, dict)] if isinstance(entries, list) else []
    if card := next((card for card in cards if card.get("id") in (name, f"{name}:latest", f"models/{name}")), None):
        weights = str(card.get("root") or name)  # vLLM's `root` is the checkpoint that it loaded
    elif card := _find_card_by_alias(name, cards):
        weights = str(card.get("root") or card.get("id") or name)
    else:
        return {}
    version = []
    if _is_from_ollama(card):
        version = [card.get("created")]  # the time of the last pull; most other servers give the current time
    elif isinstance(meta := card.get("meta"), dict) and "n_params" in meta:  # llama.cpp
        version = [meta["n_params"], meta.get("size")]
    identity = {"server": "vllm"} if card.get("owned_by") == "vllm" else {}
    if weights != name or version:
        digest = hashlib.sha256(json.dumps([weights, *version]).encode()).hexdigest()
        identity |= {"model": strip_directory(weights), "served as": strip_directory(name), "weights": digest[:12]}
    return identity


def strip_directory(name: str) -> str:
    """The last component of an absolute path, since runs are shared. Any other `name` is unchanged.

    >>> strip_directory("/home/me/tuned/"), strip_directory("Qwen/Qwen2-VL-2B-Instruct")
    ('tuned', 'Qwen/Qwen2-VL-2B-Instruct')
    """
    is_path = re.match(r"[/\\~]|\w:[/\\]", name)
    return re.split(r"[/\\]", name.rstrip("/\\"))[-1] if is_path else name


def _find_card_by_alias(name: str, cards: list[Card]) -> Card | None:
    """The model that answers to `name` although it is listed under another id."""
    short_name = name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    for card in filter(_is_from_ollama, cards):  # Ollama ignores case, and lists names in their shortest form
        if str(card.get("id")).lower() in (short_name, f"{short_name}:latest"):
            return card
    answers_to_any_name = len(cards) == 1 and "status" not in cards[0]  # it loads nothing on demand
    return cards[0] if answers_to_any_name else None


def _is_from_ollama(card: Card) -> bool:
    """Ollama's ids are `[host/]namespace/model:tag`, owned by the namespace. The default one, library, is omitted."""
    owner = str(card.get("owned_by"))
    return owner == "library" or bool(re.fullmatch(rf"([^/]+/)?{re.escape(owner)}/.+:.+", str(card.get("id"))))

"""The `stt evaluate` command that scores a saved table with the configuration that a panel shows."""

import hashlib
import math
import os
import re
import shlex
from collections.abc import Hashable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from stt_lib.datasets.caption_files import CaptionRow, dump_captions
from stt_lib.explorer.panels import COUNT_CONTROLS, Panel
from stt_lib.explorer.query_table import find_missing_files
from stt_lib.explorer.session import MAX_CAPTIONS, Session
from stt_lib.methods.method import METHODS, Method
from stt_lib.settings import normalize_setting_name
from stt_lib.support.files import write_atomically


def make_commands(table: Path, session: Session) -> tuple[str, tuple[str, ...]]:
    """An explanation, and a command for each panel whose method a command line can name."""
    if not isinstance(session.directory.settings.encoder, str):
        return "A command cannot name your own encoder, so score the table with `evaluate` in Python.", ()
    labelled_requests = session.state.targets.keys()
    example = session.make_request(max(labelled_requests, key=lambda request: bool(request.reference)))
    sentences, commands = [], {}
    for panel in session.panels:
        if not panel.selected_method:
            continue
        method = session.resolve_method(panel.selected_method, example)
        spec = session.method_specs.get(method.name, method.name)
        if isinstance(spec, str):
            commands[method.name] = _make_command(table, session, panel, method, spec)
        else:
            sentences.append(f"A command cannot name {method.name}. Put it in a file, and give it as FILE.py:NAME.")
    if any(request != request.base and request.base in labelled_requests for request in session.state.history.requests):
        sentences.append("A table holds each query's reference and text, without feedback or corrections.")
    if commands:
        sentences.append(f"To score {' and '.join(commands)} on it:")
    return " ".join(sentences), tuple(commands.values())


def _make_command(table: Path, session: Session, panel: Panel, method: Method, spec: str) -> str:
    options = ["--method", spec if spec in METHODS else os.path.abspath(os.path.expanduser(spec))]
    if session.preset != "laptop":
        options += ["--preset", session.preset]
    for name, value in _collect_settings(table, session, panel, method).items():
        if isinstance(value, str | int | float | Path):
            options += ["--set", f"{name}={os.path.abspath(value) if isinstance(value, Path) else value}"]
    # Each configuration has its own output directory, so that one run never replaces another.
    safe_name = re.sub(r"[^\w+-]", "_", method.name)
    output_directory = table.parent / "runs" / table.stem / f"{safe_name}-{_hash_text(ascii(options))}"
    if find_missing_files(session.state, session.directory) or session.directory.skipped:
        options += ["--missing", "drop"]
    paths = [str(table), "--gallery", str(session.directory.path), "--out", str(output_directory)]
    return shlex.join(["stt", "evaluate", *paths, *options])


def _collect_settings(table: Path, session: Session, panel: Panel, method: Method) -> dict[str, Any]:
    directory = session.directory
    _, settings = panel.configure(method, directory.settings, 0, directory.view_count)
    rejected_names = set() if method.source_hash else settings.parameters.keys() - method.get_accepted_names(settings)
    values = {
        name: value
        for name, value in (session.setting_changes | panel.overrides[method.name]).items()
        if name not in COUNT_CONTROLS and normalize_setting_name(name) not in rejected_names
    }
    if directory.settings.encoder_precision:  # the precision of the directory's embeddings
        values["encoder_precision"] = directory.settings.encoder_precision
    if len(directory.media_counts) > 1:
        values["media"] = directory.media
    requirements = directory.get_requirements(method)
    if requirements.views:
        values["m"] = settings.m
    if requirements.target_captions:
        values |= _write_edited_captions(table, session, panel, method) or {"k": settings.k}
    return values


def _write_edited_captions(table: Path, session: Session, panel: Panel, method: Method) -> dict[str, Any]:
    """If any labelled query has edited captions, write a caption file, and return the settings that replay it."""
    state, directory = session.state, session.directory
    requests = [request for request in state.targets if request.reference and directory.has_file(request.reference)]
    if not any(state.get_annotations(request).captions for request in requests):
        return {}
    rows: dict[Hashable, CaptionRow] = {}
    target_captions = {}
    for request in requests:
        result = panel.rank_request(method, session.make_request(request), directory, session.load_captions(request), 0)
        rows |= result.usage.captions  # a replay also needs the answers to the method's other prompts
        author = "edited in the explorer" if state.get_annotations(request).captions else directory.settings.mllm
        [(key, captions)] = result.captions.items()
        target_captions[key] = captions[: result.settings.k], author
    # A run has one K. Repeating all of a query's captions equally often changes no ranking.
    k = min(MAX_CAPTIONS, math.lcm(*(len(captions) for captions, _ in target_captions.values())))
    for key, (captions, author) in target_captions.items():
        rows[key] = CaptionRow(**key._asdict(), captions=list(islice(cycle(captions), k)), mllm=author)
    text = dump_captions(rows.values())
    path = table.with_name(f"{table.stem}.captions-{_hash_text(text)}.jsonl")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")
    return {"captions": path, "k": k}


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]

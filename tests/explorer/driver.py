"""Drives an explorer without a browser: messages go in as page.js sends them, and HTML comes out."""

import html
import json
import re
import shlex
import threading
from pathlib import Path

from stt_lib import load_benchmark


def send_action(explorer, action, content=b"", wait=True, **message):
    """Send one action, and return the page's text."""
    page = explorer._page
    defaults = page.fields | {"panel": 0, "request": page.get_request_id(explorer._session.stored_request)}
    explorer._actions.handle_message(defaults | message | {"action": action}, content)
    explorer.results(wait)
    return get_text(explorer)


def mark_target(explorer, name, **message):
    return send_action(explorer, "set_label", name=name, relevant="", **message)


def upload_file(explorer, name, content):
    send_action(explorer, "upload", content[:3], name=name, start=0, isLast=False)
    return send_action(explorer, "upload", content[3:], name=name, start=3, isLast=True)


def get_html(explorer, *section_names):
    sections = explorer._page.sections
    return " ".join(sections[name] for name in section_names or sections)


def get_text(explorer, *section_names):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", get_html(explorer, *section_names))).split())


def get_names(hits):
    return [hit.path.name for hit in hits]


def get_scores(explorer, panel_index=0):
    session = explorer._session
    return [hit.score for _, hit in session.get_page_hits(session.panels[panel_index])]


def get_targets(explorer):
    return {(request.reference, request.text): ids for request, ids in explorer._session.state.targets.items()}


def read_targets(table, directory):
    queries = load_benchmark(table, gallery=directory, missing="drop").queries
    return {(query.reference.id if query.reference else "", query.text): query.targets for query in queries}


def run_printed_command(explorer, stt, panel_index=0):
    """Return the metrics of the run."""
    command = shlex.split(html.unescape(re.findall("<code>(.*?)</code>", get_html(explorer))[panel_index]))
    result = stt(*command[1:])
    assert command[0] == "stt" and result.code == 0, result.err
    return json.loads(Path(command[command.index("--out") + 1], "metrics.json").read_text())


def wait_until(condition):
    timer = threading.Event()
    assert any(condition() or timer.wait(0.02) for _ in range(3000))

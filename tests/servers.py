"""Servers for the tests, on 127.0.0.1 only."""

import hashlib
import json
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextmanager
def run_http_server(respond):
    """Yield the URL of a server that answers each request with `respond(request)`, a (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            with suppress(ConnectionError):  # an interrupted client has disconnected
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

        do_POST = do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def run_chat_server(respond, cards=()):
    """An OpenAI-compatible server. It lists the model `cards`, which may change, and calls `respond` otherwise."""

    def route_request(request):
        if not request.path.endswith("/models"):
            return respond(request)
        return 200, {"Content-Type": "application/json"}, json.dumps({"object": "list", "data": list(cards)}).encode()

    return run_http_server(route_request)


class Hub:
    """A `respond` function that implements as much of the Hugging Face Hub's API as a download needs."""

    def __init__(self):
        self.revisions, self.requests, self.down = {}, [], False

    def publish(self, repo, directory, extra_files=()):
        """Make the files of `directory` and `extra_files` the main revision of `repo`. Returns its commit hash."""
        files = {path.name: path.read_bytes() for path in sorted(Path(directory).iterdir())} | dict(extra_files)
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions[repo, "main"] = self.revisions[repo, commit] = commit, files
        return commit

    def __call__(self, request):
        self.requests.append(path := request.path.partition("?")[0])
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/(\w+)/?(.*))?", path)
        repo, action, revision, file_name = match.groups() if match else [None] * 4
        if self.down or (repo, revision or "main") not in self.revisions:
            return 503 if self.down else 404, {}, b""
        commit, files = self.revisions[repo, revision or "main"]
        etags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "resolve":
            if file_name not in files:
                return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{etags[file_name]}"'}, files[file_name]
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": etags[name]} for name in files]
        return 200, {}, json.dumps(tree if action == "tree" else {"id": repo, "sha": commit}).encode()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def run_server_process(command, log_path, **options):
    """Start `command` with a free port in place of "{port}", and yield its URL once it listens."""
    port = find_free_port()
    arguments = [str(argument).replace("{port}", str(port)) for argument in command]
    with log_path.open("w") as log, subprocess.Popen(arguments, stdout=log, stderr=log, **options) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, log_path.read_text()
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.3)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()

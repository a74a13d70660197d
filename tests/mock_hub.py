"""A model hub on loopback, with as much of the protocol as huggingface_hub and transformers download by.

with MockHub(tmp_path / "home") as hub:
    commit = hub.publish("some/model", folder)
    cluster = start_cluster(model="some/model", env=hub.env)
    hub.failure = 503
"""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

HANG_UP = "hang up"

_NAME = r"(?P<name>[^/]+/[^/]+)"
_ROUTES = {
    "info": re.compile(rf"/api/models/{_NAME}(/revision/(?P<revision>[^/]+))?"),
    "tree": re.compile(rf"/api/models/{_NAME}/tree/(?P<revision>[^/]+)(/(?P<path>.+))?"),
    "file": re.compile(rf"/{_NAME}/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
}


class MockHub:
    """`home` is its clients' HF_HOME, and so holds their cache."""

    def __init__(self, home):
        self.failure = None  # A status or HANG_UP, which the kinds of request in `failing` then get.
        self.failing = set(_ROUTES)
        self.requests = []  # the paths that were asked for
        self.sent_bytes = 0
        self.cache = home / "hub"
        self._commits, self._refs = {}, {}  # by (name, commit), and by (name, branch or tag)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        # For a process that is to use this hub.
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Connections are refused from here on."""
        self._server.shutdown()
        self._server.server_close()

    def serve_this_process(self, monkeypatch):
        """huggingface_hub has read its variables already."""
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

    def publish(self, name, folder, ref="main"):
        """Commits the folder's files, as they are now, to a branch or a tag. Returns the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        commit = _hash(f"{name} {len(self._commits)}".encode())
        self._commits[name, commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self._refs[name, ref] = commit
        return commit

    def answer(self, url_path):
        """The status, the headers and the body."""
        self.requests.append(url_path)
        for kind, route in _ROUTES.items():
            if match := route.fullmatch(url_path):
                if self.failure and kind in self.failing:
                    return self.failure, {}, b""
                return self._find(kind, **{key: unquote(value) for key, value in match.groupdict("").items()})
        return 404, {}, b""

    def _find(self, kind, name, revision, path=""):
        if not any(known == name for known, _ in self._commits):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self._refs.get((name, revision or "main"), revision)
        if (files := self._commits.get((name, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers = {"X-Repo-Commit": commit}
        if kind == "info":
            return 200, headers, json.dumps({"id": name, "sha": commit}).encode()
        if kind == "file" and path in files:
            return 200, headers | {"ETag": f'"{_hash(files[path])}"'}, files[path]
        if kind == "tree" and (inside := [file for file in files if not path or file.startswith(f"{path}/")]):
            listed = [
                {"type": "file", "path": file, "size": len(files[file]), "oid": _hash(files[file])}
                for file in inside
            ]
            return 200, headers, json.dumps(listed).encode()
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.hub.answer(urlsplit(self.path).path)
        if status == HANG_UP:
            return
        if status == 200 and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.hub.sent_bytes += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _hash(contents):
    return hashlib.sha1(contents).hexdigest()

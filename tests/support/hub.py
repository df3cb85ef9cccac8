"""A stand-in for the hub on the loopback interface. It has one repository, and refuses the rest."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

DATASET, COMMIT = "someone/text", "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        listing = [
            {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
            for n, d in files.items()
        ]
        name = unquote(path.rpartition("/")[2])
        if "/forbidden" in path:
            self.reply(403)
        elif DATASET not in path:
            self.reply(401, error="GatedRepo" if "/gated" in path else "RepoNotFound")
        elif "/resolve/" in path and name in files:
            self.reply(200, files[name])
        elif "/resolve/" in path or ("/tree/" in path and name not in (COMMIT, "main")):
            self.reply(404, error="EntryNotFound")
        else:
            listed = "/tree/" in path or "/paths-info/" in path
            self.reply(
                200, json.dumps(listing if listed else {"id": DATASET, "sha": COMMIT}).encode()
            )

    do_HEAD = do_POST = do_GET

    def reply(self, code, body=b"", error=""):
        self.send_response(code)
        if code == 200 and (span := self.headers.get("Range")):
            first, last = span.removeprefix("bytes=").split("-")
            body = body[int(first) : int(last) + 1 if last else None]
        headers = {
            "X-Error-Code": error,
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha1(body).hexdigest(),
        }
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def local_hub(files=None):
    """Yield the environment that points the hub's clients at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files = files or {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_UPDATE_DOWNLOAD_COUNTS": "0",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()


def point_at(environment, monkeypatch, folder):
    """Point this process's hub client, which has read the environment already, at a stand-in."""
    address = environment["HF_ENDPOINT"]
    monkeypatch.setenv("no_proxy", environment["no_proxy"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

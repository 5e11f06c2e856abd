"""A stand-in for the Hugging Face hub on loopback, which serves one folder as one repository."""

import collections
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "someone/model"
COMMIT = "c0ffee" + "0" * 34
OLD_COMMIT = "01d" + "0" * 37  # has the same files
REVISIONS = {
    "main": COMMIT,
    "v1.0": OLD_COMMIT,
    "refs/pr/1": OLD_COMMIT,
    COMMIT: COMMIT,
    OLD_COMMIT: OLD_COMMIT,
}


class Hub(ThreadingHTTPServer):
    """While `flowing` is clear, a safetensors download stops short of its last bytes."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.downloads = collections.Counter()
        self.flowing = threading.Event()
        self.flowing.set()

    def environment(self, cache):
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        asked = re.search("/(?:revision|tree|resolve)/([^/]+)", urlsplit(self.path).path)
        if not (commit := REVISIONS.get(unquote(asked[1]) if asked else "main")):
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound")
            self.end_headers()
            return
        name = path.removeprefix(f"/{REPO}/resolve/{commit}/")
        if path.startswith(f"/api/models/{REPO}/tree/"):
            tree = [
                {"type": "file", "path": file, "size": len(data), "oid": _etag(data)}
                for file, data in hub.files.items()
            ]
            body = json.dumps(tree).encode()
        elif path.startswith(f"/api/models/{REPO}"):
            siblings = [{"rfilename": file} for file in hub.files]
            body = json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode()
        elif name in hub.files:
            body = hub.files[name]
        else:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{_etag(body)}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            hub.downloads[name] += 1
            self.wfile.write(body[:-8])
            if name.endswith(".safetensors"):
                hub.flowing.wait()
            self.wfile.write(body[-8:])

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serving(folder):
    with Hub(folder) as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield hub
        finally:
            hub.flowing.set()
            hub.shutdown()
            thread.join()

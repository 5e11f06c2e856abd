"""docker/nginx.conf on the real nginx, before servers that answer as they are told."""

import contextlib
import http.server
import threading

import httpx
import pytest

from test.support.programs import nginx
from test.support.ranks import free_port

KEY = {"Idempotency-Key": "one"}
BODY = b"x" * 100_000  # more than nginx keeps in memory


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, body))
        if (answer := self.headers["X-Answer"]) != "hang up":
            self.send_response(int(answer))
            self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def upstream(seen):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = seen
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture(scope="module")
def send(tmp_path_factory):
    """Gives what the two servers got of one request."""

    def send(method, route, headers):
        seen.clear()
        client.request(method, route, headers=headers, content=BODY)
        return seen

    seen = []
    with (
        upstream(seen) as first,
        upstream(seen) as second,
        nginx(tmp_path_factory.mktemp("nginx"), [first, second]) as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        yield send


@pytest.mark.parametrize("answer", ["503", "hang up"])
@pytest.mark.parametrize(
    ("method", "route", "headers", "times"),
    [
        ("POST", "/v1/videos", {}, 1),
        ("POST", "/v1/videos", {"Idempotency-Key": ""}, 1),
        ("POST", "/v1/videos", KEY, 2),
        ("POST", "/v1/videos/sync", KEY, 1),
        ("POST", "/v1/images/generations", KEY, 1),
        ("GET", "/v1/videos?limit=1", {}, 2),
        ("GET", "/v1/videos/video_1", {}, 2),
    ],
)
def test_a_post_is_repeated_only_where_its_key_makes_it_one_job(send, answer, method, route, headers, times):
    seen = send(method, route, {"X-Answer": answer, "Host": "front.example:81", **headers})
    assert [(*line, body) for *line, _, body in seen] == [(method, route, BODY)] * times
    for _, _, got, _ in seen:
        assert (got["Host"], got["Idempotency-Key"]) == ("front.example:81", headers.get("Idempotency-Key"))


def test_a_post_that_reached_no_server_goes_to_the_next(tmp_path):
    seen = []
    with upstream(seen) as port, nginx(tmp_path, [free_port(), port]) as url:
        for _ in range(2):
            reply = httpx.post(f"{url}/v1/videos", headers={"X-Answer": "200"}, trust_env=False)
            assert reply.status_code == 200
    assert len(seen) == 2

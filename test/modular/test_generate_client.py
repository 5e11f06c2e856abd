"""`mstar generate` on a network that fails now and then."""

import httpx
import pytest

from mstar.cli import client


@pytest.mark.parametrize("failures", [client.POLL_RETRIES, client.POLL_RETRIES + 1])
def test_a_job_outlasts_a_few_failed_polls(tmp_path, monkeypatch, failures):
    monkeypatch.setattr(client.time, "sleep", lambda seconds: None)
    polls = []

    def answer(request):
        if request.method != "GET":
            return httpx.Response(200, json={"id": "v", "status": "queued", "progress": 0})
        if request.url.path.endswith("/content"):
            return httpx.Response(200, content=b"video")
        polls.append(request)
        if len(polls) == 1:
            raise httpx.ReadError("reset")
        return httpx.Response(502 if len(polls) <= failures else 200, json={"status": "completed", "seed": 3})

    def make():
        with httpx.Client(base_url="http://server", transport=httpx.MockTransport(answer)) as http:
            return client.make_video(http, {}, tmp_path / "out", 0, lambda *shown: None)["seed"]

    if failures > client.POLL_RETRIES:
        with pytest.raises(client.Failure, match="502"):
            make()
    else:
        assert make() == 3 and (tmp_path / "out").read_bytes() == b"video"


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [
        *((host, True) for host in ("127.0.0.1", "localhost", "[::1]", "0.0.0.0", "127.1", "a.localhost")),
        *((host, False) for host in ("gpu.example", "localhost.example", "192.0.2.1")),
    ],
)
def test_only_loopback_skips_the_proxy(monkeypatch, host, is_direct):
    def connect(address, *_, **__):
        raise Dialled(address)

    class Dialled(Exception):
        pass

    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:3128")
    monkeypatch.setattr("socket.create_connection", connect)
    with client.connect(f"http://{host}:8000", "key") as http, pytest.raises(Dialled) as dialled:
        http.get("/health")
    assert dialled.value.args[0][1] == (8000 if is_direct else 3128)

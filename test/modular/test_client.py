"""`MStarClient` and `mstar generate` against scripted replies, on a clock that only their pauses move."""

import base64
import json
import subprocess
import sys
import wave
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from mstar import MStarClient, MStarError
from mstar.client import JobFailed, TimedOut, Unreachable
from test.support.server import environment

REFUSED, RESET = httpx.ConnectError("refused"), httpx.ReadError("reset")


@pytest.fixture
def server(monkeypatch):
    """`server.replies` are given or raised in order, and the last one for ever. A DELETE is apart."""
    state = SimpleNamespace(replies=[], requests=[], deleted=[], delete_status=200, now=0.0)
    monkeypatch.delenv("MSTAR_URL", raising=False)

    def answer(request):
        if request.method == "DELETE":
            state.deleted.append(request.url.path)
            return httpx.Response(state.delete_status, json={})
        state.requests.append(request)
        reply = state.replies.pop(0) if len(state.replies) > 1 else state.replies[0]
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def sleep(seconds):
        state.now += seconds

    for module in ("mstar.client.exchange", "mstar.client.videos", "tenacity", "tenacity.nap"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: state.now, sleep=sleep))
    monkeypatch.setattr(httpx, "HTTPTransport", lambda **_: httpx.MockTransport(answer))
    return state


@pytest.fixture
def client(server):
    with MStarClient(timeout=60) as client:
        yield client


def refusal(status, code="a_code", **headers):
    error = {"message": "no", "code": code, "param": "size"}
    return httpx.Response(
        status, json={"error": error}, headers={k.replace("_", "-"): v for k, v in headers.items()}
    )


def output(data, **metadata):
    return {"data": base64.b64encode(data).decode(), "metadata": metadata}


def outputs(**by_modality):
    return httpx.Response(200, json={"outputs": by_modality})


def line(modality, data, **metadata):
    return json.dumps({"modality": modality, **output(data, **metadata)}, ensure_ascii=False).encode() + b"\n"


def pieces(*given):
    def content():
        for piece in given:
            if isinstance(piece, Exception):
                raise piece
            yield piece

    return httpx.Response(200, content=content())


def job(status, progress=0, **more):
    return httpx.Response(200, json={"id": "v", "status": status, "progress": progress, **more})


def test_imports_are_lazy_and_light():
    program = """import sys, mstar
assert "httpx" not in sys.modules and not hasattr(mstar, "nothing")
from mstar import MStarClient
assert not {"torch", "numpy", "pydantic", "fastapi"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], env=environment(), check=True, timeout=60)


@pytest.mark.parametrize(
    ("failure", "repeats_work", "repeats_job"),
    [
        (REFUSED, True, True),
        (refusal(429), True, True),
        (refusal(503), True, True),
        (refusal(500, x_should_retry="true"), True, True),
        (httpx.Response(503, headers={"Retry-After": "1"}), True, True),
        (httpx.Response(503, text="a gateway's page"), True, True),
        (refusal(503, "store_unavailable", x_should_retry="true"), True, True),
        (refusal(503, x_should_retry="false", retry_after="2"), False, False),
        (refusal(500), False, True),
        (refusal(507, "store_full"), False, False),
        (refusal(422, "idempotency_key_reused"), False, False),
        (refusal(400), False, False),
        (httpx.Response(502), False, True),
        (RESET, False, True),
        (httpx.ReadTimeout(""), False, True),
    ],
)
def test_what_is_sent_again(server, client, failure, repeats_work, repeats_job):
    for call, success, repeats in (
        (client.chat, outputs(text=[]), repeats_work),
        (client.create_video, job("queued"), repeats_job),
    ):
        server.replies, server.requests = [failure, success], []
        if repeats:
            call("a fox")
        else:
            with pytest.raises(MStarError):
                call("a fox")
        assert len(server.requests) == 1 + repeats


def test_each_job_has_one_key_for_all_its_tries(server, client, tmp_path):
    def keys_sent(call, *arguments, **more):
        server.replies, server.requests = [RESET, httpx.Response(504), job("completed"), pieces(b"v")], []
        call("a fox", *arguments, **more)
        posts = [request for request in server.requests if request.method == "POST"]
        assert [post.read() for post in posts] == [b'{"prompt": "a fox"}'] * 3
        return {post.headers["idempotency-key"] for post in posts}

    calls = [(client.create_video,), (client.generate_video,), (client.save_video, tmp_path / "out")]
    fresh = [key for call in calls * 2 for key in keys_sent(*call)]
    assert len(fresh) == len(set(fresh)) == 6
    assert [keys_sent(*call, idempotency_key="row-7") for call in calls] == [{"row-7"}] * 3
    for bad in ("", "a\nb", "cl\xe9"):
        with pytest.raises(ValueError, match="idempotency_key"):
            client.create_video("a fox", idempotency_key=bad)


def test_tries_keep_to_retry_after_and_the_timeout_and_share_an_id(server, client):
    server.replies = [refusal(429, "queue_full", retry_after="20")]
    with pytest.raises(MStarError, match="gave up after 3 tries") as caught:
        client.generate_image("a fox")
    error = caught.value
    assert (error.status, error.code, error.param) == (429, "queue_full", "size") and 40 <= server.now <= 60
    assert {request.headers["x-request-id"] for request in server.requests} == {error.request_id}
    assert server.requests[-1].extensions["timeout"]["read"] == pytest.approx(60 - server.now)
    server.replies = [refusal(400, x_request_id="the-servers")]
    with pytest.raises(MStarError, match="request the-servers"):
        client.chat("hi", request_id="mine")
    assert server.requests[-1].headers["x-request-id"] == "mine"


@pytest.mark.parametrize("retry_after", ["nan", "-1", "0", "soon", "Wed, 21 Oct 2015 07:28:00 GMT"])
def test_a_useless_retry_after_is_no_busy_loop(server, client, retry_after):
    server.replies = [refusal(503, retry_after=retry_after)]
    with pytest.raises(MStarError):
        client.chat("hi")
    assert 10 < len(server.requests) < 25


def test_no_server_and_the_wrong_server(server, client):
    server.replies = [REFUSED]
    assert client.health() is False and len(server.requests) == 1
    with pytest.raises(Unreachable, match="no server answers"):
        client.chat("hi")
    server.replies = [httpx.Response(200, text="<html>")]
    for call in (client.chat, client.generate_video, lambda text: list(client.stream(text))):
        with pytest.raises(MStarError, match="not an mstar server's"):
            call("hi")


@pytest.mark.parametrize("ending", [RESET, line("error", b"gone", status=503, code="stopped")])
def test_a_stream_is_tried_again_only_before_its_first_chunk(server, client, ending):
    first = line("text", b"one", note="a\u2028b")
    server.replies = [pieces(line("error", b"", status=503)), pieces(first[:9], first[9:], ending)]
    texts = []
    with pytest.raises(MStarError, match=r"reset|gone"):
        texts.extend(chunk.text for chunk in client.stream(text="hi"))
    assert texts == ["one"] and len(server.requests) == 2


def test_results(server, client, tmp_path):
    sound = {"sample_rate": 8000, "num_channels": 2}
    server.replies = [
        outputs(
            text=[output(b"a\xc3"), output(b"\xa9")],
            image=[output(b"0"), output(b"1", seed=4)],
            audio=[output(b"LLRR", **sound), output(b"llrr", **sound)],
            action=[output(np.float32([1, 0, 2, 0]).tobytes(), shape=[2, 2], raw_action_dim=1)],
        )
    ]
    result = client.generate(text="hi", images=[("a.png", b"PIXELS")], action=np.float32([[0.5]]))
    sent = server.requests[0].read()
    assert b"PIXELS" in sent and b'{"action": [[0.5]]}' in sent
    assert (result.text, result.images, result.actions) == ("a\xe9", [b"0", b"1"], [[1], [2]])
    assert result.raw[3] == {"modality": "image", "bytes": b"1", "metadata": {"seed": 4}}
    assert result.save_image(tmp_path / "a", index=1).read_bytes() == b"1"
    with wave.open(str(result.save_audio(tmp_path / "b"))) as file:
        assert (file.getnchannels(), file.getframerate(), file.readframes(9)) == (2, 8000, b"LLRRllrr")
    with pytest.raises(IndexError, match="no video"):
        result.save_video(tmp_path / "c")


def test_a_job_outlasts_a_restart_a_broken_download_and_the_timeout(server, client):
    away = [RESET, httpx.Response(502), *[REFUSED] * 8, refusal(503)]
    slow = [job("in_progress", percent) for percent in range(3) for _ in range(200)]
    download = [pieces(b"a longer beginning", RESET), pieces(b"vid", b"eo")]
    server.replies = [job("queued"), *away, *slow, job("completed", 100), *download]
    seen = []
    with pytest.raises(ValueError, match="would drop the actions of policy"):
        client.generate_video("a fox", action_mode="policy")
    assert client.generate_video("a fox", on_progress=lambda job: seen.append(job["progress"])) == b"video"
    assert seen == [0, 0, 1, 2, 100] and server.now > 150 and server.deleted == ["/v1/videos/v"]
    assert [request.method for request in server.requests].count("POST") == 1
    assert len({request.headers["x-request-id"] for request in server.requests}) == 1


@pytest.mark.parametrize(
    ("replies", "raised", "is_kept"),
    [
        ([job("queued")], TimedOut, True),
        ([REFUSED], Unreachable, True),
        ([job("completed"), RESET], MStarError, True),
        ([job("failed", error={"code": "servers_lost", "message": "why"})], JobFailed, False),
        ([KeyboardInterrupt()], KeyboardInterrupt, False),
    ],
)
def test_a_job_is_kept_while_it_may_give_a_video(server, client, tmp_path, replies, raised, is_kept):
    server.replies = [job("queued"), *replies]
    (tmp_path / "out").write_text("old")
    with pytest.raises(raised) as caught:
        client.save_video("a fox", tmp_path / "out")
    assert caught.value.job_id == "v" and not server.deleted if is_kept else server.deleted
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"] and server.now < 61


def test_a_download_is_whole_and_leaves_its_job(server, client, tmp_path):
    server.replies = [pieces(b"a longer beginning", RESET), pieces(b"vid", b"eo")]
    client.download_video("v", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == b"video" and not server.deleted


def test_a_waiting_job_says_what_for(server, client, mstar, tmp_path):
    server.replies = [*[job("queued")] * 100, job("queued", notice="it waits for its weights")]
    seen = []
    with pytest.raises(TimedOut, match="it waits for its weights"):
        client.wait_for_video("v", on_progress=lambda job: seen.append(job.get("notice")))
    assert seen == [None, "it waits for its weights"] and server.now < 61
    server.replies += [job("completed", expires_at=None), pieces(b"video")]
    code, _, errors = mstar("generate", "a fox", "-o", tmp_path / "out.mp4")
    assert code == 0 and "queued: it waits for its weights" in errors


def test_a_job_that_is_left_on_the_server_is_named(server, client, mstar, tmp_path, caplog):
    server.delete_status = 503
    for replies, raised in (
        ([job("queued"), KeyboardInterrupt()], KeyboardInterrupt),
        ([job("completed"), pieces(OSError("the disk is full"))], OSError),
    ):
        server.replies = replies
        caplog.clear()
        with pytest.raises(raised):
            client.generate_video("a fox")
        assert "DELETE /v1/videos/v" in caplog.text
    server.replies = [job("queued"), REFUSED]
    code, _, errors = mstar("generate", "a fox", "-o", tmp_path / "out.mp4")
    assert code == 1 and "GET /v1/videos/v/content" in errors


def test_the_command_waits_only_for_a_server_that_has_answered(server, mstar, tmp_path):
    command = "generate", "a fox", "-o", tmp_path / "out.mp4"
    server.replies = [REFUSED]
    assert mstar(*command)[0] == 1 and server.now == 0
    server.replies = [refusal(503), REFUSED, job("completed"), pieces(b"one")]
    assert mstar(*command)[0] == 0
    server.replies = [RESET, REFUSED, job("completed"), pieces(b"one")]
    assert mstar(*command)[0] == 0
    server.replies = [job("queued"), *[REFUSED] * 5, job("completed"), pieces(b"two")]
    assert mstar(*command, "--wait", 0)[0] == 0 and (tmp_path / "out.mp4").read_bytes() == b"two"


@pytest.mark.parametrize(
    ("flags", "port"), [((), 9001), (("--port", 8000), 8000), (("--url", "127.0.0.1:9002"), 9002)]
)
def test_a_flag_wins_over_the_variable(server, mstar, tmp_path, monkeypatch, flags, port):
    monkeypatch.setenv("MSTAR_URL", "127.0.0.1:9001")
    server.replies = [job("completed"), pieces(b"one")]
    assert mstar("generate", "a fox", "-o", tmp_path / "out.mp4", "--seed", -1, *flags)[0] == 0
    assert server.requests[0].url.port == port and json.loads(server.requests[0].content)["seed"] == -1


def test_the_client_reads_the_variable(monkeypatch):
    monkeypatch.setenv("MSTAR_URL", "127.0.0.1:9001")
    with MStarClient() as unnamed, MStarClient("127.0.0.1:9002") as named:
        assert (httpx.URL(unnamed.base_url).port, httpx.URL(named.base_url).port) == (9001, 9002)


@pytest.mark.parametrize(
    "flags", [("--url", "127.0.0.1:1", "--port", 2), ("--param", "n=2"), ("--save-actions", "actions.json")]
)
def test_a_flag_that_would_go_unused_is_refused(server, mstar, tmp_path, flags):
    assert mstar("generate", "a fox", "-o", tmp_path / "out.png", *flags)[0] == 2 and not server.requests


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"base_url": "ftp://127.0.0.1"}, "cannot use the URL"),
        ({"base_url": "127.0.0.1:port"}, "cannot use the URL"),
        ({"timeout": float("nan")}, "timeout"),
        ({"api_key": "a\nb"}, "control character"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        MStarClient(**arguments)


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
    with MStarClient(f"http://{host}:8000", api_key="key") as client, pytest.raises(Dialled) as dialled:
        client.health()
    assert dialled.value.args[0][1] == (8000 if is_direct else 3128)


def test_actions_that_will_not_come_cannot_be_saved(server, mstar, tmp_path):
    flags = "--action-mode", "forward_dynamics", "--save-actions", tmp_path / "actions.json"
    assert mstar("generate", "go", "-o", tmp_path / "out.mp4", *flags)[0] == 2 and not server.requests

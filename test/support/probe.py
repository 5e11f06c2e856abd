"""Deploying the probe model and asking it things."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

from test.support.probe_model import expected_answer

RANKS = [0, 1, 2, 3]
ROUTE = "/v1/images/generations"
_POOL = ThreadPoolExecutor(32)


def deployment(**fields):
    """`core` on 2x2, and `tail` on one of its ranks."""
    groups = [
        {"node_names": ["core"], "ranks": RANKS, "tp_size": 2, "sp_size": 2},
        {"node_names": ["tail"], "ranks": [3]},
    ]
    defaults = {"model": "test.support.probe_model:Probe", "device": "cpu", "max_restarts": 1000}
    return {**defaults, "node_groups": groups, **fields}


def replicas(ranks=RANKS, **fields):
    """Two replicas of `core` at TP 2, over gloo. Each has a `tail` on its first rank."""
    groups = [
        {"node_names": ["core"], "ranks": ranks, "tp_size": 2},
        {"node_names": ["tail"], "ranks": ranks[::2]},
    ]
    return deployment(node_groups=groups, shared_memory=False, **fields)


def ask(server, prompt="hello", timeout=120, **params):
    return server.http.post(ROUTE, json={"prompt": prompt, **params}, timeout=timeout)


def ask_later(server, **params):
    """Returns a future, once the server has accepted the request."""

    def accepted():
        return sum(
            float(line.split()[-1])
            for line in server.http.get("/metrics").text.splitlines()
            if line.startswith(("mstar_request_seconds_count", "mstar_requests_running", "mstar_queue_depth"))
        )

    before = accepted()
    future = _POOL.submit(ask, server, **params)
    server.wait_for(lambda: future.done() or accepted() > before, "the request to be accepted")
    return future


def data_of(reply):
    assert reply.status_code == 200, reply.text
    return base64.b64decode(reply.json()["data"][0]["b64_json"])


def answer_of(reply):
    return json.loads(data_of(reply))


def assert_right(reply, steps=1, ranks=RANKS):
    answer = answer_of(reply)
    assert answer["total"] == expected_answer(reply.json()["data"][0]["seed"], steps, ranks)
    return answer


def held(folder, name="gate", rank=0, at=0):
    """A misdeed that holds a step, the file that shows it is held, and the one that lets it go on."""
    reached, release = folder / f"{name}-reached", folder / f"{name}-release"
    return (
        {"do": "wait", "rank": rank, "at": at, "once": str(reached), "until": str(release)},
        reached,
        release,
    )


def hold_request(server, folder, name="gate", rank=0, at=0, **params):
    """Start a request and wait until its step is held. Returns its future and the function that frees it."""
    misdeed, reached, release = held(folder, name, rank, at)
    future = ask_later(server, misdeed=misdeed, **params)
    server.wait_for(reached.exists, "the step to be held")
    return future, release.touch


def last_fault(server, generation):
    """The fault that ended `generation`, once the next one is healthy."""
    server.wait_healthy(generation + 1)
    fault = server.status()["last_fault"]
    assert fault["generation"] == generation
    return fault

"""Batching, the KV budget, cancelling and recovery, on a tiny Qwen3 at 2x2 over gloo."""

import ast
import contextlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from mstar import MStarClient
from test.support import llama
from test.support.server import ROOT, Server

# The openai package marks its completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

BUDGET = 100_000
ENDLESS = BUDGET - 1000  # tokens: minutes of work, and most of the budget


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    model = llama.save_checkpoint(folder, "qwen3", head_dim=16, max_position_embeddings=2 * BUDGET)
    return folder, model, llama.save_tokenizer(folder)


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    config = {
        "model": "llama",
        "checkpoint": str(checkpoint[0]),
        "device": "cpu",
        "shared_memory": False,
        "max_concurrent_requests": 4,
        "max_queued_requests": 0,
        "model_kwargs": {"kv_cache_tokens": BUDGET, "prefill_tokens": 8},
        "request_defaults": {"temperature": 0, "ignore_eos": True, "seed": 5},
        "node_groups": [{"node_names": ["LLM"], "ranks": [0, 1, 2, 3], "tp_size": 2, "sp_size": 2}],
    }
    with Server(config, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def complete(server):
    client = llama.openai_client(server)
    yield lambda prompt, count, **fields: client.completions.create(
        model="any", prompt=prompt, max_tokens=count, **fields
    )
    client.close()
    wait_for_requests(server, 0)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as threads:
        yield threads


@pytest.fixture
def expected(checkpoint):
    _, model, tokenizer = checkpoint
    return lambda prompt, count: tokenizer.decode(
        llama.generate(model, tokenizer.encode(prompt), count, eos_token_id=None), skip_special_tokens=True
    )


def steps(server, method):
    counted = re.search(rf'step_seconds_count{{step="LLM.{method}"}} (\S+)', server.http.get("/metrics").text)
    return float(counted[1]) if counted else 0


def wait_for_requests(server, count):
    server.wait_for(lambda: sum(server.status()["requests"].values()) == count, f"{count} accepted requests")


def wait_for_steps(server, count):
    goal = steps(server, "decode") + count
    server.wait_for(lambda: steps(server, "decode") >= goal, "decode steps")


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_concurrent_requests_share_decode_steps_and_a_full_queue_is_a_429(
    server, complete, expected, threads
):
    requests = [("a", 12), ("a prompt of several parts", 5), ("third", 9), ("é", 1)]
    before = steps(server, "decode")
    with paused(server.pids()[0]):
        replies = [threads.submit(complete, *request) for request in requests]
        wait_for_requests(server, 4)
        with pytest.raises(openai.RateLimitError):
            complete("fifth", 1)
    assert [reply.result().choices[0].text for reply in replies] == [expected(*each) for each in requests]
    assert steps(server, "decode") - before == 11


def test_tokens_the_first_tokens_time_and_the_kv_cache_are_measured(server, complete):
    def totals():
        names = ("prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count")
        return [server.metric(f"mstar_{name}") for name in names]

    before, usage = totals(), complete("count these", 7).usage
    assert [now - then for now, then in zip(totals(), before, strict=True)] == [usage.prompt_tokens, 7, 1]
    assert server.metric("mstar_kv_cache_usage_ratio", replica="0") == 0
    with complete("stream", ENDLESS, stream=True) as stream:
        next(stream)
        assert server.metric("mstar_kv_cache_usage_ratio") == pytest.approx(ENDLESS / BUDGET, abs=0.001)


def test_a_request_joins_and_leaves_a_running_stream(complete, expected):
    with complete("stream", ENDLESS, stream=True) as stream:
        text, whole = next(stream).choices[0].text, expected("stream", 30).rstrip("\ufffd")
        assert complete("joiner", 6).choices[0].text == expected("joiner", 6)
        while len(text) < len(whole):
            text += next(stream).choices[0].text
    assert text.startswith(whole)


def test_a_request_waits_for_the_budget_that_a_hang_up_frees(server, complete, expected, threads):
    with pytest.raises(openai.BadRequestError, match=f"KV budget.* {BUDGET}"):
        complete("never fits", BUDGET)
    text = expected("waiter", 8)
    stop = next(letter for letter in text[1:] if letter not in ("\ufffd", text[0]))
    with complete("hog", ENDLESS, stream=True):
        prefills = steps(server, "prefill")
        waiter = threads.submit(complete, "waiter", ENDLESS, stop=stop)
        wait_for_requests(server, 2)
        wait_for_steps(server, 3)
        assert steps(server, "prefill") == prefills
    assert waiter.result().choices[0].text == text.partition(stop)[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_and_frees_every_rank(server, complete, expected, stream):
    def wait_for_ranks_to_hold(count):
        server.wait_for(
            lambda: all(rank["requests"] == count for rank in server.status()["ranks"]),
            f"{count} on each rank",
        )

    wait_for_ranks_to_hold(0)
    with llama.unread_request(server, {"prompt": "gone", "max_tokens": ENDLESS, "stream": stream}):
        wait_for_ranks_to_hold(1)
    wait_for_ranks_to_hold(0)
    before = steps(server, "decode")
    assert complete("next", 4).choices[0].text == expected("next", 4)
    assert steps(server, "decode") - before == 3


def test_a_killed_rank_only_delays_a_sampled_stream_and_its_batch(server, complete, threads):
    sampled = complete("stream", 150, temperature=1).choices[0].text
    other = complete("again", 40, temperature=1).choices[0].text
    generation, victim = server.health()["generation"], server.pids()[2]
    with complete("stream", 150, stream=True, temperature=1) as stream:
        with paused(victim):
            again = threads.submit(complete, "again", 40, temperature=1)
            wait_for_requests(server, 2)
        wait_for_steps(server, 3)
        os.kill(victim, signal.SIGKILL)
        assert "".join(chunk.choices[0].text for chunk in stream) == sampled
    assert again.result().choices[0].text == other
    assert "in LLM." in server.status()["last_fault"]["reason"]
    server.wait_healthy(generation + 1)
    with complete("all of the budget is back", BUDGET - 25, stream=True) as stream:
        assert next(stream).choices[0].text


def test_the_machinery_does_not_know_this_family():
    for package in ("conductor", "scheduler", "supervisor", "cluster", "worker", "distributed"):
        files = list((ROOT / "mstar" / package).rglob("*.py"))
        assert files
        for file in files:
            assert not re.search(r"(?i)llama|qwen|\bLLM\b", ast.unparse(ast.parse(file.read_text()))), file


def test_the_python_client_chats_streams_and_cancels(server):
    with MStarClient(server.url) as client:
        text = client.chat("hello", max_tokens=6).text
        assert text and text == client.chat([{"role": "user", "content": "hello"}], max_tokens=6).text
        assert text == "".join(chunk.text for chunk in client.chat("hello", stream=True, max_tokens=6))
        endless = client.stream(text="hello", max_tokens=ENDLESS)
        next(endless)
        wait_for_requests(server, 1)
        endless.close()
        wait_for_requests(server, 0)

"""Two replicas, of which one fails: the other never notices."""

import base64
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from test.support import llama
from test.support.probe import answer_of, ask, assert_right, deployment, hold_request, last_fault, replicas
from test.support.server import Server, config_path

# The openai package marks its completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def test_both_smollm2_streams_go_on_while_one_replica_restarts(tmp_path):
    model, tokenizer = llama.smollm2_reference()
    prompt, count = "Once upon a time", 40
    tokens = llama.generate(model, tokenizer.encode(prompt), count, eos_token_id=None)
    with Server("smollm2_tp2_replicas2", tmp_path) as server, llama.openai_client(server) as client:

        def complete(max_tokens, **fields):
            fields |= {"temperature": 0, "extra_body": {"ignore_eos": True}}
            return client.completions.create(model="any", prompt=prompt, max_tokens=max_tokens, **fields)

        pids = server.pids()
        streams = [complete(count, stream=True) for _ in range(2)]
        texts = [next(stream).choices[0].text for stream in streams]
        os.kill(pids[3], signal.SIGKILL)

        assert server.wait_for_health("degraded", "rank 3 was killed by SIGKILL").status_code == 200
        assert server.status()["requests"]["running"] == 2
        assert complete(4).choices[0].text == tokenizer.decode(tokens[:4])
        for text, stream in zip(texts, streams, strict=True):
            text += "".join(chunk.choices[0].text for chunk in stream)
            assert text == tokenizer.decode(tokens, skip_special_tokens=True)
        server.wait_healthy(1)
        assert [new == old for new, old in zip(server.pids(), pids, strict=True)] == [
            True,
            True,
            False,
            False,
        ]


def test_a_video_moves_to_the_other_replica_and_its_own_vae(tmp_path):
    body = {"prompt": "a fox", "seed": 1, "num_inference_steps": 20, "output_format": "npy"}
    with Server("cosmos3_tiny_tp2_replicas2", tmp_path) as server, ThreadPoolExecutor(1) as threads:

        def video():
            return base64.b64decode(
                server.http.post("/v1/videos/generations", json=body).json()["data"][0]["b64_json"]
            )

        pids, moved = server.pids(), threads.submit(video)
        server.wait_for(lambda: 'step="dit.denoise"' in server.http.get("/metrics").text, "a step")
        os.kill(pids[0], signal.SIGKILL)
        assert last_fault(server, 0)["ranks"] == [0]
        assert moved.result() == video()
        assert server.pids()[2:] == pids[2:]


def test_an_edit_whose_mesh_fails_to_start_is_rolled_back(tmp_path):
    config = replicas(model_kwargs={"on_load": {"do": "raise", "rank": 4}})
    file = Path(config_path(config, tmp_path))
    with Server(file, tmp_path, "--watch-config") as server:
        pids = server.pids()
        core, tail = config["node_groups"]
        groups = [core | {"ranks": [0, 1]}, core | {"ranks": [2, 3, 4], "tp_size": 3}, tail]
        file.write_text(json.dumps(config | {"node_groups": groups}))
        server.wait_for(lambda: server.status()["config"]["state"] == "rejected", "the edit to fail")
        assert "rank 4 raised RuntimeError while loading" in server.status()["config"]["error"]
        server.wait_healthy(2)
        assert (server.pids()[:2], len(server.pids())) == (pids[:2], 4)
        assert {answer_of(ask(server, seed=1))["total"] for _ in range(2)} == {1 + 2, 3 + 4}


def test_a_device_that_will_not_come_back_costs_its_row(tmp_path):
    core = {"node_names": ["core"], "ranks": [0, 1, 2], "sp_size": 3, "min_sp_size": 2}
    on_load = {"do": "raise", "rank": 1, "only_if": str(tmp_path / "dead")}
    config = deployment(node_groups=[core], max_restarts=1, model_kwargs={"on_load": on_load})
    with Server(config, tmp_path) as server:
        running, _ = hold_request(server, tmp_path, rank=1)
        (tmp_path / "dead").touch()
        os.kill(server.pids()[1], signal.SIGKILL)
        assert_right(running.result(), ranks=[0, 2])
        reply = server.wait_for_health("degraded", "rank 1 raised RuntimeError while loading")
        assert (reply.status_code, reply.json()["ranks_ready"]) == (200, 2)


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    """While the file "broken" is in this folder, rank 3 exits in every step. "slow" holds its load."""
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="module")
def server(tmp_path_factory, switches):
    misdeeds = {
        "on_load": {
            "do": "wait",
            "rank": 3,
            "only_if": str(switches / "slow"),
            "until": str(switches / "go"),
        },
        "on_step": {"do": "exit", "rank": 3, "only_if": str(switches / "broken")},
    }
    with Server(replicas(max_restarts=3, model_kwargs=misdeeds), tmp_path_factory.mktemp("two")) as server:
        yield server


def test_every_route_tells_which_domain_is_down(server, switches, tmp_path):
    pids = server.pids()
    running, release = hold_request(server, tmp_path, rank=0, steps=2)
    (switches / "slow").touch()
    os.kill(pids[2], signal.SIGKILL)
    reply = server.wait_for_health("degraded", "rank 2 was killed by SIGKILL while idle")
    assert (reply.status_code, reply.json()["ranks_ready"]) == (200, 2)
    release()
    assert_right(running.result(), steps=2, ranks=[0, 1])
    assert_right(ask(server), ranks=[0, 1])
    server.wait_for(lambda: server.status()["ranks"][3]["phase"] == "loading", "the new rank to load")
    domains = [(each["ranks"], each["state"], each["generation"]) for each in server.status()["domains"]]
    assert domains == [([0, 1], "serving", 0), ([2, 3], "starting", 1)]
    assert 'mstar_domains{state="serving"} 1' in server.http.get("/metrics").text
    (switches / "go").touch()
    server.wait_healthy(1)
    assert server.pids()[:2] == pids[:2]
    assert_right(ask(server), ranks=[2, 3])


def test_an_error_in_the_second_domain_names_the_configs_rank(server):
    server.wait_healthy()
    answers = [ask(server, misdeed={"do": "raise", "rank": 3}).json() for _ in range(2)]
    (error,) = [each["error"]["message"] for each in answers if "error" in each]
    assert error.startswith("rank 3 raised RuntimeError in core.add")


def test_a_broken_device_spends_its_domain_and_fails_no_request(server, switches):
    server.wait_healthy()
    pids = server.pids()
    (switches / "broken").touch()

    def ask_and_look():
        assert_right(ask(server, os.urandom(4).hex()), ranks=[0, 1])
        return server.status()["domains"][1]["state"] == "spent"

    server.wait_for(ask_and_look, "the budget to be spent")
    assert server.wait_for_health("degraded", "max_restarts").status_code == 200
    assert server.http.get("/health/groups").status_code == 503
    assert server.http.get("/health/live").status_code == 200
    assert server.pids() == [*pids[:2], None, None]

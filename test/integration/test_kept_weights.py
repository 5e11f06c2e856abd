"""Kept weights on real servers."""

import asyncio
import contextlib
import os
import shutil
import signal

import psutil
import pytest

from mstar.checkpoint.kept.open_watch import watch_opens
from mstar.checkpoint.kept.weight_store import WeightStore
from mstar.cluster.local import LocalHost
from mstar.config import DeploymentConfig
from mstar.protocol import hosts
from test.support import hub, llama
from test.support.kept import STORE, kept_bytes, store_files
from test.support.kept_nodes import MATRIX_BYTES, save_weights
from test.support.server import ROOT, Server, is_gone, wait_until

REFUSE_FORKS = """
import sys

if "mstar.worker.template" in sys.orig_argv:
    import mstar.worker.prepare
    mstar.worker.prepare.forked_child_can_use = lambda device_type: False
"""


def deployment(checkpoint, ranks=1, tp=1, sp=1, **fields):
    entry = {"node_names": ["sum"], "ranks": list(range(ranks)), "tp_size": tp, "sp_size": sp}
    model = "test.support.kept_model:Summer"
    return {"model": model, "checkpoint": str(checkpoint), "device": "cpu", "node_groups": [entry], **fields}


def complete(server, **fields):
    reply = server.http.post("/v1/completions", json={"prompt": "a prompt", **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def recover(server, kill=None):
    generation = server.health()["generation"]
    os.kill(kill or server.pids()[0], signal.SIGKILL)
    server.wait_healthy(generation + 1)


def assert_nothing_is_left(server, number):
    """A memfd goes with the last process that has it."""
    family = [psutil.Process(server.process.pid), *server.descendants()]
    store = store_files(server.process.pid)[STORE].stat().st_ino

    def holders():
        for pid in psutil.pids():
            with contextlib.suppress(OSError, KeyError):
                if store_files(pid)[STORE].stat().st_ino == store:
                    yield pid

    assert {server.process.pid, *server.pids()} <= set(holders())
    server.process.send_signal(number)
    server.wait_exit()
    wait_until(lambda: all(map(is_gone, family)), "the server's processes to end", 30)
    assert not list(holders())


def test_rows_and_replicas_share_one_copy_that_outlives_ranks_and_files_but_not_the_server(tmp_path):
    folder = tmp_path / "model"
    answer = save_weights(folder, 1.0)
    with Server(deployment(folder, 8, tp=2, sp=2), tmp_path) as server:
        assert "keep_weights: auto keeps about 4.2 MB of weights" in server.log
        assert float(complete(server)) == answer
        held = kept_bytes(server.process.pid)
        assert held == pytest.approx(MATRIX_BYTES, rel=0.1)
        for pid in server.pids():
            (area,) = (each for each in psutil.Process(pid).memory_maps() if STORE in each.path)
            assert (area.size, area.anonymous) == (MATRIX_BYTES / 2, 0)

        save_weights(folder, 2.0)
        with watch_opens({"weights": folder / "model.safetensors"}) as opened:
            recover(server)
            assert not opened()
        assert [float(complete(server)) for _ in range(2)] == [answer] * 2

        (folder / "model.safetensors").unlink()
        recover(server, kill=server.template().pid)  # the template, and with it every rank
        assert float(complete(server)) == answer
        assert kept_bytes(server.process.pid) == held
        assert_nothing_is_left(server, signal.SIGKILL)


def test_ranks_that_start_afresh_have_the_store_too(tmp_path):
    answer = save_weights(tmp_path / "model", 1.0)
    (tmp_path / "sitecustomize.py").write_text(REFUSE_FORKS)
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    with Server(deployment(tmp_path / "model", keep_weights=True), tmp_path, env=env) as server:
        assert "each rank starts afresh" in server.log
        shutil.rmtree(tmp_path / "model")
        recover(server)
        assert float(complete(server)) == answer
        assert_nothing_is_left(server, signal.SIGTERM)


def test_with_none_kept_a_change_stops_the_server(tmp_path):
    answer = save_weights(tmp_path / "model", 1.0)
    with Server(deployment(tmp_path / "model", keep_weights=False, max_restarts=2), tmp_path) as server:
        assert not store_files(server.process.pid)
        recover(server)
        assert float(complete(server)) == answer
        save_weights(tmp_path / "model", 2.0)
        os.kill(server.pids()[0], signal.SIGKILL)
        assert server.wait_exit() != 0
        assert "CheckpointChanged" in server.log
        assert "model.safetensors changed after the server started" in server.log


def test_a_recovery_does_not_ask_the_hub(tmp_path):
    llama.save_checkpoint(tmp_path / "model", "llama")
    llama.save_tokenizer(tmp_path / "model")
    entry = {"node_names": ["LLM"], "ranks": [0]}
    config = {"model": "llama", "checkpoint": hub.REPO, "device": "cpu", "node_groups": [entry]}
    greedy = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with hub.serving(tmp_path / "model") as served:
        callers = []
        served.verify_request = lambda _, caller: callers.append(caller) or True
        with Server(config, tmp_path, env=served.environment(tmp_path / "cache")) as server:
            first, calls = complete(server, **greedy), len(callers)
            recover(server)
            assert complete(server, **greedy) == first
            assert len(callers) == calls > 0


def test_a_host_frees_what_no_rank_uses_when_it_is_told_to_trim(tmp_path):
    save_weights(tmp_path, 1.0)

    async def trim():
        with contextlib.closing(
            LocalHost.start(DeploymentConfig.model_validate(deployment(tmp_path)))
        ) as host:
            rank = WeightStore(
                tuple(int(link.name) for _, link in sorted(store_files(os.getpid()).items())), 10
            )
            for key in "old", "new":
                rank.attach(0)
                rank.get(key, 2**20, lambda: [bytes(2**20)])
                rank.finish_load()
            running = asyncio.create_task(host.run())
            host.send(hosts.Trim([0]))
            await asyncio.to_thread(wait_until, lambda: rank.bytes_held == 2**20, "the old entry to be freed")
            assert rank.find("new") and not rank.find("old")
            running.cancel()
            await asyncio.wait([running], timeout=30)

    asyncio.run(trim())
    assert not store_files(os.getpid())

"""Faults in one of two replicas, with every rank on one device."""

import os
import signal

import pytest

from test.support.probe import answer_of, ask, assert_right, hold_request, last_fault, replicas
from test.support.server import Server


@pytest.fixture(scope="module")
def server(flags, tmp_path_factory):
    with Server(replicas(step_timeout_s=8), tmp_path_factory.mktemp("replicas"), *flags) as server:
        yield server


def test_a_rank_killed_while_its_peer_waits_in_a_collective(server, device, tmp_path):
    pids = server.pids()
    assert {rank["device"].partition(":")[0] for rank in server.status()["ranks"]} == {device}
    moved, _ = hold_request(server, tmp_path, rank=1, at=1, steps=3)
    os.kill(pids[1], signal.SIGKILL)
    assert_right(moved.result(), steps=3, ranks=[2, 3])
    assert last_fault(server, 0)["reason"] == "rank 1 was killed by SIGKILL in core.add"
    assert server.pids()[2:] == pids[2:]


def test_a_stuck_rank_is_named_and_not_its_peer(server, tmp_path):
    generation = server.health()["generation"]
    moved, _ = hold_request(server, tmp_path, rank=0)
    assert_right(moved.result(), ranks=[2, 3])
    assert last_fault(server, generation)["ranks"] == [0]


def test_an_error_on_the_device_fails_its_request_and_the_replica_comes_back(server):
    generation = server.health()["generation"]
    replies = (ask(server, misdeed={"do": "bad_index", "rank": 1}) for _ in range(2))  # one on each replica
    assert any(each.status_code == 500 and each.json()["error"]["code"] == "step_failed" for each in replies)
    assert last_fault(server, generation)["ranks"] == [1]
    assert {answer_of(ask(server, seed=1))["total"] for _ in range(2)} == {1 + 2, 3 + 4}

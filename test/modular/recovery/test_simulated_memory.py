"""Refusing what cannot fit and taking turns, on the real conductor with simulated ranks."""

import dataclasses
import logging

import pytest

from mstar.models import Request, Usage
from test.support.simulation import Simulation
from test.support.sized import GB, SizedMemory

# At TP 2 the weights take 2 GB, and with the margin that leaves 10 GB for requests.
ROOM_FOR_10 = "13.42GB"
BATCHED = {"steps": 10, "method": "count_batch"}  # so that only memory can keep them apart


def running_together(server, *tickets):
    """The sets of those whose state was on the ranks at one time, in the order in which they came about."""
    seen = []

    def have_ended():
        now = {
            at for at, each in enumerate(tickets) if each.outputs and len(each.outputs) < each.accepted.cost
        }
        seen.extend([now] * bool(now and now not in seen))
        return all(each.is_finished for each in tickets)

    server.wait_until(have_ended)
    assert [server.outcome(each) for each in tickets] == [200] * len(tickets)
    return seen


def test_a_request_that_cannot_fit_is_refused_with_both_numbers_before_any_step():
    with Simulation("one", device_memory=ROOM_FOR_10) as server:
        before = server.host.steps_run.total()
        refusal = server.submit(peaks=11)
        assert (refusal.status, refusal.code, refusal.param) == (400, "insufficient_memory", "peaks")
        assert "needs 14.5 GB on rank 0, which has 13.4 GB" in refusal.message
        assert refusal.message.endswith("a request of 10 GB")
        assert server.host.steps_run.total() == before
        assert server.ask(peaks=10) == 200


@pytest.mark.parametrize(("limit", "is_warned"), [(ROOM_FOR_10, False), ("6GB", True)])
def test_the_log_names_the_largest_request_and_a_default_that_does_not_fit(limit, is_warned, caplog):
    with caplog.at_level(logging.INFO, "mstar.memory"), Simulation("one", device_memory=limit):
        assert f"the limits: a request of {3 if is_warned else 10} GB" in caplog.text
        assert ("the default request does not fit" in caplog.text) == is_warned
        assert ("give core tp_size: 2 and sp_size: 2" in caplog.text) == is_warned


@pytest.mark.parametrize(
    ("devices", "limit", "largest"),
    [((20, 14), None, 10), ((28,), None, 10), ((80, 80), ROOM_FOR_10, 10), ((14, 14), "25GB", 20)],
    ids=["the smaller device", "a shared device", "a lower limit", "a higher limit"],
)
def test_the_limit_is_the_devices_size_unless_one_is_set(devices, limit, largest, caplog):
    with Simulation("one", device_bytes=tuple(each * GB for each in devices), device_memory=limit) as server:
        assert (server.ask(peaks=largest), server.ask(peaks=largest + 1)) == (200, 400)
        assert ("device_memory is 25.0 GB, but a rank has only 14.0 GB" in caplog.text) == (largest == 20)


def test_requests_that_fit_only_alone_take_turns():
    with Simulation("one", device_memory=ROOM_FOR_10) as server:
        tickets = [server.submit(holds=6, **BATCHED) for _ in range(3)]
        assert running_together(server, *tickets) == [{0}, {1}, {2}]


@pytest.mark.parametrize(
    ("limit", "holds", "peaks"), [(None, 6, 6), (ROOM_FOR_10, 5, 5), (ROOM_FOR_10, 1, 9)]
)
def test_others_run_together_since_only_one_at_a_time_is_at_its_peak(limit, holds, peaks):
    with Simulation("one", device_memory=limit) as server:
        tickets = [server.submit(holds=holds, peaks=peaks, **BATCHED) for _ in range(2)]
        assert {0, 1} in running_together(server, *tickets)


def test_a_request_takes_the_replica_that_has_room():
    with Simulation("two", device_memory=ROOM_FOR_10) as server:
        tickets = [server.submit(holds=6, **BATCHED | {"steps": steps}) for steps in (10, 40, 10)]
        seen = running_together(server, *tickets)
        assert {0, 1} in seen and {1, 2} in seen and {0, 1, 2} not in seen


@pytest.mark.parametrize("planned", [["core", "tail"], ["core"]])
def test_a_node_on_the_ranks_of_a_full_replica_makes_no_request_start_over(planned, monkeypatch):
    monkeypatch.setattr(SizedMemory, "nodes_of", lambda *_: planned)
    with Simulation("tail_shared", device_memory=ROOM_FOR_10) as server:
        tickets = [server.submit(holds=6, steps=steps) for steps in (20, 5)]
        assert [(server.outcome(each), each.restarts) for each in tickets] == [(200, 0)] * 2


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    with Simulation("one", device_memory=ROOM_FOR_10) as server:
        server.submit(holds=3, steps=5)
        large = server.submit(holds=9, steps=5)
        for _ in range(20):
            server.submit(holds=3, steps=5)
            server.wait(0.4)
        assert large.is_finished and server.outcome(large) == 200


def test_a_cancelled_request_gives_way_whether_it_runs_or_waits():
    with Simulation("one", device_memory=ROOM_FOR_10) as server:
        running, waiting, last = (server.submit(holds=6, steps=steps) for steps in (1000, 1000, 1))
        server.wait(1)
        for ticket in (waiting, running):
            server.call(ticket.close)
        server.wait_until(lambda: last.is_finished, 1)
        assert server.outcome(last) == 200


def test_a_fault_keeps_the_turns():
    with Simulation("one", device_memory=ROOM_FOR_10) as server:
        tickets = [server.submit(prompt, holds=6, saves="inline", **BATCHED) for prompt in "ab"]
        server.wait(0.5)
        server.host.kill(1)
        assert running_together(server, *tickets) == [{0}, {1}]


def test_a_shrunk_mesh_asks_for_a_retry_of_what_only_the_whole_one_holds():
    with Simulation("elastic", hosts=2, device_memory=ROOM_FOR_10) as server:
        assert server.ask(peaks=16) == 200
        server.link.disconnect()
        server.wait_until(lambda: server.meshes["core"] == [(0, 1)])
        assert server.outcome(ticket := server.submit(peaks=16)) == 503
        assert (ticket.error.code, ticket.error.retry) == ("insufficient_memory", True)
        assert server.ask(peaks=8) == 200
        server.link.connect()
        server.wait_until(lambda: server.status == "healthy")
        assert server.ask(peaks=16) == 200


def test_a_request_too_large_for_its_last_node_runs_no_step_of_its_first(monkeypatch):
    with Simulation("tail_apart", device_memory=ROOM_FOR_10) as server:
        job = server.loop.run_until_complete(server.conductor.accept(Request("text", "", {"peaks": 1})))
        usage = SizedMemory.usage
        huge = Usage({"kv": 99 * GB})
        monkeypatch.setattr(SizedMemory, "usage", lambda *args: huge if "tail" in args[2] else usage(*args))
        stored = dataclasses.replace(job, job=Request("text", "", {"peaks": 2}))
        before, tickets = server.host.steps_run.total(), []
        server.call(lambda: tickets.append(server.conductor.resume(stored, None, 0)))
        assert (server.outcome(tickets[0]), server.host.steps_run.total()) == (503, before)


def test_an_edit_whose_weights_do_not_fit_is_rejected_and_the_mesh_serves_on():
    with Simulation("two", device_memory="4GB") as server:
        server.edit("four")
        server.wait_until(lambda: server.edit_status.error)
        assert "needs 4.4 GB for 4.0 GB of weights" in server.edit_status.error
        assert (server.ask(), server.restarts) == (200, 0)

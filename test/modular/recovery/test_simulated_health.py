"""Trials of idle devices, and what `/status` shows of ranks, on the real conductor with simulated ranks."""

import pytest

from mstar.conductor.status import status
from mstar.supervisor.generation import DEVICE_TRIAL_S
from test.support.simulation import Simulation

SILENCE_S = 30


def last_fault(server):
    server.wait_until(lambda: server.conductor.supervisor.last_fault)
    return server.conductor.supervisor.last_fault.fault


def shown(server, field):
    return [rank[field] for rank in status(server.conductor)["ranks"]]


class TestADevice:
    def test_is_tried_while_its_rank_is_idle_and_not_while_it_works(self):
        with Simulation("two", heartbeat_timeout_s=SILENCE_S) as server:
            assert server.ask(steps=350) == 200
            assert (server.host.trials, server.restarts) == ({2: 3, 3: 3}, 0)

    @pytest.mark.parametrize(
        ("deed", "reason", "within_s"),
        [
            ("raise", "rank 3 raised RuntimeError while trying its device", DEVICE_TRIAL_S),
            ("hang", "rank 3 has been trying its device for 30 s", DEVICE_TRIAL_S + SILENCE_S),
        ],
    )
    def test_that_is_dead_is_found_with_no_request_and_restarts_its_domain(self, deed, reason, within_s):
        with Simulation("two", heartbeat_timeout_s=SILENCE_S) as server:
            server.host.dead_devices[3] = deed
            server.wait_until(lambda: server.status == "degraded", within_s + 1)
            assert last_fault(server).reason == reason
            server.wait_until(lambda: server.status == "healthy")
            assert [server.host.launches[rank] for rank in range(4)] == [1, 1, 2, 2]

    @pytest.mark.parametrize("step_timeout_s", [3, 300])
    def test_that_hangs_is_blamed_and_not_the_request_that_comes_meanwhile(self, step_timeout_s):
        with Simulation("one", heartbeat_timeout_s=SILENCE_S, step_timeout_s=step_timeout_s) as server:
            server.host.dead_devices[1] = "hang"
            server.wait_until(lambda: server.host.trials[1])
            ticket = server.submit()
            server.wait_until(lambda: server.restarts, min(SILENCE_S, step_timeout_s) + 1)
            fault = last_fault(server)
            assert fault.reason.startswith("rank 1 has been trying its device")
            assert (fault.ranks, fault.steps, server.outcome(ticket)) == ([1], (), 200)

    def test_that_fails_every_trial_spends_the_budget(self):
        with Simulation("one", max_restarts=2) as server:
            server.wait_until(lambda: server.host.dead_devices.update({0: "raise"}) or server.has_exited)
            assert server.restarts == 2
            assert "while trying its device" in server.conductor.failure.reason


class TestTheRanksOnShow:
    def test_are_down_from_the_moment_that_their_host_is_lost(self):
        with Simulation("two", hosts=2) as server:
            server.call(server.link.disconnect)
            for seconds in (0, 1, 60):
                server.wait(seconds)
                assert shown(server, "phase") == ["ready", "ready", "down", "down"]
                assert shown(server, "pid") == [0, 1, None, None]

    def test_are_down_after_a_fault_that_ends_the_server(self):
        with Simulation("two", max_restarts=0) as server:
            server.host.kill(3)
            server.wait_until(lambda: server.has_exited)
            assert shown(server, "phase") == ["down"] * 4
            assert shown(server, "at_fault") == [False, False, False, True]

    def test_are_down_with_no_fault_once_the_server_has_stopped(self):
        with Simulation("one") as server:
            server.call(server.conductor.drain)
            server.wait_until(lambda: server.has_exited)
            assert shown(server, "phase") == ["down", "down"]
            assert not server.conductor.supervisor.last_fault


def test_a_request_whose_snapshot_a_cleaner_has_taken_starts_from_the_beginning():
    with Simulation("one") as server:
        ticket = server.submit(steps=10, saves="by_handle")
        server.wait_until(lambda: ticket.progress >= 0.8)
        server.host.kill(0)
        server.host.removed |= server.host.stored
        done = server.host.steps_run["core"]
        assert (server.outcome(ticket), server.host.steps_run["core"] - done) == (200, 10)

"""What each kind of fault costs, on the real conductor with simulated ranks."""

import signal

import pytest

from mstar.models import Refused
from mstar.scheduler.crash_tracker import REMEMBERED_S
from mstar.supervisor.restart_policy import SLOW_RETRY_S
from test.support.simulation import LAYOUTS, STEP_S, STEP_TIMEOUT_S, Simulation

DEEDS = ["exit", "oom_kill", "raise", "hang"]
with_and_without_canary = pytest.mark.parametrize("has_canary", [True, False])


def rank_with_state(server):
    server.wait_until(lambda: any(each.states for each in server.host.living.values()))
    return next(each.number for each in server.host.living.values() if each.states)


class TestOneOfTwoReplicasFails:
    def test_the_other_never_notices(self):
        with Simulation("two") as server:
            first, second = (server.submit(name, steps=30, stream=True) for name in "ab")
            server.wait(1)
            server.host.kill(3)
            server.wait(0)
            assert server.status == "degraded"
            assert "rank 3 was killed" in server.conductor.health().reason
            assert (server.outcome(second), second.error.code) == (500, "interrupted")
            assert server.outcome(first) == 200
            assert server.loop.now - first.accepted_at == pytest.approx(32 * STEP_S, abs=STEP_S)
            assert server.status == "healthy"
            assert [server.host.launches[rank] for rank in range(4)] == [1, 1, 2, 2]

    def test_its_request_moves_without_waiting_for_the_restart(self):
        with Simulation("two") as server:
            ticket = server.submit(steps=3)
            server.host.kill(rank_with_state(server))
            assert (server.outcome(ticket), server.status) == (200, "degraded")

    @pytest.mark.parametrize("saves", [None, "inline"])
    @pytest.mark.parametrize("code", [-signal.SIGKILL, -signal.SIGSEGV, 7])
    def test_its_request_moves_without_waiting_though_the_other_is_busy(self, code, saves):
        with Simulation("two") as server:
            server.host.load_s = 600
            _, ticket = (server.submit(name, steps=10, saves=saves) for name in "ab")
            server.submit("c", steps=3000)
            server.wait(0.55)
            server.host.kill(2, code)
            assert (server.outcome(ticket), ticket.restarts, server.status) == (200, 1, "degraded")

    @pytest.mark.parametrize("method", ["count", "count_batch"])
    @pytest.mark.parametrize("deed", ["exit", "hang"])
    def test_a_bad_request_that_moves_there_is_found_out_and_the_other_finishes(self, deed, method):
        with Simulation("two") as server:
            server.host.load_s = 20
            good = server.submit("good", steps=100, saves="inline", method=method)
            bad = server.submit("bad", steps=3, deed=deed, method=method)
            server.wait(100)
            assert (server.outcome(good), server.outcome(bad)) == (200, 500)
            # In a batch the second crash cannot be told from its neighbours', so it takes a third.
            assert server.conductor.health().generation <= 2 + (method == "count_batch")

    def test_state_that_it_held_between_two_steps_is_made_again(self):
        with Simulation("two") as server:
            ticket = server.submit(steps=2, idles_s=5)
            server.host.kill(rank_with_state(server))
            assert (server.outcome(ticket), ticket.restarts) == (200, 1)

    def test_a_request_that_no_longer_needs_it_is_not_touched(self):
        with Simulation("tail_apart") as server:
            ticket = server.submit(steps=2, stream=True)
            server.wait_until(lambda: server.host.living[4].step is not None)
            server.host.kill(0)
            assert (server.outcome(ticket), ticket.restarts) == (200, 0)

    def test_queued_requests_spread_over_it_again_once_it_is_back(self):
        with Simulation("two") as server:
            server.host.kill(3)
            server.wait(STEP_S)
            tickets = [server.submit(str(number), steps=30) for number in range(2)]
            server.wait_until(lambda: server.host.living[0].states and server.host.living[2].states)
            assert [server.outcome(each) for each in tickets] == [200, 200]

    def test_the_server_is_recovering_if_a_needed_node_ran_only_there(self):
        with Simulation("tail_shared") as server:
            server.host.kill(1)
            server.wait(0)
            assert (server.status, server.submit().status) == ("recovering", 503)


class TestABadDevice:
    @with_and_without_canary
    @pytest.mark.parametrize("deed", DEEDS)
    @pytest.mark.parametrize("has_succeeded", [True, False])
    def test_ends_the_server_within_its_budget(self, deed, has_canary, has_succeeded):
        with Simulation("one", has_canary=has_canary) as server:
            assert not has_succeeded or server.ask() == 200
            server.host.broken[1] = deed
            statuses = [server.ask(f"prompt {number}") for number in range(16)]
            assert (server.status, server.restarts) == ("failed", 3)
            assert "rank 1" in server.conductor.failure.reason or deed == "hang"
            assert not {200, 422} & set(statuses)

    @pytest.mark.parametrize("deed", DEEDS)
    def test_ends_the_server_though_one_request_is_all_that_comes(self, deed):
        with Simulation("one") as server:
            server.host.broken[1] = deed
            statuses = [server.ask() for _ in range(8)]
            assert server.status == "failed"
            assert 422 not in statuses

    @with_and_without_canary
    @pytest.mark.parametrize("deed", ["exit", "oom_kill", "hang"])
    def test_beside_a_sound_replica_costs_no_request_and_is_retried_slowly(self, deed, has_canary):
        with Simulation("two", has_canary=has_canary) as server:
            server.host.broken[2] = deed
            while server.conductor.supervisor.domains[1].state != "spent":
                assert server.ask(f"at {server.loop.now}") == 200
                assert server.loop.now < 120
            assert (server.status, server.restarts) == ("degraded", 3)
            assert "max_restarts" in server.conductor.health().reason
            server.wait(SLOW_RETRY_S[0] + 30)
            assert (server.status, server.restarts, server.ask()) == ("degraded", 4, 200)
            server.host.broken.clear()
            server.wait_until(lambda: server.status == "healthy")
            assert (server.restarts, server.host.launches[0]) == (5, 1)

    def test_is_tried_again_as_soon_as_its_host_has_been_restarted(self):
        with Simulation("two", hosts=2) as server:
            server.host.unloadable.add(3)
            server.host.kill(3)
            server.wait_until(lambda: "the next try is in 60 s" in server.conductor.health().reason)
            server.call(server.link.disconnect)
            server.host.unloadable.clear()
            server.call(server.link.connect)
            server.wait_until(lambda: server.status == "healthy", 5)

    def test_that_cannot_start_again_leaves_its_request_to_a_busy_replica(self):
        with Simulation("two", max_restarts=10) as server:
            _, ticket = (server.submit(name, steps=steps) for name, steps in (("a", 30), ("b", 10)))
            server.wait(0.5)
            server.host.unloadable.add(2)
            server.host.kill(2, code=7)
            assert server.outcome(ticket) == 200
            assert server.conductor.supervisor.domains[1].state != "spent"

    def test_in_every_replica_ends_the_server(self):
        with Simulation("two") as server:
            server.host.broken |= {1: "exit", 2: "exit"}
            for number in range(16):
                server.ask(f"prompt {number}")
            assert server.status == "failed"

    def test_that_crashes_now_and_then_spends_the_budget_too(self):
        with Simulation("one") as server:
            # A fault is charged once its request has succeeded, so the fifth finds four charged.
            for number in range(5):
                ticket = server.submit(f"prompt {number}", steps=3)
                server.host.kill(rank_with_state(server), code=7)
                status = server.outcome(ticket)
            assert (status, server.status) == (503, "failed")


class TestABadRequest:
    @with_and_without_canary
    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("deed", DEEDS)
    def test_in_twelve_copies_costs_two_restarts(self, layout, deed, has_canary):
        with Simulation(layout, has_canary=has_canary, max_restarts=1, max_concurrent_requests=1) as server:
            copies = [server.submit(deed=deed) for _ in range(12)]
            statuses = [server.outcome(each) for each in copies]
            assert statuses.count(422) >= 10 and set(statuses) == {422, 500}
            server.wait_until(lambda: server.status == "healthy")
            assert (server.restarts, server.ask()) == (2, 200)

    @pytest.mark.parametrize("deed", DEEDS)
    def test_after_another_never_ends_a_sound_server(self, deed):
        with Simulation("one", max_restarts=1) as server:
            assert {server.ask(f"prompt {number}", deed=deed) for number in range(8)} == {500}
            assert server.ask() == 200

    @pytest.mark.parametrize("deed", ["exit", "raise"])
    def test_is_remembered_across_a_slow_restart_and_then_forgotten(self, deed):
        with Simulation("one") as server:
            server.host.load_s = REMEMBERED_S + 10
            while server.restarts < 2:
                server.submit(deed=deed)
                server.wait(server.host.load_s + 5)
            server.wait_until(lambda: server.status == "healthy", 2 * REMEMBERED_S)
            assert (server.submit(deed=deed).status, server.restarts) == (422, 2)
            server.wait(REMEMBERED_S + 1)
            assert not isinstance(server.submit(deed=deed), Refused)

    def test_is_told_from_its_batch(self):
        with Simulation("one") as server:
            good = [server.submit(str(number), steps=5, method="count_batch") for number in range(3)]
            bad = server.submit(steps=3, method="count_batch", deed="exit")
            assert [server.outcome(each) for each in (bad, *good)] == [500, 200, 200, 200]
            assert (server.restarts, server.ask("0", steps=5, method="count_batch")) == (2, 200)

    @with_and_without_canary
    def test_that_is_too_slow_and_was_abandoned_ends_no_server(self, has_canary):
        with Simulation("one", has_canary=has_canary, max_restarts=1) as server:
            for number in range(4):
                ticket = server.submit(f"prompt {number}", deed="hang")
                server.wait(1)
                ticket.close()
                server.wait_until(lambda after=number: server.status == "healthy" and server.restarts > after)
            assert server.ask() == 200

    def test_whose_background_work_stalls_fails_alone(self):
        with Simulation("one") as server:
            stalled, other = server.submit(in_background="hang"), server.submit(steps=20 * STEP_TIMEOUT_S)
            assert (server.outcome(stalled), stalled.error.code) == (500, "background_stalled")
            assert (server.outcome(other), server.restarts) == (200, 0)


class TestAKillFromOutside:
    @pytest.mark.parametrize("layout", ["one", "two"])
    def test_twice_lets_a_good_request_finish(self, layout):
        with Simulation(layout) as server:
            ticket = server.submit(steps=5)
            for _ in range(2):
                server.host.kill(rank_with_state(server))
                server.wait(STEP_S)
            assert (server.outcome(ticket), ticket.restarts) == (200, 2)

    def test_in_a_batch_and_again_at_the_same_step_is_not_taken_for_two_copies(self):
        with Simulation("one") as server:
            other, ticket = (
                server.submit(name, steps=50, method="count_batch", saves="inline") for name in "ab"
            )
            server.wait(1)
            server.host.kill(0)
            other.close()
            server.wait_until(lambda: server.status == "healthy" and server.restarts == 1)
            server.host.kill(0)
            assert (server.outcome(ticket), ticket.restarts) == (200, 2)

    def test_has_its_suspect_run_alone_on_one_replica_only(self):
        with Simulation("four", max_concurrent_requests=8) as server:
            tickets = [server.submit(str(number), steps=20) for number in range(8)]
            server.wait(1)
            server.host.kill(1)
            assert {server.outcome(each) for each in tickets} == {200}
            assert server.loop.now - tickets[0].accepted_at < 4 * 22 * STEP_S  # one at a time would take 8

    def test_ends_a_server_with_no_restarts_though_another_replica_lives(self):
        with Simulation("two", max_restarts=0) as server:
            server.host.kill(3)
            server.wait_until(lambda: server.has_exited, 1)
            assert server.conductor.failure.reason == "rank 3 was killed by SIGKILL while idle"


def test_a_drain_finishes_a_request_that_a_fault_moves():
    with Simulation("two") as server:
        ticket = server.submit(steps=5)
        rank = rank_with_state(server)
        server.call(server.conductor.drain)
        server.host.kill(rank)
        assert server.outcome(ticket) == 200
        server.wait_until(lambda: server.has_exited, 1)
        assert not server.conductor.failure


def test_a_flow_that_awaits_something_else_does_not_keep_the_ranks():
    with Simulation("one") as server:
        idler, other = server.submit(steps=2, idles_s=10), server.submit(steps=5)
        assert (server.outcome(other), idler.is_finished) == (200, False)
        assert server.outcome(idler) == 200


def test_a_cheap_request_takes_the_place_of_one_that_has_not_begun():
    with Simulation("one", max_concurrent_requests=2) as server:
        long = [server.submit(prompt, steps=100) for prompt in "abc"]
        server.wait(1)
        assert server.ask() == 200 and not any(each.is_finished for each in long)
        assert [(server.outcome(each), each.restarts) for each in long] == [(200, 0)] * 3

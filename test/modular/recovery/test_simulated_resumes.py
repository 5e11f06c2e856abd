"""Snapshots, shrinking, growing and edits of the config, on the real conductor with simulated ranks."""

import gc

import pytest

from mstar.storage.objects import ObjectFolder
from mstar.supervisor.restart_policy import SLOW_RETRY_S
from test.support.simulation import LOAD_S, STEP_S, Simulation

WHOLE = {"core": [(0, 1, 2, 3)], "tail": [(3,)]}
SHRUNK = {"core": [(0, 1)], "tail": [(0,)]}


def rank_with_state(server):
    return next(each.number for each in server.host.living.values() if each.states)


class TestASnapshot:
    @pytest.mark.parametrize("delay_s", [0, 0.03, 0.06, 0.09, 0.12])
    @pytest.mark.parametrize(("saves", "most_redone"), [("inline", 1), ("by_handle", 2)])
    def test_bounds_the_steps_that_a_fault_costs(self, saves, most_redone, delay_s):
        with Simulation("two") as server:
            ticket = server.submit(steps=30, saves=saves)
            server.wait_until(lambda: ticket.progress >= 0.8)
            server.wait(delay_s)
            server.host.kill(rank_with_state(server))
            assert (server.outcome(ticket), ticket.restarts) == (200, 1)
            assert server.host.steps_run["core"] <= 30 + most_redone

    @pytest.mark.parametrize("code", [-9, 7])
    def test_lets_a_stream_that_keeps_getting_further_survive_any_number_of_faults(self, code):
        with Simulation("one", max_restarts=100) as server:
            ticket, seen = server.submit(steps=50, saves="inline", stream=True), [0]
            for _ in range(20):
                server.wait_until(lambda: seen.append(ticket.progress) or seen[-1] > seen[-2])
                server.host.kill(1, code)
            assert (server.outcome(ticket), ticket.restarts) == (200, 20)
            assert seen == sorted(seen)

    @pytest.mark.parametrize("saves", ["inline", "by_handle"])
    def test_does_not_hide_a_request_that_always_crashes_at_one_step(self, saves):
        with Simulation("one", max_restarts=1) as server:
            assert server.ask(steps=5, saves=saves, deed="exit") == 500
            assert (server.ask(), server.restarts) == (200, 2)

    def test_carries_a_request_past_an_error_of_its_device(self):
        with Simulation("two") as server:
            ticket = server.submit(steps=10, saves="inline", stream=True)
            server.wait_until(lambda: ticket.snapshot)
            server.host.broken[rank_with_state(server)] = "raise"
            assert (server.outcome(ticket), ticket.restarts) == (200, 1)

    def test_gives_a_request_that_raises_one_more_try_and_then_its_error(self):
        with Simulation("one") as server:
            ticket = server.submit(steps=5, saves="inline", deed="raise")
            assert (server.outcome(ticket), ticket.error.code, server.restarts) == (500, "step_failed", 2)
            assert "it went wrong" in ticket.error.message

    def test_is_deleted_without_waiting_for_the_garbage_collector(self, monkeypatch, request):
        """At 720p each is tens of MB on disk, which the collector knows nothing of."""
        deleted = set()
        monkeypatch.setattr(ObjectFolder, "delete", lambda _, name: deleted.add(name))
        gc.disable()
        request.addfinalizer(gc.enable)
        with Simulation("two") as server:
            ticket = server.submit(steps=30, saves="by_handle")
            server.wait(1)
            server.host.kill(rank_with_state(server))
            server.wait(1)
            assert len(server.host.stored - deleted) <= 2
            ticket.close()
            server.wait(1)
            assert server.host.stored <= deleted

    @pytest.mark.parametrize("delay_s", [0, 0.04, 0.08, 0.12])
    def test_that_is_slow_to_store_holds_a_stream_back_so_that_it_never_breaks(self, delay_s):
        async def read():
            return [(int(each.data), server.loop.now) async for each in ticket.stream()]

        with Simulation("one") as server:
            ticket = server.submit(steps=20, saves="by_handle", stream=True)
            reading = server.loop.create_task(read())
            server.wait(1 + delay_s)
            server.host.kill(0)
            server.wait_until(reading.done)
            counts, times = zip(*reading.result(), strict=True)
            assert (counts, len(set(times)) > 15) == (tuple(range(1, 21)), True)

    def test_frees_a_batch_of_suspects_as_soon_as_each_has_got_further(self):
        with Simulation("one") as server:
            streams = [
                server.submit(str(n), steps=100, saves="inline", method="count_batch") for n in range(4)
            ]
            server.wait(1)
            server.host.kill(0, code=7)
            assert {server.outcome(each) for each in streams} == {200}
            assert server.host.steps_run["core"] < 120


class TestShrinking:
    def test_a_lost_host_costs_its_rows_until_it_is_back(self):
        with Simulation("elastic", hosts=2) as server:
            ticket = server.submit(steps=100, saves="by_handle")
            server.wait(1)
            server.link.disconnect()
            server.wait_until(lambda: server.status == "degraded", 2 * LOAD_S)
            health = server.conductor.health()
            assert (server.meshes, health.ranks_ready, health.groups_ready) == (SHRUNK, 2, False)
            assert "host 1 (rank 2 and rank 3) has not joined" in health.reason
            server.wait(1)
            server.link.connect()
            server.wait_until(lambda: server.status == "healthy", 3 * LOAD_S)
            assert (server.meshes, ticket.is_finished) == (WHOLE, False)
            assert (server.outcome(ticket), ticket.restarts) == (200, 2)
            assert server.host.steps_run["core"] <= 102

    @pytest.mark.parametrize("trouble", ["slow", "broken"])
    def test_the_shrunk_mesh_serves_on_until_a_returning_host_has_loaded(self, trouble):
        with Simulation("elastic", hosts=2) as server:
            server.link.disconnect()
            server.wait_until(lambda: server.meshes == SHRUNK)
            launches = server.host.launches[0]
            server.host.load_s = 100 if trouble == "slow" else LOAD_S
            server.host.unloadable = {3} if trouble == "broken" else set()
            server.link.connect()
            server.wait(50)
            assert (server.status, server.ask(), server.host.launches[0]) == ("degraded", 200, launches)
            server.call(server.link.disconnect)
            server.host.load_s, server.host.unloadable = LOAD_S, set()
            server.link.connect()
            server.wait_until(lambda: server.meshes == WHOLE, 3 * LOAD_S)

    def test_a_request_outlives_a_device_that_raises_until_it_is_left_out(self):
        with Simulation("rows") as server:
            ticket = server.submit(steps=30, saves="inline", stream=True)
            server.wait(1)
            server.host.broken[2] = "raise"
            assert (server.outcome(ticket), server.meshes["core"]) == (200, [(0, 1, 3)])

    def test_without_the_key_the_server_waits_for_the_host(self):
        with Simulation("joined", hosts=2, startup_timeout_s=60) as server:
            server.link.disconnect()
            server.wait(30)
            assert (server.status, server.submit().status) == ("recovering", 503)
            server.wait_until(lambda: server.status == "failed", 40)

    def test_a_host_may_stay_away_and_come_and_go_for_ever(self):
        with Simulation("elastic", hosts=2, startup_timeout_s=10, max_restarts=1) as server:
            for _ in range(4):
                server.link.disconnect()
                server.wait(20)
                assert (server.status, server.ask()) == ("degraded", 200)
                server.link.connect()
                server.wait_until(lambda: server.status == "healthy", 3 * LOAD_S)

    def test_a_dead_device_is_tried_apart_and_taken_back_when_it_works(self):
        with Simulation("elastic") as server:
            ticket = server.submit(steps=20, saves="inline", stream=True)
            server.wait(1)
            server.host.unloadable.add(2)
            server.host.kill(2)
            assert (server.outcome(ticket), server.meshes) == (200, {"core": [(0, 1)], "tail": [(3,)]})
            launches = server.host.launches.copy()
            server.wait(SLOW_RETRY_S[0] + 10)
            assert server.host.launches - launches == {2: 1}
            assert (server.status, "rank 2 raised" in server.conductor.health().reason) == ("degraded", True)
            server.host.unloadable.clear()
            server.wait_until(lambda: server.status == "healthy")
            assert (server.meshes, server.ask()) == (WHOLE, 200)

    def test_a_device_that_fails_only_in_requests_is_left_out_again_after_the_canary(self):
        with Simulation("rows") as server:
            server.host.broken[2] = "exit"
            while server.loop.now < 5 * SLOW_RETRY_S[0]:
                assert server.ask(f"at {server.loop.now}", steps=10, saves="inline") == 200
            server.wait_until(lambda: server.status == "degraded")
            assert server.meshes["core"] == [(0, 1, 3)]
            assert server.host.launches[0] <= 10

    def test_a_changed_checkpoint_is_not_taken_for_a_dead_device(self):
        with Simulation("rows") as server:
            server.host.unloadable, server.host.load_error = {1}, "CheckpointChanged"
            server.host.kill(1)
            server.wait_until(lambda: server.status == "failed")
            assert (server.restarts, "checkpoint's files" in server.conductor.failure.reason) == (1, True)

    def test_the_server_fails_below_min_sp_size(self):
        with Simulation("rows", max_restarts=1) as server:
            for rank, left in (1, (0, 2, 3)), (2, (0, 3)):
                server.host.unloadable.add(rank)
                server.host.kill(rank)
                server.wait_until(lambda left=left: server.meshes["core"] == [left])
            server.host.unloadable.add(3)
            server.host.kill(3)
            server.wait_until(lambda: server.status == "failed")


class TestAnEdit:
    def test_of_limits_restarts_nothing(self):
        with Simulation("two", max_concurrent_requests=1, max_queued_requests=0) as server:
            first = server.submit(steps=50)
            assert server.submit().status == 429
            server.edit(max_concurrent_requests=2)
            assert (server.ask(), first.is_finished, server.restarts) == (200, False, 0)
            assert server.edit_status.state == "applied"

    def test_replaces_one_domain_at_a_time_and_carries_streams_over(self):
        with Simulation("two") as server:
            streams = [server.submit(str(n), steps=100, saves="inline", stream=True) for n in range(2)]
            server.edit("four")
            seen = set()
            server.wait_until(lambda: seen.add(server.status) or server.edit_status.state == "applied", 10)
            assert (seen, len(server.meshes["core"])) == ({"healthy", "degraded"}, 4)
            assert [server.outcome(each) for each in streams] == [200, 200]
            assert server.host.steps_run["core"] == 200
            assert server.host.trimmed_at == [{1}]  # the old shards are freed only once all is well

    def test_leaves_a_domain_that_it_does_not_change(self):
        with Simulation("one") as server:
            server.edit("two")
            server.wait_until(lambda: len(server.meshes["core"]) == 2)
            server.edit("one")
            server.wait_until(lambda: set(server.host.living) == {0, 1})
            assert (server.status, server.host.launches[0]) == ("healthy", 1)

    def test_lets_a_flow_with_no_snapshot_finish_and_queues_new_requests(self):
        with Simulation("joined") as server:
            stream = server.submit(steps=30, stream=True)
            server.wait(2 * STEP_S)
            server.edit("elastic")
            server.wait(1)
            assert server.status == "recovering"
            later = server.submit("later")
            assert (server.outcome(stream), stream.restarts, server.outcome(later)) == (200, 0, 200)
            assert server.meshes == WHOLE

    def test_does_not_wait_for_such_a_flow_past_the_drain_timeout(self):
        with Simulation("joined", drain_timeout_s=2) as server:
            ticket = server.submit(steps=100)
            server.edit("elastic")
            server.wait_until(lambda: server.meshes == WHOLE, 5)
            assert (server.outcome(ticket), ticket.restarts) == (200, 1)

    @pytest.mark.parametrize("max_restarts", [0, 3])
    def test_whose_mesh_fails_is_rolled_back_whole(self, max_restarts):
        with Simulation("two", max_restarts=max_restarts) as server:
            before, stream = server.meshes, server.submit(steps=100, saves="inline", stream=True)
            server.host.unloadable = {4}
            server.edit("tail_apart", max_queued_requests=1)
            server.wait_until(lambda: server.edit_status.state == "rejected" and server.status == "healthy")
            assert "rank 4 raised MemoryError while loading" in server.edit_status.error
            assert (server.outcome(stream), server.meshes) == (200, before)
            assert server.conductor.config.max_queued_requests == 64

    @pytest.mark.parametrize(("max_restarts", "kills"), [(0, 1), (3, 2)])
    def test_whose_mesh_is_killed_while_it_loads_is_rolled_back(self, max_restarts, kills):
        with Simulation("one", max_restarts=max_restarts) as server:
            server.edit("two")
            for _ in range(kills):
                server.wait_until(lambda: 3 in server.host.living)
                server.host.kill(3)
            server.wait_until(lambda: server.edit_status.state == "rejected", 1)
            assert (server.ask(), server.host.launches[0]) == (200, 1)

    def test_that_needs_an_absent_host_leaves_the_old_mesh_its_restarts(self):
        with Simulation("elastic", hosts=2) as server:
            server.link.disconnect()
            server.wait_until(lambda: server.meshes == SHRUNK)
            server.edit("joined")
            server.call(server.host.kill, 0)
            server.wait_until(lambda: server.meshes == SHRUNK, 2 * LOAD_S)
            server.link.connect()
            server.wait_until(lambda: server.edit_status.state == "applied", 3 * LOAD_S)

    @pytest.mark.parametrize(
        ("fields", "words"),
        [
            ({"dtype": "float16", "max_seq_len": 1}, "dtype: this cannot change while serving"),
            ({"layout": "one"}, "from 4 to 2 ranks would move ranks between hosts"),
        ],
    )
    def test_that_cannot_be_applied_changes_nothing(self, fields, words):
        with Simulation("two", hosts=2) as server:
            server.edit(**fields)
            assert (server.edit_status.state, words in server.edit_status.error) == ("rejected", True)
            assert (server.conductor.config.max_seq_len, server.restarts, server.ask()) == (8192, 0, 200)

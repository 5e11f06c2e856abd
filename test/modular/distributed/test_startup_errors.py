"""An error, never silence: who is missing, who differs, and whose store has frozen."""

import contextlib
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mstar.distributed import new_groups, new_member_group
from mstar.distributed.startup import group_startup
from mstar.distributed.startup.rendezvous import host_store, open_store, store_holder
from mstar.distributed.startup.store_barrier import StoreBarrier
from mstar.distributed.startup.watchdog import Watchdog
from test.support.groups import (
    assert_groups_work,
    default_group,
    die,
    failure_of,
    freeze,
    init_default_group,
    side_by_side,
    view_of,
)
from test.support.meshes import mesh, overlapping
from test.support.ranks import run_ranks

TIMEOUT_S = 5
AT_MOST_S = 4 * TIMEOUT_S  # generous, for a loaded machine
SHORT = {"dist_timeout_s": TIMEOUT_S}


def stay_away(rank, url, absent):
    return rank not in absent and failure_of(lambda: view_of(mesh(2, 2, **SHORT), rank).init_dist(url, "cpu"))


def stop_at(rank, url, culprit, progress, stop, strategy="two_pass"):
    def on_progress(*now):
        if now == progress:
            with contextlib.suppress(RuntimeError):
                dist.barrier()  # so that no rank is still inside an earlier step
            if rank == culprit:
                stop()

    view = view_of(mesh(2, 2, group_strategy=strategy, **SHORT), rank)
    return failure_of(lambda: view.init_dist(url, "cpu", on_progress=on_progress))


def stop_after_the_barrier(rank, url, call, stop):
    if rank == 2:
        real = getattr(dist, call)
        setattr(
            dist,
            call,
            lambda *args, **options: (real if isinstance(args[0], list) and args[0] == [2] else stop)(
                *args, **options
            ),
        )
    return failure_of(lambda: view_of(mesh(2, 2, **SHORT), rank).init_dist(url, "cpu"))


def block_inside_one_call(rank, url):
    if rank in (0, 1):
        dist.new_group = lambda *_, **__: threading.Event().wait(60)  # as a split does, whatever the timeout
    return stay_away(rank, url, [])


def freeze_before_the_others_connect(rank, url):
    if rank == 0:
        StoreBarrier.wait_and_compare = freeze
    return stay_away(rank, url, [])


def stay_away_from_an_adopted_group(rank, url):
    init_default_group(rank, 4, url)
    return stay_away(rank, url, [1])


def leave_out_a_member(rank, url):
    init_default_group(rank, 4, url)
    return rank in (1, 3) and failure_of(lambda: new_member_group([1, 2, 3], TIMEOUT_S))


def leave_out_a_caller(rank, url):
    init_default_group(rank, 3, url)
    return rank != 2 and failure_of(lambda: new_groups([(0, 1)], TIMEOUT_S))


def use_conflicting_orders(rank, url):
    init_default_group(rank, 3, url)
    return failure_of(lambda: new_member_group([rank, (rank + 1) % 3], TIMEOUT_S))


def freeze_the_programs_store(rank, url):
    init_default_group(rank, 3, url)
    dist.barrier()
    return freeze() if rank == 0 else failure_of(lambda: new_member_group([1, 2], TIMEOUT_S))


@pytest.fixture(scope="module")
def failures():
    but = {rank: [other for other in range(4) if other != rank] for rank in range(4)}
    return side_by_side(
        {
            "rendezvous": (4, [0, 2], stay_away, [1, 3]),
            "no store": (4, but[0], stay_away, [0]),
            "twin": (4, but[2], stop_at, 2, ("cpu_groups", 1), freeze),
            "device group": (4, but[3], stop_at, 3, ("device_groups", 7), freeze),
            "mixed group": (4, but[1], stop_at, 1, ("device_groups", 0), die, "mixed"),
            "verification": (4, but[1], stop_at, 1, ("verifying", 8), freeze),
            "inside the default group": (4, but[2], stop_after_the_barrier, "init_process_group", freeze),
            "inside a twin": (4, but[2], stop_after_the_barrier, "new_group", die),
            "inside the verification": (4, but[2], stop_after_the_barrier, "all_reduce", freeze),
            "adopted": (4, but[1], stay_away_from_an_adopted_group),
            "new_member_group": (4, [1, 3], leave_out_a_member),
            "new_groups": (3, [0, 1], leave_out_a_caller),
            "blocked": (4, None, block_inside_one_call),
            "orders": (3, None, use_conflicting_orders),
            "store frozen at once": (4, but[0], freeze_before_the_others_connect),
            "store frozen later": (4, but[0], stop_at, 0, ("cpu_groups", 0), freeze),
            "store dead": (4, but[0], stop_at, 0, ("device_groups", 4), die),
            "program's store frozen": (3, [1, 2], freeze_the_programs_store),
        }
    )


ABSENCES = [
    ("rendezvous", [1, 3], "rank 1 and rank 3 did not reach the rendezvous within 5 s; rank 0 and rank 2"),
    ("no store", [0], "rank 0 did not reach the rendezvous within 5 s"),
    ("twin", [2], "rank 2 did not reach the twin of (0, 2) within 5 s; rank 0 waited there"),
    ("device group", [3], "rank 3 did not reach the device group of (2, 3) within 5 s"),
    ("mixed group", [1], "rank 1 did not reach the mixed group of (0, 1) within 5 s"),
    ("verification", [1], "rank 1 did not reach the verification of the groups within 5 s"),
    ("inside the default group", [2], "rank 2 did not finish the default group within 5 s"),
    ("inside a twin", [2], "rank 2 did not finish the twin of (0, 2) within 5 s"),
    ("inside the verification", [2], "rank 2 did not finish the verification of the groups"),
    ("adopted", [1], "rank 1 did not reach the rendezvous"),
    ("new_member_group", [2], "rank 2 did not reach the group (1, 2, 3) within 5 s"),
    ("new_groups", [2], "rank 2 did not reach new_groups"),
]


@pytest.mark.parametrize(("case", "missing", "words"), ABSENCES, ids=[case for case, *_ in ABSENCES])
def test_every_waiting_rank_names_the_missing_one(failures, case, missing, words):
    results = failures[case].result()
    assert len({failure.message for failure in results}) == 1
    for failure in results:
        assert failure.missing_ranks == missing
        assert words in failure.message
        assert failure.seconds < AT_MOST_S


class ImpatientStore:
    """Adds up the waits that it is asked for, and sits out none."""

    def __init__(self):
        self.waited_s, self._store = 0.0, dist.HashStore()

    def __getattr__(self, name):
        return getattr(self._store, name)

    def wait(self, keys, timeout):
        if not self._store.check(keys):
            self.waited_s += timeout.total_seconds()
            raise RuntimeError("timed out")


def test_the_error_about_an_absent_rank_comes_within_the_timeout():
    store = ImpatientStore()
    barrier = StoreBarrier(store, 0, 2, 600, Watchdog(600))
    assert failure_of(lambda: barrier.wait("key", "the barrier")).missing_ranks == [1]
    assert 599 < store.waited_s < 600


def test_a_rank_that_missed_a_barrier_hears_why_or_joins_the_next_try():
    store = ImpatientStore()
    first, retrying, late = (StoreBarrier(store, rank, 3, 600, Watchdog(600)) for rank in range(3))
    missed = failure_of(lambda: first.wait(first.next_key("topic"), "the barrier"))
    assert failure_of(lambda: late.wait(late.next_key("topic"), "the barrier")).message == missed.message
    second_try = first.next_key("topic")
    first.wait(second_try, "the barrier", [0])
    assert retrying.next_key("topic") == late.next_key("topic") == second_try


def test_a_call_that_ignores_its_timeout_raises_and_its_members_are_named(failures):
    results = failures["blocked"].result()
    for failure in results[:2]:
        assert "the twin of (0, 1) did not finish within 5 s" in failure.message
    for failure in results[2:]:
        assert failure.missing_ranks == [0, 1]
        assert "rank 0 and rank 1 are still inside the twin of (0, 1)" in failure.message


def test_conflicting_orders_are_told_apart_from_an_absence(failures):
    for failure in failures["orders"].result():
        assert "conflicting orders" in failure.message
        assert "rank 0 waited at the group (0, 1) for rank 1" in failure.message
        assert "rank 2 waited at the group (0, 2) for rank 0" in failure.message


@pytest.mark.parametrize("case", ["store frozen at once", "store frozen later", "store dead"])
def test_a_lost_store_names_the_rank_that_holds_it(failures, case):
    for failure in failures[case].result():
        assert failure.missing_ranks == [0]
        assert "store" in failure.message
        assert failure.seconds < AT_MOST_S


def test_a_frozen_store_of_the_program_raises_too(failures):
    for failure in failures["program's store frozen"].result():
        assert "the store stopped answering" in failure.message


def differ(rank, url, field):
    odd = {
        "plan": mesh(4, 1),
        "node_groups": mesh(2, 2, [3, 2, 1, 0]),
        "world_size": mesh(2, 2, range(8)),
        "group_strategy": mesh(2, 2, group_strategy="mixed"),
        "shared_memory": mesh(2, 2, shared_memory=False),
    }
    with pytest.MonkeyPatch.context() as patch:
        if rank == 3 and field.endswith("version"):
            patch.setattr(torch if field == "torch version" else group_startup, "__version__", "0.0.1")
        view = view_of(odd.get(field, mesh(2, 2)) if rank == 3 else mesh(2, 2), rank)
        failure = failure_of(lambda: view.init_dist(url, "cpu"))
    assert not dist.is_initialized()
    return failure


@pytest.mark.parametrize(
    "field",
    [
        "plan",
        "node_groups",
        "world_size",
        "group_strategy",
        "shared_memory",
        "torch version",
        "mstar version",
    ],
)
def test_a_difference_is_named_on_every_rank_before_any_group(pool, url, field):
    for failure in pool.run(4, differ, url, field):
        difference = failure.message.partition(f"in {field} (")[2]
        assert " on rank 0, rank 1 and rank 2; " in difference
        assert " on rank 3)" in difference
        assert failure.missing_ranks == []
        assert failure.seconds < 30  # half the timeout


def pass_different_groups(rank, url):
    with default_group(rank, 3, url):
        return failure_of(lambda: new_groups([(0, 1), (1, 2)] if rank else [(0, 1)])).message


def test_new_groups_compares_the_lists(pool, url):
    expected = "the ranks differ in groups ([(0, 1)] on rank 0; [(0, 1), (1, 2)] on rank 1 and rank 2)"
    assert pool.run(3, pass_different_groups, url) == [expected] * 3


def fail_once(rank, url):
    view, real = view_of(overlapping([(0, 1)]), rank), dist.init_process_group
    wait_for = StoreBarrier._wait_for

    def refuse(*args, **options):
        dist.init_process_group = real
        if rank == 0:  # only this rank gets as far as counting the group
            real("gloo", **{**options, "store": dist.HashStore(), "timeout": timedelta(milliseconds=10)})
        else:  # this one is slow to read the outcome, and rank 0 must keep the store for it
            StoreBarrier._wait_for = lambda *args: wait_for(*args) and not time.sleep(0.2)
        raise RuntimeError("no route")

    dist.init_process_group = refuse
    failure = failure_of(lambda: view.init_dist(url, "cpu"))
    view.destroy()
    view.init_dist(url, "cpu")
    assert_groups_work(view)
    return failure


def test_a_failed_start_can_be_tried_again(url):
    for failure in run_ranks(2, fail_once, url):
        assert "the default group failed on rank" in failure.message


def test_a_tcp_address_may_be_that_of_torchruns_own_store(monkeypatch):
    agent = host_store("127.0.0.1", 0, 5)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("MASTER_PORT", str(agent.port))
    open_store(f"tcp://127.0.0.1:{agent.port}", 0, 5, 5).set("key", "value")
    assert agent.check(["attempt-0/key"])
    assert store_holder(f"tcp://127.0.0.1:{agent.port - 1}") == 0

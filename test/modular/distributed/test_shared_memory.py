"""When shared memory is used, and what becomes of it when things go wrong."""

import ctypes
import json
import logging
import logging.handlers
import os
import resource
import time
from pathlib import Path

import pytest
import torch

from mstar.distributed import CollectiveError
from mstar.distributed.backends.shm import Segment, segment
from test.support.groups import (
    die,
    failure_of,
    freeze,
    needs_dev_shm,
    running,
    side_by_side,
    view_of,
    wait_until,
)
from test.support.meshes import mesh
from test.support.ranks import RankPool, run_ranks

pytestmark = needs_dev_shm

TIMEOUT_S = 4
KEPT = []
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000


def transports_chosen(rank, url, hindrance):
    """Which of this rank's groups use shared memory, and the warnings that it logged."""
    hindrance(rank)
    warnings = logging.handlers.BufferingHandler(100)
    logging.getLogger("mstar").addHandler(warnings)
    with running(mesh(2, 2), rank, url) as view:
        for group in (view.node_to_tp_group["dit"], view.node_to_sp_group["dit"]):
            assert group.all_reduce(torch.ones(600_000)).eq(2).all()
        chosen = [ranks for ranks, transport in view.transports.items() if transport.uses_shared_memory]
        assert len(set(segments_of("self"))) == len(chosen)
    return chosen, [record.getMessage() for record in warnings.buffer]


def segments_of(pid):
    """The files in /dev/shm that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [line.split(maxsplit=5)[5] for line in lines if "/dev/shm/" in line]


def on_two_hosts(rank):
    segment._process_space = lambda: f"host {rank // 2}"


def test_only_groups_within_one_host_share_memory(url):
    found = run_ranks(4, transports_chosen, url, on_two_hosts)
    assert found == [([(0, 1)], [])] * 2 + [([(2, 3)], [])] * 2


def with_a_small_file_limit(rank):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))  # pages run out although statvfs shows room


def in_a_container(rank, size="64m"):
    """Give this process a /dev/shm of its own. Returns whether the kernel allows that."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    if libc.unshare(CLONE_NEWUSER | CLONE_NEWNS):
        return False
    try:
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    except OSError:
        return False
    return not libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, f"size={size}".encode())


def with_rank_3_in_a_container(rank):
    assert rank != 3 or in_a_container(rank, "1g")


@pytest.fixture(scope="module")
def containers():
    if not run_ranks(1, in_a_container)[0]:
        pytest.skip("this kernel gives no user namespaces")


def assert_one_notice(found):
    assert [chosen for chosen, _ in found] == [[]] * 4
    (notice,) = (message for _, messages in found for message in messages)
    assert "fall back to gloo" in notice
    assert "--shm-size" in notice


def test_64_mb_of_dev_shm_fall_back_to_gloo_with_one_notice(url, containers):
    assert_one_notice(run_ranks(4, transports_chosen, url, in_a_container))


def test_pages_that_cannot_be_reserved_fall_back_to_gloo(url):
    assert_one_notice(run_ranks(4, transports_chosen, url, with_a_small_file_limit))


def test_a_member_in_another_namespace_takes_its_groups_to_gloo(url, containers):
    found = run_ranks(4, transports_chosen, url, with_rank_3_in_a_container)
    assert [chosen for chosen, _ in found] == [[(0, 1), (0, 2)], [(0, 1)], [(0, 2)], []]


@pytest.mark.parametrize("field", ["space", "identity", "token"])
def test_a_look_alike_segment_is_not_attached(field):
    made = Segment.create(4096)
    address = dict(zip(["space", "path", "identity", "token"], json.loads(made.address), strict=True))
    Segment.attach(made.address, 1).close()
    with pytest.raises(OSError, match="another host"):
        Segment.attach(json.dumps(list({**address, field: "other"}.values())), 1)
    made.close()


def start_and_keep(rank, url, config):
    """The groups outlive the case, as those of a rank that is busy with something else do."""
    KEPT.append(view_of(config, rank))
    KEPT[-1].init_dist(url, "cpu")
    return KEPT[-1]


def start_and_stay(rank, url):
    start_and_keep(rank, url, mesh(2, 1))


def test_a_segment_has_no_name_that_sigkill_could_leave_behind(url):
    with RankPool() as pool:
        pool.run(2, start_and_stay, url)
        first, second = (segments_of(process.pid) for process in pool.processes)
    assert first == second
    assert first[0].startswith("/dev/shm/#")  # how the kernel shows a file that was made without a name
    assert first[0].endswith("(deleted)")


def lose_rank_2(rank, url, how):
    view = start_and_keep(
        rank, url, mesh(3, 1, dist_timeout_s=TIMEOUT_S if how in ("late", "frozen") else 60)
    )
    group = view.node_to_tp_group["dit"]
    if rank == 2:
        return {"late": lambda: None, "frozen": freeze, "dead": die, "destroyed": view.destroy}[how]()
    cpu_before = time.thread_time()
    failure = failure_of(lambda: group.all_reduce(torch.ones(4)), CollectiveError)
    cpu_s = time.thread_time() - cpu_before
    return failure, cpu_s, failure_of(group.barrier, CollectiveError)


def lose_rank_2_on_gloo(rank, url):
    view = start_and_keep(rank, url, mesh(3, 1, dist_timeout_s=TIMEOUT_S, shared_memory=False))
    group = view.node_to_tp_group["dit"]
    failure = rank != 2 and failure_of(lambda: group.all_reduce(torch.ones(4)), CollectiveError)
    return failure, view.transports[0, 1, 2].collectives_entered


@pytest.fixture(scope="module")
def losses():
    cases = {how: (3, [0, 1], lose_rank_2, how) for how in ("late", "frozen", "dead", "destroyed")}
    return side_by_side({**cases, "gloo": (3, None, lose_rank_2_on_gloo)})


@pytest.mark.parametrize("how", ["late", "frozen"])
def test_a_late_peer_is_named_at_the_timeout_and_waiting_costs_no_cpu(losses, how):
    for failure, cpu_s, next_failure in losses[how].result():
        assert (
            failure.message == "a collective of the group (0, 1, 2) failed: rank 2 did not join it within 4 s"
        )
        assert TIMEOUT_S <= failure.seconds < 4 * TIMEOUT_S
        assert cpu_s < 0.1
        assert "out of step since rank 2" in next_failure.message


@pytest.mark.parametrize("how", ["dead", "destroyed"])
def test_a_peer_that_has_gone_is_named_long_before_the_timeout(losses, how):
    for failure, _, _ in losses[how].result():
        assert failure.message.endswith("failed: rank 2 died or left the group")
        assert failure.seconds < 30


def test_on_gloo_the_count_of_collectives_shows_the_late_peer(losses):
    results = losses["gloo"].result()
    assert [entered for _, entered in results] == [1, 1, 0]
    assert all("a collective of the group (0, 1, 2) failed" in failure.message for failure, _ in results[:2])


def keep_a_peer_asleep(rank, url):
    with running(mesh(2, 1), rank, url) as view:
        group = view.node_to_tp_group["dit"]
        sleeper = Path(f"/proc/{int(group.broadcast(torch.tensor(os.getpid())))}/stat")
        if rank == 1:
            wait_until(lambda: sleeper.read_text().rpartition(")")[2].split()[0] == "S", "rank 0 asleep")
        return group.all_reduce(torch.ones(1)).item()


def test_a_sleeper_wakes(pool, url):
    assert pool.run(2, keep_a_peer_asleep, url) == [2, 2]


MISMATCHES = {
    "length": lambda group: group.all_reduce(torch.ones(2 + group.rank)),
    "chunks": lambda group: group.all_reduce(torch.ones(2**19 << group.rank)),
    "dtype": lambda group: group.all_reduce(torch.ones(2, dtype=[torch.int32, torch.float32][group.rank])),
    "collective": lambda group: [group.all_gather, group.all_reduce][group.rank](torch.ones(2)),
    "source": lambda group: group.broadcast(torch.ones(2), group.rank),
    "other dim": lambda group: group.all_gather(torch.ones(2, 2 + group.rank), 0),
    "sizes": lambda group: group.all_gather(torch.ones(2), 0, [[2, 3], [3, 2]][group.rank]),
    "large sizes": lambda group: group.all_gather(torch.ones(2**19), 0, [[2**19, 3], [3, 2**19]][group.rank]),
}


def call_differently(rank, url, mismatch):
    with running(mesh(2, 1), rank, url) as view:
        return failure_of(lambda: MISMATCHES[mismatch](view.node_to_tp_group["dit"]), CollectiveError).message


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_members_that_call_differently_get_an_error_and_not_garbage(pool, url, mismatch):
    for rank, message in enumerate(pool.run(2, call_differently, url, mismatch)):
        assert f"failed: rank {1 - rank} " in message

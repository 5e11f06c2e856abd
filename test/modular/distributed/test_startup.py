"""`init_dist` on real gloo processes."""

import os
import random
import socket
from urllib.parse import urlparse

import psutil
import pytest
import torch
import torch.distributed as dist

from mstar.config import ConfigError
from mstar.distributed import GroupStartupError
from mstar.distributed.startup.rendezvous import connect_store, host_store
from test.support.groups import (
    assert_groups_work,
    failure_of,
    holdings,
    members_of,
    running,
    view_of,
    wait_until,
)
from test.support.meshes import mesh, overlapping, random_deployment
from test.support.ranks import run_ranks


def report_groups(rank, url, config):
    """For each node, who answers on the device and the CPU handle of its TP and its SP group."""
    with running(config, rank, url) as view:
        assert_groups_work(view)
        found = {}
        for node in sorted(view.node_to_tp_group):
            for axis, groups in (("tp", view.node_to_tp_group), ("sp", view.node_to_sp_group)):
                group = groups[node]
                if group.world_size == 1:
                    assert group.device_group is group.cpu_group is None
                    continue
                assert (group.device_group is group.cpu_group) == (config.group_strategy == "mixed")
                assert (
                    group.all_reduce(torch.tensor([rank + 1.0]))
                    == sum(group.group_members) + group.world_size
                )
                assert group.all_gather(torch.tensor([rank])).tolist() == group.group_members
                found[node, axis] = members_of(group.device_group), members_of(group.cpu_group)
        return found


@pytest.mark.parametrize("strategy", ["two_pass", "mixed"])
@pytest.mark.parametrize(("tp", "sp"), [(2, 2), (2, 1), (1, 2), (4, 1), (2, 4), (4, 2)])
def test_a_mesh_starts_with_the_right_members_in_each_group(pool, url, tp, sp, strategy):
    for rank, found in enumerate(
        pool.run(tp * sp, report_groups, url, mesh(tp, sp, group_strategy=strategy))
    ):
        row = tuple(other for other in range(tp * sp) if other // tp == rank // tp)
        column = tuple(other for other in range(tp * sp) if other % tp == rank % tp)
        axes = {"tp": row, "sp": column}
        assert found == {("dit", axis): (ranks, ranks) for axis, ranks in axes.items() if len(ranks) > 1}


@pytest.mark.parametrize("strategy", ["two_pass", "mixed"])
@pytest.mark.parametrize(
    "groups",
    [[(0, 1), (0, 1, 2, 3)], [(0, 1, 2), (0, 3), (1, 2, 3)], [(1, 3)]],
    ids=["nested", "triangle", "ranks in no group"],
)
def test_overlapping_groups_start(pool, url, groups, strategy):
    for rank, found in enumerate(
        pool.run(4, report_groups, url, overlapping(groups, group_strategy=strategy))
    ):
        assert found == {
            (f"node{at}", "tp"): (group, group) for at, group in enumerate(groups) if rank in group
        }


@pytest.mark.parametrize("seed", range(12))
def test_random_layouts_start(pool, url, seed):
    config = random_deployment(random.Random(seed), 7, group_strategy="mixed" if seed % 4 == 0 else "auto")
    assert any(pool.run(config.world_size, report_groups, url, config))


def test_equal_tuples_share_one_process_group():
    view = view_of(overlapping([(0, 1), (1, 0)]), 0)
    assert list(view.transports) == view.world_parallel_groups == [(0, 1)]
    assert [view.node_to_tp_group[node].rank for node in ("node0", "node1")] == [0, 1]


def test_no_parallel_group_needs_no_process_group():
    view = view_of(mesh(1, 1, [0, 1]), 1)
    view.init_dist("tcp://127.0.0.1:1", "cpu")
    view.barrier_all()
    assert not dist.is_initialized()
    with pytest.raises(RuntimeError, match="call destroy first"):
        view.init_dist(device="cpu")
    view.destroy()


def test_groups_refuse_work_before_init_dist():
    view = view_of(mesh(2, 1), 0)
    for call in (view.barrier_all, view.node_to_tp_group["dit"].barrier):
        with pytest.raises(RuntimeError, match="call init_dist first"):
            call()


@pytest.mark.parametrize(
    "init_method", ["127.0.0.1:29500", "tcp://127.0.0.1", "http://127.0.0.1:1", "env://"]
)
def test_a_bad_init_method_is_refused(init_method, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(ValueError, match="init_method"):
        view_of(mesh(2, 1), 0).init_dist(init_method, "cpu")


def test_an_unknown_device_is_refused():
    with pytest.raises(ConfigError, match="meta is not one of cpu, cuda, xpu"):
        view_of(mesh(2, 1), 0).init_dist(device="meta")


def start_from_environment(rank, url):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(urlparse(url).port))
    with running(mesh(2, 2), rank, "env://") as view:
        assert_groups_work(view)
        return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def test_env_works_and_nothing_listens_beyond_loopback(pool, url):
    assert pool.run(4, start_from_environment, url) == [{"127.0.0.1"}] * 4


def start_on_a_given_store(rank, port):
    phases = []
    store = connect_store("127.0.0.1", port, 60, 60)
    with running(mesh(2, 2), rank, "", store=store, on_progress=lambda *at: phases.append(at)) as view:
        assert all(transport.creation_seconds > 0 for transport in view.transports.values())
    return phases


def test_a_given_store_serves_several_starts_and_progress_is_reported(pool):
    store = host_store("127.0.0.1", 0, 60)
    twins, devices = (
        [(phase, at + step) for step in range(4)] for phase, at in (("cpu_groups", 0), ("device_groups", 4))
    )
    for _ in range(2):
        phases = pool.run(4, start_on_a_given_store, store.port)
        assert phases == [[("rendezvous", 0), *twins, *devices, ("verifying", 8)]] * 4


def cycle(rank, url):
    view, before = view_of(mesh(2, 2), rank), None
    for _ in range(6):
        view.init_dist(url, "cpu")
        assert_groups_work(view)
        assert view.node_to_sp_group["dit"].all_reduce(torch.ones(1)) == 2
        view.barrier_all()
        view.destroy()
        assert not dist.is_initialized()
        before = before or holdings()  # torch keeps a little from its first start
    wait_until(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)), "no leak")
    return holdings()


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_init_and_destroy_cycles_leak_nothing(url, tmp_path, scheme):
    for threads, _, mappings in run_ranks(4, cycle, url if scheme == "tcp" else f"file://{tmp_path}/store"):
        assert threads <= 2
        assert mappings == 0


def hold_one_group(rank, url, groups):
    with running(overlapping(groups, 6), rank, url) as view:
        view.barrier_all()
        return holdings()


def test_stand_ins_leave_no_threads_or_sockets(pool, url):
    many = [(0, 1), (2, 3), (2, 4), (2, 5), (3, 4), (3, 5), (4, 5)]
    without, with_six = (pool.run(6, hold_one_group, url, groups)[1] for groups in ([(0, 1)], many))
    assert with_six[0] <= without[0] + 1  # a thread that has been joined can linger in /proc
    assert with_six[1:] == without[1:]


def start_with_a_wrong_twin(rank, url):
    view = view_of(overlapping([(0, 1), (2, 3)]), rank)

    def swap(phase, _):
        if phase == "verifying":
            wrong = [dist.new_group([0, 3]), dist.new_group([2, 1])][rank in (1, 2)]
            next(iter(view.transports.values())).torch_backend.cpu_group = wrong

    return failure_of(lambda: view.init_dist(url, "cpu", on_progress=swap)).message


def test_verification_finds_a_handle_with_the_wrong_members(url):
    messages = run_ranks(4, start_with_a_wrong_twin, url)
    assert messages[0] == "the group (0, 1) answered on cpu as the ranks (0, 3)"
    assert messages[2] == "the group (2, 3) answered on cpu as the ranks (2, 1)"


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(GroupStartupError, match=f"rank 0 cannot listen on 127.0.0.1:{port}"):
            view_of(mesh(2, 1), 0).init_dist(f"tcp://127.0.0.1:{port}", "cpu")

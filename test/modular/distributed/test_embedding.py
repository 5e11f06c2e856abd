"""Inside a program that has groups of its own."""

import importlib
import os
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from mstar.distributed import new_groups, new_member_group
from mstar.distributed.startup.rendezvous import host_store
from test.support.groups import (
    assert_groups_work,
    default_group,
    failure_of,
    holdings,
    init_default_group,
    members_of,
    running,
    view_of,
    wait_until,
)
from test.support.meshes import mesh
from test.support.ranks import run_ranks

ROOT = Path(__file__).parents[3]
RING = [(0, 1, 2, 3), (2, 3, 4, 5), (4, 5, 6, 0), (6, 1, 0, 2)]


def make_history(history):
    """Leave the counters of ranks 0 and 1 apart from those of ranks 2 and 3."""
    if "ordinary" in history:
        dist.new_group([0, 1])
    if "members-only" in history:
        dist.new_group([0, 1], use_local_synchronization=True)
    if "destroyed" in history:
        dist.destroy_process_group(dist.new_group([1, 2]))


def adopt(rank, url, history, strategy):
    with default_group(rank, 4, url):
        make_history(history)
        with running(mesh(2, 2, group_strategy=strategy), rank, "") as view:
            assert_groups_work(view)
            assert view.node_to_tp_group["dit"].all_reduce(torch.ones(1)) == 2
            assert members_of(dist.new_group([0, 1, 2, 3])) == (0, 1, 2, 3)
        later = dist.new_group([1, 2])
        assert rank in (0, 3) or members_of(later) == (1, 2)


@pytest.mark.parametrize("strategy", ["two_pass", "mixed"])
@pytest.mark.parametrize("history", ["ordinary", "members-only", "destroyed", "ordinary, members-only"])
def test_an_adopted_group_starts_on_unequal_counters_and_leaves_them_usable(pool, url, history, strategy):
    pool.run(4, adopt, url, history, strategy)


def use_stand_ins_alone(rank, url):
    init_default_group(rank, 4, url)
    make_history("members-only")
    dist.barrier()
    for ranks in ([0, 1], [0, 2]):
        timeout = timedelta(seconds=60 if ranks == [0, 1] else 0.5)
        try:
            dist.new_group(ranks if rank in ranks else [rank], timeout, use_local_synchronization=True)
        except RuntimeError:
            return ranks
    return None


def test_stand_ins_alone_hang_on_such_counters(url):
    assert run_ranks(4, use_stand_ins_alone, url) == [[0, 2], None, [0, 2], None]


def go_on_after_our_own_default_group(rank, url):
    with running(mesh(2, 2), rank, url):
        later = dist.new_group([0, 3])
        assert rank in (1, 2) or members_of(later) == (0, 3)


def test_the_next_ordinary_group_works_on_our_own_default_group(pool, url):
    pool.run(4, go_on_after_our_own_default_group, url)


def cycle(rank, url):
    with default_group(rank, 4, url):
        make_history("members-only")
        dist.barrier()
        before, groups = holdings(), len(distributed_c10d._world.pg_names)
        for _ in range(5):
            with running(mesh(2, 2), rank, "") as view:
                assert_groups_work(view)
                assert holdings() > before
        wait_until(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)), "no leak")
        assert len(distributed_c10d._world.pg_names) == groups


def test_cycles_on_an_adopted_group_leak_nothing(pool, url):
    pool.run(4, cycle, url)


def adopt_a_misfit(rank, url):
    with default_group(rank, 2, url), pytest.MonkeyPatch.context() as patch:
        size = failure_of(lambda: view_of(mesh(2, 2), rank).init_dist(device="cpu"))
        patch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
        return size.message, failure_of(lambda: view_of(mesh(2, 1), rank).init_dist(device="cpu")).message


def test_a_default_group_that_does_not_fit_is_refused(pool, url):
    assert pool.run(2, adopt_a_misfit, url)[1] == (
        "this process is rank 1 of 2 in the default group, but the config makes it rank 1 of 4",
        "init_dist was given cpu, but the default group runs on cuda:nccl",
    )


def assert_ordinary_collectives_work(group, ranks):
    rank = dist.get_rank()
    assert members_of(group) == tuple(sorted(ranks)) == tuple(dist.get_process_group_ranks(group))
    assert dist.get_rank(group) == sorted(ranks).index(rank)
    x = torch.tensor([rank])
    dist.broadcast(x, src=ranks[1], group=group)
    assert x == ranks[1]
    gathered = [torch.zeros(1, dtype=torch.int64) for _ in ranks]
    dist.all_gather(gathered, torch.tensor([rank]), group=group)
    assert torch.cat(gathered).tolist() == sorted(ranks)
    dist.barrier(group)


def make_the_ring_twice(rank, url):
    with default_group(rank, 7, url):
        made = [(new_member_group(ranks, 60), ranks) for ranks in RING * 2 if rank in ranks]
        assert len({group.group_name for group, _ in made}) == len(made)
        for group, ranks in made:
            assert_ordinary_collectives_work(group, ranks)
        if rank in RING[0]:  # a name must not come back after a destroy, or members would dial dead ports
            dist.destroy_process_group(made[0][0])
            assert_ordinary_collectives_work(new_member_group(RING[0], 60), RING[0])
        assert members_of(dist.new_group()) == tuple(range(7))


def test_members_alone_make_overlapping_groups_and_the_same_set_twice(pool, url):
    pool.run(7, make_the_ring_twice, url)


def make_groups_together(rank, url):
    with default_group(rank, 5, url):
        make_history("members-only")
        for _ in range(2):
            groups = new_groups([(3, 2, 1, 0), (0, 1), (1, 0), range(2, 4)], timeout_s=60)
            for ranks, group in groups.items():
                assert_ordinary_collectives_work(group, ranks)
        return list(groups)


def test_new_groups_gives_each_rank_its_own_tuples(pool, url):
    first, second = [(0, 1), (0, 1, 2, 3)], [(0, 1, 2, 3), (2, 3)]
    assert pool.run(5, make_groups_together, url) == [first, first, second, second, []]


def pass_bad_arguments(rank, url):
    with pytest.raises(RuntimeError, match="no default process group"):
        new_member_group([0])
    with default_group(rank, 2, url):
        for ranks in ([], [0, 0, 1], [0, 1, 2], [-1, 0, 1]):
            with pytest.raises(ValueError, match="distinct ranks from 0 to 1"):
                new_member_group(ranks)
        with pytest.raises(ValueError, match="only members call"):
            new_member_group([1 - rank])
        with pytest.raises(ValueError, match="timeout_s must be positive"):
            new_groups([(0, 1)], timeout_s=0)


def test_bad_arguments_are_refused_before_any_wait(pool, url):
    pool.run(2, pass_bad_arguments, url)


def lose_a_private_name(rank, url, change):
    with default_group(rank, 2, url), pytest.MonkeyPatch.context() as patch:
        if change == "signature":
            patch.setattr(distributed_c10d, "_new_process_group_helper", lambda only: None)
        else:
            patch.delattr(distributed_c10d, change)
        return failure_of(lambda: new_member_group([0, 1], 60)).message


@pytest.mark.parametrize("change", ["_new_process_group_helper", "_get_default_store", "signature"])
def test_the_error_says_when_torch_has_moved_a_private_name(pool, url, change):
    for message in pool.run(2, lose_a_private_name, url, change):
        assert (
            f"torch {torch.__version__} has moved or changed the private name distributed_c10d._" in message
        )


def imported_packages(rank):
    for name in [name for name in sys.modules if name.startswith("mstar")]:
        del sys.modules[name]
    importlib.import_module("mstar.distributed")
    return {name.split(".")[1] for name in sys.modules if name.startswith("mstar.")}


def test_the_package_imports_nothing_of_the_server():
    assert run_ranks(1, imported_packages) == [{"addresses", "config", "distributed", "mesh"}]


def be_torchrun(rank, script, output):
    from torch.distributed.run import main

    os.environ["PYTHONPATH"] = str(ROOT)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    # torchrun shares a store that its process already has. One of its own would listen on every interface.
    store = host_store("127.0.0.1", 0, 60)
    threading.Timer(150, os.kill, [os.getpid(), signal.SIGTERM]).start()  # which it passes on to the ranks
    address = ["--master-addr", "127.0.0.1", "--master-port", str(store.port)]
    main(["--nproc-per-node", "4", *address, str(script)])


# As it is and as it was released. While the two are the same, they run once.
EXAMPLES = {
    path.read_text(): path
    for path in (ROOT / "test/released/examples/embed_torchrun.py", ROOT / "examples/embed_torchrun.py")
}


@pytest.mark.parametrize("script", EXAMPLES.values())
def test_the_torchrun_example_runs(tmp_path, script):
    run_ranks(1, be_torchrun, script, tmp_path / "output", timeout_s=200)
    output = (tmp_path / "output").read_text()
    assert "rank 3: TP [2, 3] sums to 5, SP [1, 3] gathers [1, 3]" in output
    assert "rank 3: heard rank 1 on the group (1, 2, 3)" in output


def start_on_the_agents_store(rank, port, attempt):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        patch.setenv("MASTER_PORT", str(port))
        patch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
        patch.setenv("TORCHELASTIC_RESTART_COUNT", str(attempt))
        with running(mesh(2, 1), rank, "env://") as view:
            assert_groups_work(view)


def test_without_a_default_group_torchruns_store_is_used_across_restarts(pool):
    store = host_store("127.0.0.1", 0, 60)
    for attempt in range(2):
        pool.run(2, start_on_the_agents_store, store.port, attempt)

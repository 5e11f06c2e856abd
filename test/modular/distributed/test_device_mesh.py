"""DTensor on `view.device_mesh`, against what one device computes."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mstar.distributed import CollectiveError, GroupStartupError
from test.support.groups import default_group, die, members_of, running, view_of
from test.support.meshes import deployment, mesh
from test.support.ranks import preload

preload("torch.distributed.tensor.parallel")

NAMES = ("cfg", "sp", "tp")
WHOLE = torch.arange(35.0).view(5, 7)  # no axis divides it


def guided(tp, sp, ranks):
    return deployment([{"node_names": ["dit"], "ranks": ranks, "tp_size": tp, "sp_size": sp, "cfg_size": 2}])


MESHES = {
    "2x2": mesh(2, 2),
    "out of order": mesh(2, 2, [1, 0, 3, 2]),
    "out of order on gloo": mesh(2, 2, [3, 1, 2, 0], shared_memory=False),
    "an order that is not its own inverse": mesh(4, 1, [2, 0, 3, 1], group_strategy="mixed"),
    "guidance": guided(1, 2, [2, 3, 1, 0]),
}


def comms_of(view, node="dit"):
    return [getattr(view, f"node_to_{name}_group")[node] for name in NAMES]


def assert_shards_are_the_comm_groups(view, node="dit"):
    grid, comms = view.device_mesh(node), comms_of(view, node)
    assert isinstance(grid, DeviceMesh) and grid.mesh_dim_names == NAMES
    assert list(grid.shape) == [comm.world_size for comm in comms]
    assert list(grid.get_coordinate()) == [grid.get_local_rank(name) for name in NAMES]
    assert list(grid.get_coordinate()) == [comm.rank for comm in comms]
    for (name, comm), source in itertools.product(zip(NAMES, comms, strict=True), [0, None]):
        sharded = distribute_tensor(WHOLE, grid[name], [Shard(1)], src_data_rank=source)
        assert torch.equal(sharded.to_local(), WHOLE.chunk(comm.world_size, 1)[comm.rank])
        assert torch.equal((sharded * 2).full_tensor(), WHOLE * 2)
        assert torch.equal(comm.all_gather(sharded.to_local(), 1), WHOLE)


def assert_a_parallel_mlp_is_the_plain_one(tp):
    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(5, 6)
    parallel = parallelize_module(copy.deepcopy(plain), tp, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert parallel[0].weight.to_local().shape == (8 // tp.size(), 6)
    with torch.inference_mode():
        torch.testing.assert_close(parallel(x) + 0, plain(x))
    for model in plain, parallel:
        model(x).square().sum().backward()
    torch.testing.assert_close(parallel[0].weight.grad.full_tensor(), plain[0].weight.grad)


def use_dtensor(rank, url, config):
    with running(config, rank, url) as view:
        assert_shards_are_the_comm_groups(view)
        grid = view.device_mesh("dit")
        assert_a_parallel_mlp_is_the_plain_one(grid["tp"])
        sharded = distribute_tensor(WHOLE, grid, [Shard(0), Shard(0), Shard(1)])
        for placements in [Shard(1), Shard(1), Shard(0)], [Replicate(), Shard(0), Shard(0)]:
            assert torch.equal(sharded.redistribute(grid, placements).full_tensor(), WHOLE)
        terms = torch.stack([WHOLE % (member + 2) for member in range(4)])
        reductions = {"sum": terms.sum(0), "avg": terms.mean(0), "max": terms.amax(0), "min": terms.amin(0)}
        for op, expected in reductions.items():
            partial = DTensor.from_local(terms[rank], grid, [Partial(op)] * 3)
            assert torch.equal(partial.full_tensor(), expected)
            assert torch.equal(
                partial.redistribute(grid, [Shard(0), Shard(1), Shard(0)]).full_tensor(), expected
            )


@pytest.mark.parametrize("name", MESHES)
def test_dtensor_gives_the_one_device_result(pool, url, name):
    pool.run(4, use_dtensor, url, MESHES[name])


def call_torchs_collectives(rank, url):
    members = [2, 0, 1]
    with running(mesh(3, 1, members), rank, url) as view:
        group, at = view.device_mesh("dit").get_group("tp"), members.index(rank)
        assert (dist.get_process_group_ranks(group), dist.get_rank(group)) == (members, at)
        own, row, parts = torch.tensor([rank]), torch.zeros(3).long(), list(torch.zeros(3, 1).long())
        dist.all_gather(parts, own, group, async_op=True).wait()
        dist.all_gather_into_tensor(row, own, group)
        assert torch.cat(parts).tolist() == row.tolist() == members
        dist.all_to_all_single(row, torch.arange(3) + 10 * rank, group=group)
        assert row.tolist() == [10 * member + at for member in members]
        uneven = torch.zeros(3 * at).long()
        dist.all_to_all_single(uneven, own.repeat(3), [at] * 3, [0, 1, 2], group)
        assert uneven.tolist() == [member for member in members for _ in range(at)]
        dist.reduce_scatter_tensor(x := own.clone(), torch.arange(3) + rank, group=group)
        assert x == 3 * at + 3
        dist.broadcast(x := own.clone(), src=1, group=group)
        assert x == 1
        dist.reduce(x := own + 2, dst=0, op=dist.ReduceOp.PRODUCT, group=group)
        assert x == (24 if rank == 0 else rank + 2)
        dist.all_reduce(column := torch.ones(2, 2)[:, 0], group=group)
        assert column.tolist() == [3, 3]
        dist.gather(own + 5, parts if rank == 1 else None, dst=1, group=group)
        assert rank != 1 or torch.cat(parts).tolist() == [7, 5, 6]
        rows = torch.arange(9).view(3, 3)  # how DTensor moves a shard to another dimension on accelerators
        column = torch.ops._dtensor.shard_dim_alltoall(rows[at : at + 1], 0, 1, group.group_name)
        assert torch.equal(column, rows[:, at : at + 1])
        dist.barrier(group)
        with pytest.raises(NotImplementedError, match="no send or recv"):
            dist.send(own, members[at - 1], group)
        assert view.transports[0, 1, 2].collectives_entered >= 10  # what the supervisor goes by


def test_torchs_collectives_go_by_position(pool, url):
    pool.run(3, call_torchs_collectives, url)


def take_turns(rank, url):
    """Each replica does all its work while the other makes no call, and so does each member's first call."""
    entries = [
        {"node_names": ["dit"], "ranks": [1, 0, 2, 3], "tp_size": 2},
        {"node_names": ["vae"], "ranks": [3]},
    ]
    with default_group(rank, 4, url), running(deployment(entries), rank, "") as view:
        counters = len(distributed_c10d._world.pg_names), distributed_c10d._world.group_count
        for turn in range(4):
            if rank == turn:
                view.device_mesh("dit")["sp", "tp"]._flatten()
            view.barrier_all()
        for replica in range(2):
            if rank // 2 == replica:
                assert_shards_are_the_comm_groups(view)
                assert_a_parallel_mlp_is_the_plain_one(view.device_mesh("dit")["tp"])
            view.barrier_all()
        if rank == 3:
            assert_shards_are_the_comm_groups(view, "vae")
        else:
            with pytest.raises(KeyError, match=f"rank {rank} does not run vae"):
                view.device_mesh("vae")
        assert counters == (len(distributed_c10d._world.pg_names), distributed_c10d._world.group_count)
        assert members_of(dist.new_group([0, 1, 2, 3], use_local_synchronization=True)) == (0, 1, 2, 3)


def test_replicas_need_not_call_together(pool, url):
    pool.run(4, take_turns, url)


def reshape(rank, url):
    with running(mesh(2, 2, [1, 0, 3, 2]), rank, url) as view:
        grid, count = view.device_mesh("dit"), distributed_c10d._world.group_count
        for size in 1, 2, 3:
            for names in itertools.combinations(NAMES, size):
                part = grid[names]
                assert torch.equal(distribute_tensor(WHOLE, part, [Shard(0)] * size).full_tensor(), WHOLE)
                with pytest.raises(NotImplementedError, match="unflattening a dimension would make new"):
                    part._unflatten(0, (1, part.size(0)), ("a", "b"))
                if {"sp", "tp"} <= set(names):
                    with pytest.raises(NotImplementedError, match="flattening sp and tp would make new"):
                        part._flatten()
                    continue
                flat = part._flatten("flat")
                assert (flat.mesh_dim_names, flat.mesh.tolist()) == (("flat",), part.mesh.flatten().tolist())
                assert torch.equal(distribute_tensor(WHOLE, flat, [Shard(0)]).full_tensor(), WHOLE)
        with pytest.raises(NotImplementedError, match="backend_override would make new"):
            grid["tp"]._flatten("other", "gloo")
        assert distributed_c10d._world.group_count == count


def test_slicing_and_flattening_make_no_group(pool, url):
    pool.run(4, reshape, url)


def walk(rank, url):
    entries = [
        {"node_names": ["dit"], "ranks": [0, 1], "tp_size": 2, "graph_walks": ["prefill"]},
        {"node_names": ["dit"], "ranks": [1, 0], "sp_size": 2, "graph_walks": ["decode"]},
    ]
    with running(deployment(entries), rank, url) as view:
        assert view.device_mesh("dit") is view.device_mesh("dit", "prefill")
        assert view.device_mesh("dit", "decode").mesh.tolist() == [[[1], [0]]]
        for grid in view.device_mesh("dit"), view.device_mesh("dit", "decode"):  # one transport, two orders
            assert torch.equal(distribute_tensor(WHOLE, grid, [Shard(0)] * 3).full_tensor(), WHOLE)


def test_each_graph_walk_has_its_mesh(pool, url):
    pool.run(2, walk, url)


def be_alone(rank):
    view = view_of(mesh(1, 1, [0, 1]), rank)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="call init_dist first"):
            view.device_mesh("dit")
        view.init_dist(device="cpu")
        assert not dist.is_initialized()
        assert_shards_are_the_comm_groups(view)
        assert_a_parallel_mlp_is_the_plain_one(view.device_mesh("dit")["tp"])
        view.destroy()
        assert not dist.is_initialized()


def test_a_deployment_with_no_parallel_group_has_a_mesh_of_one(pool):
    pool.run(2, be_alone)


def start_again(rank, url):
    with default_group(rank, 2, url):
        groups = len(distributed_c10d._world.pg_map)
        with running(mesh(1, 1), 0, "") as view:  # whose rank 0 is any rank of the program's
            assert view.device_mesh("dit").mesh.tolist() == [[[rank]]]
            assert_shards_are_the_comm_groups(view)
        for _ in range(2):  # DTensor's caches now hold an equal mesh
            with running(mesh(2, 1), rank, "") as view:
                with running(mesh(2, 1), rank, "") as other:
                    assert_shards_are_the_comm_groups(other)
                assert_shards_are_the_comm_groups(view)
        own = DeviceMesh.from_group(dist.group.WORLD, "cpu", mesh_dim_names=("tp",))  # and so is this
        assert torch.equal((distribute_tensor(WHOLE, own, [Shard(1)]) * 2).full_tensor(), WHOLE * 2)
        assert len(distributed_c10d._world.pg_map) == groups


def test_meshes_come_and_go_in_a_programs_default_group(pool, url):
    pool.run(2, start_again, url)


def lose_a_peer(rank, url):
    view = view_of(mesh(2, 1), rank)
    view.init_dist(url, "cpu")
    sharded = distribute_tensor(WHOLE, view.device_mesh("dit")["tp"], [Shard(0)], src_data_rank=None)
    if rank == 1:
        distributed_c10d._get_default_store().wait(["started"])
        die()
    distributed_c10d._get_default_store().set("started", "")
    with pytest.raises(CollectiveError):
        sharded.full_tensor()


def test_a_lost_peer_is_a_collective_error(pool, url):
    pool.run(2, lose_a_peer, url, wait_for=[0])
    pool.close()


def miss_a_name(rank):
    names = [
        (distributed_c10d, "_register_process_group"),
        (torch._C._distributed_c10d, "_create_work_from_future"),
        (DeviceMesh, "_flatten"),
    ]
    for owner, name in names:
        with running(mesh(1, 1), rank, "") as view, pytest.MonkeyPatch.context() as patch:
            patch.delattr(owner, name)
            with pytest.raises(
                GroupStartupError, match=rf"has moved or changed the private name \S+\.{name}"
            ):
                view.device_mesh("dit")


def test_a_moved_name_is_named(pool):
    pool.run(1, miss_a_name)

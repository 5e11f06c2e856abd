"""Every collective against plain arithmetic, on gloo and on shared memory.

Each rank builds all members' inputs from the seed, so it knows what it has to get.
"""

import random

import pytest
import torch

from mstar.distributed import CommGroup
from mstar.distributed.backends.shm.semaphore_barrier import SLOT_BYTES
from test.support.groups import needs_dev_shm, running
from test.support.meshes import overlapping

ORDERS = [(3, 1, 2, 0), (0, 1, 2, 3), (2, 0, 3), (1, 0)]
SUMMED = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8]
MOVED = [*SUMMED, torch.bool, torch.int16, torch.complex64]


def tensor(rng, shape, dtype):
    """Small whole numbers, whose sums are exact in every dtype, under random strides."""
    values = torch.randint(0, 30, shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    values = (values % 2 if dtype is torch.bool else values).to(dtype)
    layout = rng.choice(["plain", "permuted", "gaps", "offset"]) if shape else "plain"
    if layout == "permuted":
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "gaps":
        return torch.stack([values] * 3, -1)[..., 1]
    return torch.stack([values] * 2)[1] if layout == "offset" else values


def random_shape(rng, least_dims=1):
    return [rng.choice([0, 1, 1, 2, 3, 3, 5, 5, 8, 9]) for _ in range(rng.randint(least_dims, 4))]


def random_sizes(rng, parts):
    return [rng.choice([0, 1, 2, 5]) for _ in range(parts)]


def with_length(shape, dim, length):
    shape = list(shape)
    shape[dim] = length
    return shape


def all_reduce(rng, group):
    shape, dtype = random_shape(rng, 0), rng.choice(SUMMED)
    inputs = [tensor(rng, shape, dtype) for _ in group.group_members]
    expected = sum(inputs)
    return group.all_reduce(inputs[group.rank]), expected


def broadcast(rng, group):
    shape, dtype, src = random_shape(rng, 0), rng.choice(MOVED), rng.randrange(group.world_size)
    inputs = [tensor(rng, shape, dtype) for _ in group.group_members]
    expected = inputs[src].clone()
    return group.broadcast(inputs[group.rank], src), expected


def all_gather(rng, group):
    shape, dtype, sizes = random_shape(rng), rng.choice(MOVED), random_sizes(rng, group.world_size)
    dim = rng.randrange(-len(shape), len(shape))
    inputs = [tensor(rng, with_length(shape, dim, size), dtype) for size in sizes]
    return group.all_gather(inputs[group.rank], dim, rng.choice([sizes, None])), torch.cat(inputs, dim)


def reduce_scatter(rng, group):
    shape, dtype, sizes = random_shape(rng), rng.choice(SUMMED), random_sizes(rng, group.world_size)
    dim, given = rng.randrange(-len(shape), len(shape)), rng.choice([sizes, None])
    inputs = [tensor(rng, with_length(shape, dim, sum(sizes)), dtype) for _ in sizes]
    parts = sum(inputs).split(sizes, dim) if given else sum(inputs).tensor_split(len(sizes), dim)
    return group.reduce_scatter(inputs[group.rank], dim, given), parts[group.rank]


def all_to_all(rng, group):
    shape, dtype = random_shape(rng), rng.choice(MOVED)
    scatter_dim, gather_dim = (rng.randrange(-len(shape), len(shape)) for _ in range(2))
    sizes, lengths = (random_sizes(rng, group.world_size) for _ in range(2))
    given = rng.choice([sizes, None])
    shapes = [with_length(with_length(shape, gather_dim, each), scatter_dim, sum(sizes)) for each in lengths]
    inputs = [tensor(rng, each, dtype) for each in shapes]
    cut = [x.split(sizes, scatter_dim) if given else x.tensor_split(len(sizes), scatter_dim) for x in inputs]
    pieces = [each[group.rank] for each in cut]
    gather_sizes = rng.choice([[piece.size(gather_dim) for piece in pieces], None])
    found = group.all_to_all(inputs[group.rank], scatter_dim, gather_dim, given, gather_sizes)
    return found, torch.cat(pieces, gather_dim)


def exchange(rng, group):
    dtype, places = rng.choice(MOVED), range(group.world_size)
    sent = {(a, b): tensor(rng, random_shape(rng, 0), dtype) for a in places for b in places}
    sent = {pair: x for pair, x in sent.items() if rng.random() < 0.4}
    expected = {a: x for (a, b), x in sent.items() if b == group.rank}
    sends = {b: x for (a, b), x in sent.items() if a == group.rank}
    like = torch.zeros(1, dtype=dtype)
    found = group.exchange(sends, {a: x.shape for a, x in expected.items()}, like)
    assert {a: x.shape for a, x in found.items()} == {a: x.shape for a, x in expected.items()}
    return tuple(torch.cat([like, *(each[a].flatten() for a in expected)]) for each in (found, expected))


def on_each_group(rank, url, shared, check, *args):
    with running(overlapping(ORDERS, shared_memory=shared), rank, url) as view:
        assert [each.uses_shared_memory for each in view.transports.values()] == [shared] * len(
            view.transports
        )
        for node, group in view.node_to_tp_group.items():
            if node != "alone":
                check(group, *args)


def assert_same(found, expected, case=""):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case
    assert torch.equal(found, expected), case


def random_cases(group, collectives, count):
    # Results are compared at the end: none may be a view into a buffer that a later collective reuses.
    results = [collectives[seed % len(collectives)](random.Random(seed), group) for seed in range(count)]
    for seed, (found, expected) in enumerate(results):
        assert_same(found, expected, f"seed {seed} on {group}")


both_transports = pytest.mark.parametrize(
    "shared", [False, pytest.param(True, marks=needs_dev_shm)], ids=["gloo", "shared memory"]
)
COLLECTIVES = [all_reduce, broadcast, all_gather, reduce_scatter, all_to_all, exchange]


@both_transports
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_any_dim_dtype_stride_and_shard(pool, url, collective, shared):
    pool.run(4, on_each_group, url, shared, random_cases, [collective], 150 if shared else 40)


@needs_dev_shm
def test_collectives_follow_each_other_in_any_order(pool, url):
    pool.run(4, on_each_group, url, True, random_cases, COLLECTIVES, 600)


def large_cases(group):
    members, rank = range(group.world_size), group.rank
    for count in (40_001, SLOT_BYTES // 4, SLOT_BYTES // 4 + 1, SLOT_BYTES // 2 + 4321):
        inputs = [torch.arange(count, dtype=torch.int32) * (member + 2) for member in members]
        assert_same(group.all_reduce(inputs[rank].clone()), sum(inputs))
        assert_same(group.broadcast(inputs[rank].clone(), 1), inputs[1])
        assert_same(group.reduce_scatter(inputs[rank]), sum(inputs).tensor_split(len(members))[rank])
        # Only the last member is large, and the others have to learn that it is.
        shards = [x[: count if member == members[-1] else member] for member, x in enumerate(inputs)]
        assert_same(group.all_gather(shards[rank]), torch.cat(shards))
        wide = [torch.stack([shard + column for column in range(5)], 1) for shard in shards]
        expected = torch.cat([x.tensor_split(len(members), 1)[rank] for x in wide])
        assert_same(group.all_to_all(wide[rank], 1, 0), expected)
    deep = [torch.full([1] * 14 + [2], member) for member in members]
    assert_same(group.all_gather(deep[rank], 3), torch.cat(deep, 3))


@both_transports
def test_tensors_around_and_past_the_size_of_a_slot(pool, url, shared):
    pool.run(4, on_each_group, url, shared, large_cases)


def inexact_sums(group):
    for dtype in (torch.float32, torch.bfloat16):
        for count in (1000, 700_001):
            torch.manual_seed(count)
            by_rank = {rank: torch.randn(count).to(dtype) for rank in sorted(group.group_members)}
            expected = sum(by_rank.values())
            assert_same(group.all_reduce(by_rank[group.global_rank]), expected)


@needs_dev_shm
def test_shared_memory_sums_in_rank_order_so_all_get_the_same_bits(pool, url):
    pool.run(4, on_each_group, url, True, inexact_sums)


def in_each_autograd_mode(group):
    for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad):
        with mode():
            x = torch.ones(group.world_size, 2, requires_grad=mode is not torch.inference_mode)
            assert group.all_to_all(x, 0, 1).shape == (1, 2 * group.world_size)
            assert group.all_gather(x).sum() == x.numel() * group.world_size
            assert group.broadcast(x).sum() == x.numel()
            assert group.all_reduce(x)[0, 0] == x[0, 0] == group.world_size


@both_transports
def test_autograd_modes_can_alternate(pool, url, shared):
    pool.run(4, on_each_group, url, shared, in_each_autograd_mode)


def flagged_views(group):
    members = range(group.world_size)
    for view in (torch.conj, lambda x: x.conj().imag):
        inputs = [view(torch.full([1], complex(1, member + 1))) for member in members]
        assert_same(group.all_gather(inputs[group.rank]), torch.cat(inputs))
        total, first = sum(inputs), inputs[0].clone()
        assert_same(group.all_reduce(inputs[group.rank]), total)
        assert_same(group.broadcast(view(torch.full([1], complex(1, group.rank + 1)))), first)


@both_transports
def test_lazily_conjugated_and_negated_tensors(pool, url, shared):
    pool.run(4, on_each_group, url, shared, flagged_views)


def refusals(group):
    x, members = torch.ones(4, 6), group.world_size
    for error, call in [
        (ValueError, lambda: group.broadcast(x, members)),
        (ValueError, lambda: group.all_gather(x, 0, [4])),
        (ValueError, lambda: group.all_gather(x, 0, [5] * members)),
        (ValueError, lambda: group.reduce_scatter(x, 0, [4])),
        (ValueError, lambda: group.all_to_all(x, 0, 1, [3] * members)),
        (ValueError, lambda: group.all_to_all(x, 0, 1, [5, -1, 0, 0][:members])),
        (IndexError, lambda: group.all_to_all(x, 0, 2)),
    ]:
        if group.rank == 0:
            with pytest.raises(error):
                call()
    group.barrier()
    assert group.all_reduce(x)[0, 0] == members


@both_transports
def test_a_refused_call_leaves_the_group_in_step(pool, url, shared):
    pool.run(4, on_each_group, url, shared, refusals)


def mark_then_barrier(group, folder):
    marks = folder / "-".join(map(str, group.group_members))
    marks.mkdir(exist_ok=True)
    (marks / str(group.rank)).touch()
    group.barrier()
    assert len(list(marks.iterdir())) == group.world_size


@both_transports
def test_a_barrier_waits_for_all(pool, url, tmp_path, shared):
    pool.run(4, on_each_group, url, shared, mark_then_barrier, tmp_path)


CONFIG_RANKS = [2, 5, 6, 11]  # of torch's ranks 0 to 3


def renumbered_cases(original):
    group = original.renumbered(CONFIG_RANKS)
    assert group.group_members == [CONFIG_RANKS[rank] for rank in original.group_members]
    assert (group.global_rank, group.rank) == (CONFIG_RANKS[original.global_rank], original.rank)
    assert group.all_gather(torch.tensor([group.global_rank])).tolist() == group.group_members
    for src, member in enumerate(group.group_members):
        assert group.broadcast(torch.tensor(group.global_rank), src) == member
    random_cases(group, COLLECTIVES, 25)
    group.barrier()


@both_transports
def test_collectives_are_right_after_renumbering(pool, url, shared):
    pool.run(4, on_each_group, url, shared, renumbered_cases)


@pytest.mark.parametrize("numbers", [[5, 2], [3, 3]])
def test_renumbering_must_keep_the_order_of_the_ranks(numbers):
    with pytest.raises(ValueError, match="do not ascend"):
        CommGroup([1, 0], 0).renumbered(numbers)


def count_collectives(rank, url, shared):
    """`collectives_entered` after each call, and after `destroy`."""
    small, large, counts = torch.ones(2), torch.ones(SLOT_BYTES), []
    with running(overlapping([(0, 1)], shared_memory=shared), rank, url) as view:
        group, transport = view.node_to_tp_group["node0"], view.transports[0, 1]
        for x, sizes in [(small, [2, 2]), (small, None), (large, [len(large)] * 2), (large, None)]:
            group.all_gather(x, 0, sizes)
            counts.append(transport.collectives_entered)
    with pytest.raises(RuntimeError, match="is not running"):
        group.barrier()
    return [*counts, transport.collectives_entered]


@both_transports
def test_each_wait_for_peers_counts_as_a_collective(pool, url, shared):
    expected = [1, 2, 4, 7, 7] if shared else [1, 3, 4, 6, 6]
    assert pool.run(2, count_collectives, url, shared) == [expected] * 2


def test_a_group_of_one_returns_its_input():
    group, x = CommGroup([5], 5), torch.ones(2, 3)
    group.barrier()
    results = [group.all_reduce(x), group.broadcast(x), group.all_gather(x), group.reduce_scatter(x)]
    assert all(result is x for result in [*results, group.all_to_all(x, 0, 1)])

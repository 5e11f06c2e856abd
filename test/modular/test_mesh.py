"""The arithmetic of meshes."""

import random

import pytest

from mstar.config import ConfigError
from mstar.mesh import (
    HeadShare,
    Layout,
    Step,
    creation_steps,
    name_ranks,
    resolve_strategy,
    share,
    split_sizes,
)
from mstar.mesh.shards import check_heads
from test.support.meshes import deployment, mesh, overlapping, random_deployment


def test_a_block_is_row_major():
    (instance,) = Layout.of(mesh(2, 3)).instances
    assert instance.tp_groups == [(0, 1), (2, 3), (4, 5)]
    assert instance.groups_along("sp") == [(0, 2, 4), (1, 3, 5)]


def test_the_halves_of_guidance_are_outermost_and_pair_equal_shards():
    entry = {"node_names": ["dit"], "ranks": "0-7", "tp_size": 2, "sp_size": 2, "cfg_size": 2}
    (instance,) = Layout.of(deployment([entry])).instances
    assert instance.tp_groups == [(0, 1), (2, 3), (4, 5), (6, 7)]
    assert instance.groups_along("sp") == [(0, 2), (1, 3), (4, 6), (5, 7)]
    assert instance.groups_along("cfg") == [(0, 4), (1, 5), (2, 6), (3, 7)]


def test_a_ranks_place_and_not_its_number_picks_its_shard():
    layout = Layout.of(mesh(2, 2, [3, 1, 2, 0]))
    assert [layout.instances[0].group_along(axis, 0) for axis in ("tp", "sp")] == [(2, 0), (1, 0)]
    assert layout.groups == [(0, 1), (0, 2), (1, 3), (2, 3)]


def test_further_blocks_are_replicas():
    layout = Layout.of(mesh(2, 1, range(6)))
    assert [replica.ranks for replica in layout.replicas("dit")] == layout.groups == [(0, 1), (2, 3), (4, 5)]
    assert layout.replicas("other") == []


def test_a_node_in_two_graph_walks_on_the_same_ranks_is_one_replica():
    entry = {"node_names": ["LLM"], "ranks": [0, 1], "tp_size": 2}
    layout = Layout.of(deployment([{**entry, "graph_walks": [walk]} for walk in ("prefill", "decode")]))
    assert (len(layout.instances), len(layout.replicas("LLM"))) == (2, 1)


def test_equal_tuples_count_once_and_groups_of_one_not_at_all():
    assert Layout.of(overlapping([(1, 0), (0, 1, 2), (0, 1), (3,)])).groups == [(0, 1), (0, 1, 2)]


def test_hosts_get_equal_blocks():
    layout = Layout.of(mesh(2, 2))
    assert layout.ranks_by_host(2) == [range(2), range(2, 4)]
    with pytest.raises(ConfigError, match="4 ranks do not divide among 3 hosts"):
        layout.ranks_by_host(3)


def test_the_steps_of_a_2x2_mesh():
    groups = Layout.of(mesh(2, 2)).groups
    stand_in = Step("stand_in", (2,))
    twins = [stand_in, Step("twin", (0, 2)), stand_in, Step("twin", (2, 3))]
    assert creation_steps(groups, 2, "two_pass") == twins + [Step("device", group) for group in groups]
    assert creation_steps(groups, 2, "mixed") == [Step("mixed", group) for group in groups]


def test_on_random_layouts_groups_tile_their_block_and_all_ranks_keep_pace():
    for seed in range(300):
        layout = Layout.of(random_deployment(random.Random(seed), 16))
        for instance in layout.instances:
            for groups in map(instance.groups_along, instance.shape):
                assert sorted(rank for group in groups for rank in group) == sorted(instance.ranks)
            for rank in instance.ranks:
                tp, sp = instance.group_along("tp", rank), instance.group_along("sp", rank)
                assert (tp in instance.tp_groups, sp in instance.groups_along("sp")) == (True, True)
                assert set(tp) & set(sp) == {rank}
        for rank in range(layout.world_size):
            steps = creation_steps(layout.groups, rank, "two_pass")
            assert len(steps) == 2 * len(layout.groups)
            assert all(rank in step.ranks for step in steps if step.kind != "device")


@pytest.mark.parametrize(
    ("requested", "device", "strategy"),
    [
        ("auto", "cpu", "two_pass"),
        ("auto", "cuda", "two_pass"),
        ("auto", "xpu", "mixed"),
        ("mixed", "cpu", "mixed"),
        ("mixed", "cuda", "mixed"),
        ("two_pass", "cuda", "two_pass"),
    ],
)
def test_the_strategy_follows_the_device(requested, device, strategy):
    assert resolve_strategy(requested, device) == strategy


def test_xpu_refuses_two_pass():
    with pytest.raises(ConfigError, match="two_pass cannot run on XPU"):
        resolve_strategy("two_pass", "xpu")


def test_shares_tile_the_whole_with_the_larger_first():
    assert split_sizes(5, 3) == [2, 2, 1]
    for total in range(12):
        for parts in range(1, 6):
            shares = [share(range(3, 3 + total), parts, part) for part in range(parts)]
            assert [item for each in shares for item in each] == list(range(3, 3 + total))
            assert [len(each) for each in shares] == split_sizes(total, parts)


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (8, 8), (32, 8), (6, 1)])
def test_every_query_head_finds_its_kv_head(query_heads, kv_heads):
    for parts in range(1, query_heads + 1):
        for part in range(parts):
            heads = HeadShare.whole(query_heads, kv_heads).part(parts, part)
            found = [heads.kv[place] for place in heads.kv_of_each_query]
            assert found == [query * kv_heads // query_heads for query in heads.queries]
            assert set(found) == set(heads.kv)


def test_more_ranks_than_heads_are_refused_with_the_numbers():
    check_heads("dit", 2, 2, 4)
    with pytest.raises(ConfigError, match=r"tp_size 4 x sp_size 2 = 8 ranks.* 4 query heads"):
        check_heads("dit", 4, 2, 4)


def test_ranks_are_named_in_full():
    assert name_ranks([2]) == "rank 2"
    assert name_ranks([3, 0, 2, 2]) == "rank 0, rank 2 and rank 3"
    assert name_ranks(range(20)).endswith("rank 7 and 12 more")

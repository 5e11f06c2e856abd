"""Failure domains, and the single points of failure that remain."""

import random

import pytest

from mstar.config import DeploymentConfig, bundled_configs, load_config
from mstar.mesh import Layout, Placement
from mstar.mesh.single_points import single_points_of_failure
from mstar.models.registry import model_class
from test.support.meshes import deployment, mesh, overlapping, random_deployment


def with_vae(ranks, tp_size=1):
    dit = {"node_names": ["dit"], "ranks": [0, 1, 2, 3], "tp_size": 2}
    return Placement.of(deployment([dit, {"node_names": ["vae"], "ranks": ranks, "tp_size": tp_size}]))


def test_meshes_that_share_a_rank_are_one_domain():
    placement = Placement.of(overlapping([(4, 0), (2, 4), (1, 3)], world_size=6))
    assert [domain.ranks for domain in placement.domains] == [(0, 2, 4), (1, 3), (5,)]


def test_a_domain_keeps_each_ranks_position_in_torchs_numbers():
    config = mesh(2, 1, [0, 2, 3, 1])
    domain = Placement.of(config).domain_of(3)
    assert [entry.ranks for entry in domain.torch_config(config).node_groups] == [[1, 0]]
    assert domain.config_ranks([1, 0]) == (3, 1)


def test_on_random_layouts_the_domains_are_the_smallest_whole_worlds():
    rng = random.Random(0)
    for _ in range(200):
        config = random_deployment(rng, 10)
        placement = Placement.of(config)
        assert sorted(r for each in placement.domains for r in each.ranks) == list(range(config.world_size))
        groups = []
        for domain in placement.domains:
            reached = {domain.ranks[0]}
            for _ in domain.ranks:
                reached.update(*(e.ranks for e in placement.layout.instances if reached & set(e.ranks)))
            assert reached == set(domain.ranks)
            groups += map(domain.config_ranks, Layout.of(domain.torch_config(config)).groups)
        assert sorted(groups) == list(placement.layout.groups)


@pytest.mark.parametrize(
    ("placement", "needed", "words"),
    [
        (with_vae([0, 2]), {"dit", "vae"}, None),
        (with_vae([0]), {"dit"}, None),
        (with_vae([4]), {"dit", "vae"}, "rank 4 is a single point of failure for the 2 replicas of dit"),
        (with_vae([0]), {"dit", "vae"}, "runs vae. Give each replica its own, as with `ranks: [0, 2]`"),
        (with_vae([1, 2], tp_size=2), {"dit", "vae"}, "join them in one failure domain. Place vae within"),
    ],
)
def test_single_points_of_failure(placement, needed, words):
    assert [words in each for each in single_points_of_failure(placement, needed)] == [True] * bool(words)


@pytest.mark.parametrize(
    ("ranks", "min_sp_size", "warnings"), [([0, 1, 2, 3], 2, 0), ([0, 2, 1, 3], 2, 1), ([0, 2, 1, 3], 1, 0)]
)
def test_a_follower_that_every_replica_needs_is_a_single_point_of_failure(ranks, min_sp_size, warnings):
    groups = [{"node_names": ["dit"], "ranks": ranks, "sp_size": 2, "min_sp_size": min_sp_size}]
    found = single_points_of_failure(
        Placement.of(DeploymentConfig(model="any", node_groups=groups), 2), {"dit"}
    )
    assert [each.startswith("host 1 is a single point") for each in found] == [True] * warnings


@pytest.mark.parametrize("name", bundled_configs())
def test_no_bundled_config_lets_one_rank_stop_two_replicas(name):
    config = load_config(bundled_configs()[name])
    placement = Placement.of(config)
    assert len(placement.domains) == (2 if "replicas2" in name else 1)
    assert not list(single_points_of_failure(placement, model_class(config.model).needed_nodes()))


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        (
            "rank 1 did not reach the twin of (0, 1) within 1 s",
            "rank 3 did not reach the twin of (2, 3) within 1 s",
        ),
        ("all_reduce failed in group (0, 1) on rank 0", "all_reduce failed in group (2, 3) on rank 2"),
        ("rank 1 sent the shape (0, 1)", "rank 3 sent the shape (0, 1)"),
    ],
)
def test_errors_name_ranks_as_the_config_does(message, reworded):
    assert with_vae([0, 2]).domains[1].in_config_numbers(message) == reworded

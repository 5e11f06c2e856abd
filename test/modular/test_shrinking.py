"""The meshes that a deployment goes on with while ranks are lost, and the moves that lead there."""

import random

import pytest

from mstar.config import ConfigError, load_config
from mstar.mesh import Placement
from mstar.mesh.shrinking import domains_without
from mstar.supervisor.states import State
from mstar.supervisor.transition import next_moves
from test.support.meshes import deployment, random_deployment


def domains(ranks, vae, **sizes):
    dit = {"node_names": ["dit"], "ranks": ranks, **sizes}
    return Placement.of(deployment([dit, {"node_names": ["vae"], "ranks": vae}])).domains


def meshes(found):
    return sorted((*each.nodes, each.ranks) for domain in found for each in domain.instances)


@pytest.mark.parametrize(
    ("vae", "lost", "expected"),
    [
        ([5], {3}, [("dit", (0, 1, 4, 5)), ("vae", (5,))]),
        ([5], {4}, [("dit", (0, 1, 2, 3)), ("vae", (5,))]),
        ([5], {5}, [("dit", (0, 1, 2, 3)), ("vae", (0,))]),
        ([6], {6}, [("dit", (0, 1, 2, 3, 4, 5)), ("vae", (0,))]),
        ([0, 5], {5}, [("dit", (0, 1, 2, 3)), ("vae", (0,))]),
        ([5], {0, 5}, [("dit", (0, 1, 2, 3, 4, 5)), ("vae", (5,))]),  # one row is too few, so it stays down
    ],
)
def test_whole_rows_go_and_a_lone_node_moves(vae, lost, expected):
    configured = domains("0-5", vae, tp_size=2, sp_size=3, min_sp_size=2)
    assert meshes(domains_without(configured, lost)) == expected


def test_a_replica_keeps_a_vae_of_its_own_and_the_other_is_unchanged():
    configured = domains("0-3", [0, 2], sp_size=2, min_sp_size=1)
    first, second = domains_without(configured, {2})
    assert (first, meshes([second])) == (configured[0], [("dit", (3,)), ("vae", (3,))])


@pytest.mark.parametrize(
    ("lost", "ranks"), [({1}, (0, 2, 3, 4)), ({1, 4}, (0, 2, 3, 5)), ({0, 1}, (2, 5, 3, 4))]
)
def test_both_halves_keep_as_many_rows_and_one_lends_to_the_other(lost, ranks):
    configured = domains("0-5", [2], cfg_size=2, sp_size=3, min_sp_size=2)
    assert meshes(domains_without(configured, lost)) == [("dit", ranks), ("vae", (2,))]


@pytest.mark.parametrize(
    ("override", "words"),
    [("cfg_size=3", "cfg_size: 3 is more than the 2 passes"), ("sp_size=2", "cfg_size 2 x .* = 4")],
)
def test_a_bad_cfg_size_is_refused(override, words):
    with pytest.raises(ConfigError, match=words):
        load_config("cosmos3_tiny_cfg2", [f"node_groups.0.{override}"])


def test_min_sp_size_is_at_most_sp_size():
    with pytest.raises(ConfigError, match=r"node_groups\[0\].min_sp_size: 3 is more than sp_size 2"):
        load_config("cosmos3_tiny_sp2", ["node_groups.0.min_sp_size=3"])


def test_on_random_layouts_no_node_is_dropped_and_the_moves_arrive():
    rng = random.Random(0)
    for _ in range(300):
        config, other = random_deployment(rng, 8), random_deployment(rng, 8)
        for entry in config.node_groups:
            entry.min_sp_size = rng.randint(1, entry.sp_size)
        placement = Placement.of(config)
        lost = set(rng.sample(range(config.world_size), rng.randint(1, 2)))
        wanted = domains_without(placement.domains, lost)
        assert {node for each in wanted for node in each.layout.nodes} == set(placement.layout.nodes)
        assert all(each.sp_size >= each.fewest_rows for domain in wanted for each in domain.instances)

        running = dict.fromkeys(Placement.of(other).domains, State.SERVING)
        kept = running.keys() & wanted
        while any(moves := next_moves(running, wanted, set())):
            assert kept.isdisjoint(moves.retire)
            running = {each: State.SERVING for each in [*running, *moves.start] if each not in moves.retire}
            ranks = [rank for each in running for rank in each.ranks]
            assert len(ranks) == len(set(ranks))
        assert running.keys() == set(wanted)

"""Deployments for tests of the mesh and its groups. No torch here."""

from mstar.config import DeploymentConfig


def mesh(tp, sp, ranks=None, **fields):
    """The node `dit` on `ranks`, by default one block."""
    entry = {"node_names": ["dit"], "ranks": list(ranks or range(tp * sp)), "tp_size": tp, "sp_size": sp}
    return deployment([entry], **fields)


def overlapping(groups, world_size=0, **fields):
    """The node `nodeI` with TP over `groups[I]`. Ranks in none of them get a node to themselves."""
    entries = [
        {"node_names": [f"node{index}"], "ranks": list(group), "tp_size": len(group)}
        for index, group in enumerate(groups)
    ]
    world_size = max([world_size, *(max(group) + 1 for group in groups)])
    return deployment([*entries, {"node_names": ["alone"], "ranks": list(range(world_size))}], **fields)


def deployment(entries, **fields):
    return DeploymentConfig(model="any", node_groups=entries, **{"dist_timeout_s": 60, **fields})


def random_deployment(rng, most_ranks, **fields):
    """Up to four nodes, each on one or more blocks of shuffled ranks."""
    world_size = rng.randint(2, most_ranks)
    entries = [{"node_names": ["alone"], "ranks": list(range(world_size))}]
    for index in range(rng.randint(1, 4)):
        tp = rng.randint(1, min(4, world_size))
        sp = rng.randint(2 if tp == 1 else 1, world_size // tp)
        cfg = rng.randint(1, min(2, world_size // (tp * sp)))
        block, sizes = cfg * sp * tp, {"tp_size": tp, "sp_size": sp, "cfg_size": cfg}
        ranks = rng.sample(range(world_size), block * rng.randint(1, world_size // block))
        entries.append({"node_names": [f"node{index}"], "ranks": ranks, **sizes})
    return deployment(entries, **fields)

"""Collectives inside `torch.compile`, against the same calls made eagerly."""

import pytest
import torch

from mstar.distributed.custom_ops import dry_run
from test.support.compiling import CountingBackend
from test.support.groups import running
from test.support.meshes import overlapping


def every_collective(group, x, sizes):
    whole = group.all_gather(x, 0, sizes)
    group.all_gather(x, 0, sizes)  # unused here, but a peer may need it
    group.barrier()
    return (
        whole,
        group.all_gather(x.T),
        group.all_reduce(whole.T * group.rank),
        group.broadcast(whole + group.rank, 1),
        group.reduce_scatter(whole, 0, sizes),
        group.reduce_scatter(whole, 1),
        group.all_to_all(x, 1, 0, None, sizes),
        group.all_to_all(x, -1, 0, [0, 1, 4]),
    )


def check_collectives(rank, url):
    with running(overlapping([(2, 0, 1)]), rank, url) as view, torch.inference_mode():
        group, transport = view.node_to_tp_group["node0"], view.transports[0, 1, 2]
        backend = CountingBackend()
        compiled = torch.compile(every_collective, backend=backend, fullgraph=True, dynamic=True)

        def counted(function, sizes):
            x, before = (
                torch.arange(sizes[group.rank] * 5.0).view(-1, 5) + rank,
                transport.collectives_entered,
            )
            return function(group, x, sizes), transport.collectives_entered - before

        with dry_run():
            assert counted(compiled, [3, 4, 2])[1] == 0
        for sizes in [3, 4, 2], [9, 2, 7], [6, 6, 6]:
            torch.testing.assert_close(counted(compiled, sizes), counted(every_collective, sizes))
        assert (len(backend.graphs), backend.runs) == (1, 4)
        with pytest.raises(ValueError, match="do not cut 5 into 3 parts"):
            torch.compile(lambda x: group.reduce_scatter(x, 0, [1, 1, 1]), backend=backend)(torch.ones(5))


def test_one_graph_makes_the_same_collectives_with_the_same_results(pool, url):
    pool.run(3, check_collectives, url)

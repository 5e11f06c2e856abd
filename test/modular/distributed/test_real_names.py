"""The deadlock check against real gloo: the same names, and a hang exactly where it says."""

import random
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from mstar.mesh import Layout
from mstar.mesh.deadlock import MEMBERS_ONLY, check_deadlock, steps_in_order
from test.support.groups import init_default_group, running, wait_until
from test.support.meshes import mesh, random_deployment
from test.support.ranks import run_ranks

NAMING = "2.14" if torch.__version__ >= "2.14" else "2.13"
OLD_ORDERS = ["interleaved", "devices_first"]


def predict(config, order, strategy="two_pass"):
    groups = Layout.of(config).groups
    steps = [steps_in_order(order, groups, rank, strategy) for rank in range(config.world_size)]
    return steps, check_deadlock(steps, "cpu", NAMING)


def take(step, timeout_s):
    return dist.new_group(
        list(step.ranks),
        timeout=timedelta(seconds=timeout_s),
        use_local_synchronization=step.kind in MEMBERS_ONLY,
    )


def names_from_init_dist(rank, url, config):
    with running(config, rank, url) as view:
        return {
            (kind, ranks): group.group_name
            for ranks, each in view.transports.items()
            for kind, group in (
                {"mixed": each.device_group}
                if each.device_group is each.cpu_group
                else {"twin": each.cpu_group, "device": each.device_group}
            ).items()
        }


@pytest.mark.parametrize("seed", range(24))
def test_the_groups_of_random_layouts_have_the_predicted_names(pool, url, seed):
    strategy = "two_pass" if seed % 6 else "mixed"
    config = random_deployment(random.Random(seed), 6, group_strategy=strategy)
    _, outcome = predict(config, "planned", strategy)
    assert outcome.starts
    found = pool.run(config.world_size, names_from_init_dist, url, config)
    assert found == [{call.step: call.name for call in calls} for calls in outcome.calls]


def get_as_far_as_possible(rank, url, steps, expected):
    """The names of the groups that this rank entered with others, and how many steps it finished."""
    init_default_group(rank, len(steps), url)
    names, finished, real = [], [], distributed_c10d._process_group_name

    def spy(ranks, **options):
        name = real(ranks, **options)
        if rank in ranks and len(ranks) > 1:
            names.append(name)
        return name

    distributed_c10d._process_group_name = spy
    thread = threading.Thread(
        target=lambda: finished.extend(take(step, 60) for step in steps[rank]), daemon=True
    )
    thread.start()
    wait_until(lambda: len(names) >= len(expected[rank][0]), "the predicted call")
    wait_until(lambda: len(finished) >= expected[rank][1], "the predicted step")
    dist.barrier()
    thread.join(0.1)  # every rank is where it should stay, so a group that could form would do so now
    return names, len(finished)


def assert_reality_agrees(config, order, url):
    steps, outcome = predict(config, order)
    stuck_at = {rank: wait.call.number for wait in outcome.waits for rank in wait.ranks}
    reach = [stuck_at.get(rank, len(own)) for rank, own in enumerate(steps)]
    expected = [
        ([call.name for call in calls if call.number <= last], last)
        for calls, last in zip(outcome.calls, reach, strict=True)
    ]
    assert run_ranks(config.world_size, get_as_far_as_possible, url, steps, expected) == expected
    return outcome.starts


@pytest.mark.parametrize("order", OLD_ORDERS)
@pytest.mark.parametrize(("tp", "sp"), [(2, 2), (2, 4), (4, 2), (4, 1), (1, 2)])
def test_the_old_orders_hang_where_predicted_and_one_axis_hides_it(url, tp, sp, order):
    assert assert_reality_agrees(mesh(tp, sp), order, url) == (1 in (tp, sp))


@pytest.mark.parametrize("seed", range(100, 108))
def test_the_old_orders_on_random_layouts(url, seed):
    assert_reality_agrees(random_deployment(random.Random(seed), 5), OLD_ORDERS[seed % 2], url)


def time_out(rank, url, steps):
    init_default_group(rank, 4, url)
    for step in steps[rank]:
        try:
            take(step, 60 if step.ranks == (0, 1) else 1)
        except RuntimeError as error:
            return step.ranks, str(error).lower()
    return None


def test_the_old_order_really_times_out_on_2x2(url):
    steps, _ = predict(mesh(2, 2), "interleaved")
    results = run_ranks(4, time_out, url, steps)
    assert [ranks for ranks, _ in results] == [(0, 2), (1, 3), (0, 2), (1, 3)]
    assert all("timeout" in error or "timed out" in error for _, error in results)

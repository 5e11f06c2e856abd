"""The interleaved order of making groups hangs where `mstar plan` says, and the planned order does not."""

import itertools
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from mstar.distributed.devices import backend_for
from mstar.distributed.startup.rendezvous import open_store
from mstar.mesh import Layout
from mstar.mesh.deadlock import MEMBERS_ONLY, check_deadlock, steps_in_order
from test.modular.distributed.test_real_names import NAMING
from test.support.device_ranks import Trail, share_device
from test.support.meshes import mesh
from test.support.ranks import RankPool, held_port, preload
from test.support.server import wait_until

preload(__name__)

WORLD = range(4)
TIMEOUT = timedelta(seconds=300)  # torch must not give up while the test watches
REACH_S = 60
DONE = "every sum is right"


def make_groups(rank, kind, url, steps, trail):
    """Plain torch.distributed, with the device bound as `init_dist` binds it."""
    try:
        device, backend = share_device(rank, kind), backend_for(kind, "two_pass")
        dist.init_process_group(
            backend,
            store=open_store(url, rank, REACH_S, REACH_S),
            rank=rank,
            world_size=len(WORLD),
            timeout=TIMEOUT,
            device_id=None if kind == "cpu" else device,
        )
        real, groups = distributed_c10d._process_group_name, []

        def spy(ranks, **options):
            name = real(ranks, **options)
            if rank in ranks and len(ranks) > 1:
                trail.add(rank, f"names it {name}")
            return name

        distributed_c10d._process_group_name = spy
        for step in steps[rank]:
            trail.add(rank, f"enters {step}")
            is_local = step.kind in MEMBERS_ONLY
            group = dist.new_group(
                list(step.ranks), TIMEOUT, "gloo" if is_local else backend, use_local_synchronization=is_local
            )
            groups.append((step, group))
        trail.add(rank, "has made its groups")
        for step, group in groups:
            if rank in step.ranks:
                bits = torch.tensor([1 << rank], device="cpu" if step.kind in MEMBERS_ONLY else device)
                dist.all_reduce(bits, group=group)
                assert bits.item() == sum(1 << member for member in step.ranks), step
        trail.add(rank, DONE)
    except Exception as error:
        trail.add(rank, f"raised {error!r}")
        raise


def predict(order, device):
    """Each rank's steps, and its trail as the deadlock check has it."""
    groups = Layout.of(mesh(2, 2)).groups
    steps = [steps_in_order(order, groups, rank, "two_pass") for rank in WORLD]
    outcome = check_deadlock(steps, device, NAMING)
    stuck_at = {rank: wait.call.number for wait in outcome.waits for rank in wait.ranks}
    trails = [[] for _ in WORLD]
    for rank, trail in enumerate(trails):
        for number, step in enumerate(steps[rank][: stuck_at.get(rank, len(steps[rank])) + 1]):
            trail.append(f"enters {step}")
            trail += [f"names it {call.name}" for call in outcome.calls[rank] if call.number == number]
        if rank not in stuck_at:
            trail += ["has made its groups", DONE]
    return steps, trails


def follow(order, device, folder, watch_s=0):
    """Wait for the predicted trails, and see that they stay so for `watch_s`. Then kill the ranks.

    Returns the trails, and the longest time in which no rank moved once all had begun.
    """
    steps, expected = predict(order, device)
    trail, first_seen = Trail(folder / order, len(WORLD)), {}

    def account():
        pairs = zip(WORLD, trail.read(), expected, strict=True)
        return f"the {order} order to go as predicted\n" + "\n".join(
            f"rank {rank} did: {'; '.join(found)}\n predicted: {'; '.join(own)}" for rank, found, own in pairs
        )

    def has_arrived():
        found = trail.read()
        if all(found):
            first_seen.setdefault(sum(map(len, found)), time.monotonic())
        is_on_track = all(lines == own[: len(lines)] for lines, own in zip(found, expected, strict=True))
        assert is_on_track and all(each.is_alive() for each in pool.processes), f"expected {account()}"
        return found == expected

    with held_port() as port, RankPool() as pool:
        pool.run(len(WORLD), make_groups, device, f"tcp://127.0.0.1:{port}", steps, trail, wait_for=[])
        wait_until(has_arrived, account, REACH_S)
        end = time.monotonic() + watch_s
        wait_until(lambda: has_arrived() and time.monotonic() >= end, account, watch_s + REACH_S)
    pauses = [later - earlier for earlier, later in itertools.pairwise(first_seen.values())]
    return expected, max(pauses, default=0)


def test_the_planned_order_starts_and_the_interleaved_one_hangs(device, tmp_path, record_property):
    trails, pause_s = follow("planned", device, tmp_path)
    record_property("longest pause in the planned order (s)", pause_s)
    assert [trail[-1] for trail in trails] == [DONE] * len(WORLD)

    # Well beyond any pause of a start that works, so that a busy machine does not pass for a hang.
    watch_s = min(max(1 if device == "cpu" else 4, 3 * pause_s), 20)
    trails, _ = follow("interleaved", device, tmp_path, watch_s)
    record_property("the interleaved order stood still for (s)", watch_s)
    assert not any(DONE in trail for trail in trails)
    for rank, trail in enumerate(trails):
        record_property(f"rank {rank} hangs as it", " and ".join(trail[-2:]))

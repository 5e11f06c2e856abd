"""Member groups: gloo groups named by their ranks, which start even if torch's group counters differ."""

import hashlib
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from mstar.distributed import torch_private
from mstar.distributed.startup.store_barrier import StoreBarrier
from mstar.distributed.startup.watchdog import Watchdog
from mstar.mesh import Ranks

STORE_PREFIX = "mstar"


def new_member_group(ranks: Iterable[int], timeout_s: float = 600) -> dist.ProcessGroup:
    """Make a gloo group. Only its members call, and groups that share members are made in one order."""
    group = _validated_ranks(ranks)
    if dist.get_rank() not in group:
        raise ValueError(f"rank {dist.get_rank()} is not in {group}: only members call new_member_group")
    watchdog = Watchdog(timeout_s)
    barrier = _default_store_barrier(timeout_s, watchdog)
    return watchdog.run(lambda: make_member_group(barrier, group, f"the group {group}", timeout_s))


def new_groups(groups: Iterable[Iterable[int]], timeout_s: float = 600) -> dict[Ranks, dist.ProcessGroup]:
    """Make overlapping gloo groups. Every rank calls, and gets its own groups by their sorted ranks."""
    tuples = sorted({_validated_ranks(ranks) for ranks in groups})
    watchdog = Watchdog(timeout_s)
    barrier = _default_store_barrier(timeout_s, watchdog)

    def make_all() -> dict[Ranks, dist.ProcessGroup]:
        barrier.wait_and_compare(barrier.next_key("new_groups"), "new_groups", {"groups": summary(tuples)})
        own = [group for group in tuples if dist.get_rank() in group]
        return {group: make_member_group(barrier, group, f"the group {group}", timeout_s) for group in own}

    return watchdog.run(make_all)


def make_member_group(barrier: StoreBarrier, ranks: Ranks, label: str, timeout_s: float) -> dist.ProcessGroup:
    """Name the group by its ranks and by how often that set was made, a count that all members share."""
    name = barrier.next_key(f"mstar-{_digest(ranks)}")
    with barrier.joint_call(name, label, ranks):
        return torch_private.new_named_gloo_group(ranks, dist.get_rank(), name, timedelta(seconds=timeout_s))


def summary(value: object) -> str:
    """`value` as text for a message. Long text is cut, and a hash keeps different values apart."""
    text = str(value)
    return text if len(text) <= 100 else f"{text[:80]}... #{_digest(value)}"


def _digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:16]


def _default_store_barrier(timeout_s: float, watchdog: Watchdog) -> StoreBarrier:
    if not timeout_s > 0:
        raise ValueError(f"timeout_s must be positive, not {timeout_s}")
    store = dist.PrefixStore(STORE_PREFIX, torch_private.default_store())
    return StoreBarrier(store, dist.get_rank(), dist.get_world_size(), timeout_s, watchdog)


def _validated_ranks(ranks: Iterable[int]) -> Ranks:
    if not dist.is_initialized():
        raise RuntimeError("there is no default process group: call init_process_group or init_dist first")
    group = tuple(sorted(map(int, ranks)))
    if not group or len(set(group)) < len(group) or group[0] < 0 or group[-1] >= dist.get_world_size():
        raise ValueError(f"a group needs distinct ranks from 0 to {dist.get_world_size() - 1}, not {group}")
    return group

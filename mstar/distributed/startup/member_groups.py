"""gloo groups named by their members, for programs whose group counters are unequal."""

import hashlib
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from mstar.distributed import torch_private
from mstar.distributed.startup.store_barrier import RollCall
from mstar.distributed.startup.watchdog import Watchdog
from mstar.mesh import Ranks

STORE_PREFIX = "mstar"


def new_member_group(ranks: Iterable[int], timeout_s: float = 600) -> dist.ProcessGroup:
    """Make a gloo group. Only its members call, and groups that share members are made in one order."""
    group = _checked(ranks)
    if dist.get_rank() not in group:
        raise ValueError(f"rank {dist.get_rank()} is not in {group}: only members call new_member_group")
    watchdog = Watchdog(timeout_s)
    roll_call = _roll_call(timeout_s, watchdog)
    return watchdog.run(lambda: make_member_group(roll_call, group, f"the group {group}", timeout_s))


def new_groups(groups: Iterable[Iterable[int]], timeout_s: float = 600) -> dict[Ranks, dist.ProcessGroup]:
    """Make overlapping gloo groups. Every rank calls, and gets its own groups by their sorted ranks."""
    tuples = sorted({_checked(ranks) for ranks in groups})
    watchdog = Watchdog(timeout_s)
    roll_call = _roll_call(timeout_s, watchdog)

    def make_all() -> dict[Ranks, dist.ProcessGroup]:
        roll_call.agree(roll_call.next_key("new_groups"), "new_groups", {"groups": summary(tuples)})
        own = [group for group in tuples if dist.get_rank() in group]
        return {group: make_member_group(roll_call, group, f"the group {group}", timeout_s) for group in own}

    return watchdog.run(make_all)


def make_member_group(roll_call: RollCall, ranks: Ranks, label: str, timeout_s: float) -> dist.ProcessGroup:
    """Name the group by its ranks and by how often that set was made, which all members know alike."""
    name = roll_call.next_key(f"mstar-{_digest(ranks)}")
    with roll_call.together(name, label, ranks):
        return torch_private.new_named_gloo_group(ranks, dist.get_rank(), name, timedelta(seconds=timeout_s))


def summary(value: object) -> str:
    """Text that is short enough for a message and differs where the values do."""
    text = str(value)
    return text if len(text) <= 100 else f"{text[:80]}... #{_digest(value)}"


def _digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:16]


def _roll_call(timeout_s: float, watchdog: Watchdog) -> RollCall:
    if not timeout_s > 0:
        raise ValueError(f"timeout_s must be positive, not {timeout_s}")
    store = dist.PrefixStore(STORE_PREFIX, torch_private.default_store())
    return RollCall(store, dist.get_rank(), dist.get_world_size(), timeout_s, watchdog)


def _checked(ranks: Iterable[int]) -> Ranks:
    if not dist.is_initialized():
        raise RuntimeError("there is no default process group: call init_process_group or init_dist first")
    group = tuple(sorted(map(int, ranks)))
    if not group or len(set(group)) < len(group) or group[0] < 0 or group[-1] >= dist.get_world_size():
        raise ValueError(f"a group needs distinct ranks from 0 to {dist.get_world_size() - 1}, not {group}")
    return group

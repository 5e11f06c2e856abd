"""Play every rank's `new_group` calls against torch's rules, and say who would wait for whom.

The rules, from torch/distributed/distributed_c10d.py:

- An ordinary group is named by `group_count`, which every caller advances.
- A members-only group is named by a hash of its ranks and a counter. Up to torch 2.13 that is the
  number of groups that the process holds. From 2.14 it is `group_count`, which members then advance.
- gloo connects inside its constructor, so members wait there for each other under the group's name.
- With a device bound, an ordinary group is a split of the default one, which all ranks must join.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mstar.mesh.layout import Ranks
from mstar.mesh.steps import Step, Strategy, creation_steps

Naming = Literal["2.13", "2.14"]
Order = Literal["planned", "interleaved", "devices_first"]

NAMINGS: tuple[Naming, ...] = ("2.13", "2.14")
ORDERS: tuple[Order, ...] = ("planned", "interleaved", "devices_first")
MEMBERS_ONLY = ("twin", "stand_in")


class Call(NamedTuple):
    """A step as one rank takes it."""

    number: int  # its place in the rank's steps
    step: Step
    counter: int

    @property
    def name(self) -> str:
        """The `group_name` that torch gives it."""
        if self.step.kind not in MEMBERS_ONLY:
            return str(self.counter)
        text = "_".join(map(str, [*self.step.ranks, self.counter]))
        return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


class Wait(NamedTuple):
    """Ranks that are stuck in one place for good."""

    ranks: list[int]
    call: Call
    inside: Literal["gloo", "split"]
    absent: list[int]


@dataclass(frozen=True)
class Outcome:
    calls: list[list[Call]]  # by rank: the groups that it makes with others, whether or not it gets that far
    waits: list[Wait]
    clashes: list[tuple[Call, Call]]  # different gloo groups under one name, which read each other's keys

    @property
    def starts(self) -> bool:
        return not self.waits and not self.clashes


def steps_in_order(order: Order, groups: Sequence[Ranks], rank: int, strategy: Strategy) -> list[Step]:
    """The planned steps, or one of the two orders without stand-ins that are known to hang."""
    if order == "planned":
        return creation_steps(groups, rank, strategy)
    if order == "interleaved":
        return [step for group in groups for step in (Step("device", group), Step("twin", group))]
    return [Step("device", group) for group in groups] + [Step("twin", group) for group in groups]


def check_deadlock(steps: Sequence[Sequence[Step]], device_type: str, naming: Naming) -> Outcome:
    """Run each rank's `steps`, on a fresh default group, until all have finished or none can move."""
    world = range(len(steps))
    calls: list[list[Call]] = [[] for _ in world]
    stops = [_stops(steps[rank], rank, device_type != "cpu", naming, calls[rank]) for rank in world]
    waiting: dict[_Place, list[int]] = defaultdict(list)
    stopped_at: dict[int, tuple[int, int]] = {}
    runnable = list(world)
    while runnable:
        rank = runnable.pop()
        if stop := next(stops[rank], None):
            place, stopped_at[rank] = stop
            waiting[place].append(rank)
            if len(waiting[place]) == len(world if isinstance(place, int) else place[0].ranks):
                runnable += waiting.pop(place)

    waits = []
    for place, ranks in waiting.items():
        ranks.sort()
        number, counter = stopped_at[ranks[0]]
        call = Call(number, steps[ranks[0]][number], counter)
        absent = sorted(set(world if isinstance(place, int) else call.step.ranks).difference(ranks))
        waits.append(Wait(ranks, call, "split" if isinstance(place, int) else "gloo", absent))
    for rest in stops:  # the names that stuck ranks would have gone on to
        for _ in rest:
            pass
    return Outcome(calls, sorted(waits), _clashes(calls, device_type))


# The how-manyeth split, which goes by order alone, or a gloo group with the counter that names it.
_Place = int | tuple[Step, int]


def _stops(
    steps: Sequence[Step], rank: int, bound: bool, naming: Naming, calls: list[Call]
) -> Iterator[tuple[_Place, tuple[int, int]]]:
    """Where a rank blocks, with the number and counter of the call. Its named groups go to `calls`."""
    group_count = held = 1  # the default group
    splits = 0
    for number, step in enumerate(steps):
        is_member, is_ordinary = rank in step.ranks, step.kind not in MEMBERS_ONLY
        if not is_member and not is_ordinary:
            continue
        counter = group_count if is_ordinary or naming == "2.14" else held
        group_count += is_ordinary or naming == "2.14"
        held += is_member
        if is_member and len(step.ranks) > 1:
            calls.append(Call(number, step, counter))
            if not bound or step.kind != "device":
                yield (step, counter), (number, counter)
        if bound and is_ordinary:
            splits += 1
            yield splits, (number, counter)


def _clashes(calls: Sequence[Sequence[Call]], device_type: str) -> list[tuple[Call, Call]]:
    on_gloo = ("device", "mixed") if device_type == "cpu" else ("mixed",)
    by_name: dict[int, dict[Ranks, Call]] = defaultdict(dict)
    for own in calls:
        for call in own:
            if call.step.kind in on_gloo:
                by_name[call.counter].setdefault(call.step.ranks, call)
    sharing = (list(groups.values()) for _, groups in sorted(by_name.items()))
    return [(first, other) for first, *others in sharing for other in others]

"""Play every rank's `new_group` calls against torch's rules, and say who would wait for whom.

The rules, from torch/distributed/distributed_c10d.py:

- An ordinary group is named by `group_count`, which every caller advances.
- A members-only group is named by a hash of its ranks and a counter. Up to torch 2.13 that is the
  number of groups that the process holds. From 2.14 it is `group_count`, which members then advance.
- gloo connects inside its constructor, so members wait there for each other under the group's name.
  It takes whoever comes under that name for a free seat, even a member of another group.
- With a device bound, an ordinary group is a split of the default one, which all ranks must join.
  torch 2.16 splits only for a group with the default one's back end. Every ordinary step has that
  back end, so 2.16 plays as 2.14 does.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Literal, NamedTuple

from mstar.mesh.layout import Ranks
from mstar.mesh.placement import Domain
from mstar.mesh.steps import Step, Strategy, creation_steps

Naming = Literal["2.13", "2.14"]
Order = Literal["planned", "interleaved", "devices_first"]

NAMINGS: tuple[Naming, ...] = ("2.13", "2.14")
ORDERS: tuple[Order, ...] = ("planned", "interleaved", "devices_first")
MEMBERS_ONLY = ("twin", "stand_in")


class TakenStep(NamedTuple):
    """A step as one rank takes it."""

    number: int  # its index in the rank's steps
    step: Step
    counter: int
    torch_ranks: Ranks | None = None  # where torch's numbers are not those of `step`

    @property
    def name(self) -> str:
        """The `group_name` that torch gives it."""
        if self.step.kind not in MEMBERS_ONLY:
            return str(self.counter)
        text = "_".join(map(str, [*(self.torch_ranks or self.step.ranks), self.counter]))
        return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


class Wait(NamedTuple):
    """Ranks that are stuck in one place for good."""

    ranks: list[int]
    call: TakenStep
    inside: Literal["gloo", "split"]
    absent: list[int]


@dataclass(frozen=True)
class Outcome:
    calls: list[
        list[TakenStep]
    ]  # by rank: the groups that it makes with others, whether or not it gets that far
    waits: list[Wait]
    clashes: list[
        tuple[TakenStep, TakenStep]
    ]  # different gloo groups under one name, which read each other's keys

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


def check_domains(
    domains: Sequence[Domain], order: Order, strategy: Strategy, device_type: str, naming: Naming
) -> Outcome:
    """Check each failure domain as the torch world that it is. The outcome is in the config's numbers."""
    calls: dict[int, list[TakenStep]] = {}
    waits: list[Wait] = []
    clashes: list[tuple[TakenStep, TakenStep]] = []
    for domain in domains:
        groups = [domain.torch_ranks(group) for group in domain.layout.groups]
        steps = [steps_in_order(order, groups, rank, strategy) for rank in range(len(domain.ranks))]
        outcome = check_deadlock(steps, device_type, naming)
        renumbered = partial(_in_config_numbers, domain)
        calls |= {
            rank: list(map(renumbered, own)) for rank, own in zip(domain.ranks, outcome.calls, strict=True)
        }
        clashes += [(renumbered(first), renumbered(other)) for first, other in outcome.clashes]
        waits += [
            Wait(
                list(domain.config_ranks(ranks)), renumbered(call), inside, list(domain.config_ranks(absent))
            )
            for ranks, call, inside, absent in outcome.waits
        ]
    return Outcome([calls[rank] for rank in sorted(calls)], waits, clashes)


def _in_config_numbers(domain: Domain, call: TakenStep) -> TakenStep:
    step = Step(call.step.kind, domain.config_ranks(call.step.ranks))
    return TakenStep(call.number, step, call.counter, call.step.ranks)


def check_deadlock(steps: Sequence[Sequence[Step]], device_type: str, naming: Naming) -> Outcome:
    """Run each rank's `steps`, on a fresh default group, until all have finished or none can move."""
    world = range(len(steps))
    calls: list[list[TakenStep]] = [[] for _ in world]
    stops = [_stops(steps[rank], rank, device_type != "cpu", naming, calls[rank]) for rank in world]
    in_gloo: dict[tuple[object, int], dict[int, list[int]]] = defaultdict(dict)  # by name, then by seat
    # Splits go by order alone, so as many are done as the rank that is furthest behind has joined.
    joined, joiners = [0 for _ in world], Counter({0: len(world)})
    in_split: dict[int, list[int]] = defaultdict(list)
    splits_done = 0
    runnable = list(world)
    while runnable:
        rank = runnable.pop()
        stop = next(stops[rank], None)
        if isinstance(stop, TakenStep):
            members = stop.step.ranks
            name = members if stop.step.kind in MEMBERS_ONLY else len(members), stop.counter
            in_gloo[name].setdefault(members.index(rank), []).append(rank)
            if len(in_gloo[name]) == len(members):
                runnable += chain(*in_gloo.pop(name).values())
        elif stop:
            joiners[joined[rank]] -= 1
            joiners[stop] += 1
            joined[rank] = stop
            in_split[stop].append(rank)
            while not joiners[splits_done]:
                splits_done += 1
                runnable += in_split.pop(splits_done, [])

    stuck: dict[TakenStep, list[int]] = defaultdict(list)
    for rank in sorted(rank for seats in in_gloo.values() for rank in chain(*seats.values())):
        stuck[calls[rank][-1]].append(rank)
    waits = [Wait(ranks, at, "gloo", sorted(set(at.step.ranks) - set(ranks))) for at, ranks in stuck.items()]
    if ranks := [rank for rank in world if joined[rank] > splits_done]:
        call = _split_call(steps[ranks[0]], ranks[0], splits_done, naming)
        waits.append(Wait(ranks, call, "split", [rank for rank in world if joined[rank] == splits_done]))
    clashes = _clashes(calls, device_type)
    for rest in stops:  # the names that stuck ranks would have gone on to
        for _ in rest:
            pass
    return Outcome(calls, sorted(waits), clashes)


def _stops(
    steps: Sequence[Step], rank: int, bound: bool, naming: Naming, calls: list[TakenStep]
) -> Iterator[TakenStep | int]:
    """Where a rank blocks: in a gloo group, or until so many splits are done. Its groups go to `calls`."""
    group_count = held = 1  # the default group
    splits = splits_awaited = 0
    for number, step in enumerate(steps):
        is_member, is_ordinary = rank in step.ranks, step.kind not in MEMBERS_ONLY
        if not is_member and not is_ordinary:
            continue
        counter = group_count if is_ordinary or naming == "2.14" else held
        group_count += is_ordinary or naming == "2.14"
        held += is_member
        if is_member and len(step.ranks) > 1:
            on_gloo = not bound or step.kind != "device"
            if on_gloo and splits > splits_awaited:  # a run of splits is one stop
                yield (splits_awaited := splits)
            calls.append(TakenStep(number, step, counter))
            if on_gloo:
                yield calls[-1]
        splits += bound and is_ordinary
    if splits > splits_awaited:
        yield splits


def _split_call(steps: Sequence[Step], rank: int, splits_before: int, naming: Naming) -> TakenStep:
    number = [at for at, step in enumerate(steps) if step.kind not in MEMBERS_ONLY][splits_before]
    members_only = sum(step.kind in MEMBERS_ONLY and rank in step.ranks for step in steps[:number])
    return TakenStep(number, steps[number], 1 + splits_before + (members_only if naming == "2.14" else 0))


def _clashes(calls: Sequence[Sequence[TakenStep]], device_type: str) -> list[tuple[TakenStep, TakenStep]]:
    on_gloo = ("device", "mixed") if device_type == "cpu" else ("mixed",)
    by_name: dict[int, dict[Ranks, TakenStep]] = defaultdict(dict)
    for own in calls:
        for call in own:
            if call.step.kind in on_gloo:
                by_name[call.counter].setdefault(call.step.ranks, call)
    sharing = (list(groups.values()) for _, groups in sorted(by_name.items()))
    return [(first, other) for first, *others in sharing for other in others]

"""From where each rank waits to a sentence that names the cause."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mstar.mesh import name_ranks

MOST_MEETINGS = 3  # that a message names after the first


class Meeting(NamedTuple):
    """A place where ranks wait for each other."""

    key: str
    label: str
    members: list[int] | None  # None: all ranks
    failure: str = ""  # set where the members gather after their joint call has failed


class Verdict(NamedTuple):
    message: str
    missing: list[int]
    waiting: list[int]  # the ranks that are to be told
    id: str


def disagreement(facts: Mapping[int, Mapping[str, str]]) -> Verdict | None:
    """Name each field in which the ranks differ."""
    differences = []
    for field in dict.fromkeys(field for said in facts.values() for field in said):
        holders = defaultdict(list)
        for rank, said in sorted(facts.items()):
            holders[said.get(field, "unset")].append(rank)
        if len(holders) > 1:
            sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            differences.append(f"{field} ({sides})")
    if not differences:
        return None
    return Verdict(f"the ranks differ in {' and in '.join(differences)}", [], sorted(facts), uuid.uuid4().hex)


def absence(rank: int, waiting: Mapping[int, Meeting], world: Sequence[int], timeout_s: float) -> Verdict:
    """Follow who waits for whom, from `rank` to the ranks that wait for nobody."""
    meetings = {meeting.key: meeting for meeting in waiting.values()}
    present: dict[str, set[int]] = defaultdict(set)
    for other, meeting in waiting.items():
        present[meeting.key].add(other)
    absent = {key: set(meeting.members or world) - present[key] for key, meeting in meetings.items()}

    def behind(key: str) -> list[str]:
        """The meeting `key`, and those that keep its absent members busy."""
        chain = [key]
        for link in chain:
            chain += {waiting[other].key for other in absent[link] if other in waiting} - set(chain)
        return chain

    def lost(keys: Iterable[str]) -> set[int]:
        return {other for key in keys for other in absent[key]} - waiting.keys()

    chain = behind(waiting[rank].key)
    culprits = lost(chain)
    held_up = [key for key in meetings if set(others := behind(key)) & set(chain) or lost(others) & culprits]
    told = sorted(other for key in held_up for other in present[key])
    missing = lost(held_up) if culprits else set()
    failures = [meetings[key].failure for key in chain if meetings[key].failure]
    if missing:
        # A culprit is also absent from every later meeting, so the one that it was lost in comes first.
        first, *later = sorted((meetings[key] for key in held_up if absent[key] & missing), key=_earliness)
        verb = "did not finish" if first.failure else "did not reach"
        message = (
            f"{name_ranks(absent[first.key] & missing)} {verb} {first.label} within {timeout_s:g} s; "
            f"{name_ranks(present[first.key])} waited there"
        )
        for meeting in later[:MOST_MEETINGS]:
            message += (
                f"; {name_ranks(present[meeting.key])} waited at {meeting.label} "
                f"for {name_ranks(absent[meeting.key] & missing)}"
            )
    elif failures:
        message = failures[0]
    else:
        missing = absent[chain[0]]
        waits = "; ".join(
            f"{name_ranks(present[key])} waited at {meetings[key].label} for {name_ranks(absent[key])}"
            for key in chain
        )
        message = f"the ranks make their groups in conflicting orders: {waits}"
    return Verdict(message, sorted(missing), told, uuid.uuid4().hex)


def _earliness(meeting: Meeting) -> tuple[bool, bool, int, str]:
    return not meeting.failure, meeting.members is None, len(meeting.key), meeting.key  # keys count steps

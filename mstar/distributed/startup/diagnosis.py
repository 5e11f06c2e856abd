"""Diagnosis of a failed store barrier: which ranks are missing or differ. Nothing here uses the store."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mstar.mesh import name_ranks

MAX_LATER_BARRIERS = 3  # how many barriers a message names after the first


class Barrier(NamedTuple):
    """One barrier, as the ranks that wait at it record it in the store."""

    key: str
    label: str  # its name in messages, such as "the twin of (0, 2)"
    members: list[int] | None  # None: all ranks
    error: str = ""  # set on the barrier that follows a failed joint call


class BarrierFailure(NamedTuple):
    """Why a barrier failed. One rank writes it to the store, and every waiting rank raises it."""

    message: str
    missing: list[int]  # the ranks that caused it
    waiting: list[int]  # the ranks that will read it
    id: str  # names the store keys with which they acknowledge it


def diagnose_mismatch(settings: Mapping[int, Mapping[str, str]]) -> BarrierFailure | None:
    """Name each field in which the ranks differ."""
    differences = []
    for field in dict.fromkeys(field for of_rank in settings.values() for field in of_rank):
        ranks_by_value = defaultdict(list)
        for rank, of_rank in sorted(settings.items()):
            ranks_by_value[of_rank.get(field, "unset")].append(rank)
        if len(ranks_by_value) > 1:
            sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_by_value.items())
            differences.append(f"{field} ({sides})")
    if not differences:
        return None
    return BarrierFailure(
        f"the ranks differ in {' and in '.join(differences)}", [], sorted(settings), uuid.uuid4().hex
    )


def diagnose_timeout(
    rank: int, waiting: Mapping[int, Barrier], world: Sequence[int], timeout_s: float
) -> BarrierFailure:
    """Follow the wait-for graph from `rank`. The cause is the absent ranks that wait at no barrier.

    If there are none, a joint call has failed on all its members, or the ranks wait in a cycle.
    """
    barriers = {barrier.key: barrier for barrier in waiting.values()}
    present: dict[str, set[int]] = defaultdict(set)
    for other, barrier in waiting.items():
        present[barrier.key].add(other)
    absent = {key: set(barrier.members or world) - present[key] for key, barrier in barriers.items()}

    def blocking(key: str) -> list[str]:
        """The barrier `key`, and those at which its absent members wait, transitively."""
        chain = [key]
        for link in chain:
            chain += {waiting[other].key for other in absent[link] if other in waiting} - set(chain)
        return chain

    def unaccounted_for(keys: Iterable[str]) -> set[int]:
        return {other for key in keys for other in absent[key]} - waiting.keys()

    chain = blocking(waiting[rank].key)
    culprits = unaccounted_for(chain)
    blocked = [
        key
        for key in barriers
        if set(others := blocking(key)) & set(chain) or unaccounted_for(others) & culprits
    ]
    blocked_ranks = sorted(other for key in blocked for other in present[key])
    missing = unaccounted_for(blocked) if culprits else set()
    errors = [barriers[key].error for key in chain if barriers[key].error]
    if missing:
        # A culprit is also absent from every later barrier, so the message begins with the earliest.
        first, *later = sorted(
            (barriers[key] for key in blocked if absent[key] & missing), key=_creation_order
        )
        verb = "did not finish" if first.error else "did not reach"
        message = (
            f"{name_ranks(absent[first.key] & missing)} {verb} {first.label} within {timeout_s:g} s; "
            f"{name_ranks(present[first.key])} waited there"
        )
        for barrier in later[:MAX_LATER_BARRIERS]:
            message += (
                f"; {name_ranks(present[barrier.key])} waited at {barrier.label} "
                f"for {name_ranks(absent[barrier.key] & missing)}"
            )
    elif errors:
        message = errors[0]
    else:
        missing = absent[chain[0]]
        waits = "; ".join(
            f"{name_ranks(present[key])} waited at {barriers[key].label} for {name_ranks(absent[key])}"
            for key in chain
        )
        message = f"the ranks make their groups in conflicting orders: {waits}"
    return BarrierFailure(message, sorted(missing), blocked_ranks, uuid.uuid4().hex)


def _creation_order(barrier: Barrier) -> tuple[bool, bool, int, str]:
    # Keys end in the step's index, so comparing lengths first sorts them numerically.
    return not barrier.error, barrier.members is None, len(barrier.key), barrier.key

"""From the domains that run to those that are wanted, without stopping more than one change needs. Pure.

Shrinking, growing, an edit of the config and its rollback are all this one operation.
"""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from mstar.mesh import Domain
from mstar.supervisor.states import State

AT_REST = (State.SERVING, State.SPENT, State.WAITING_FOR_HOSTS)


class Moves(NamedTuple):
    retire: list[Domain]
    start: list[Domain]


def next_moves(running: Mapping[Domain, State], wanted: Sequence[Domain], absent_ranks: Set[int]) -> Moves:
    """Call it again whenever a state changes, until nothing differs."""
    stale = [domain for domain in running if domain not in wanted]
    missing = [domain for domain in wanted if domain not in running]
    taken = {rank for domain in running for rank in domain.ranks}
    start = [domain for domain in missing if taken.isdisjoint(domain.ranks)]
    startable = [domain for domain in missing if absent_ranks.isdisjoint(domain.ranks)]

    def is_useless(domain: Domain) -> bool:
        """One that is down costs nothing to end, unless it can come back sooner than its successors."""
        if not domain.instances:
            return True
        successors = [each for each in missing if not set(each.ranks).isdisjoint(domain.ranks)]
        must_stand_in = successors and set(successors).isdisjoint(startable)
        is_down = running[domain] not in (State.SERVING, State.PAUSED)
        return is_down and not (must_stand_in and absent_ranks.isdisjoint(domain.ranks))

    retire = list(filter(is_useless, stale))
    is_at_rest = not start and all(state in AT_REST for domain, state in running.items() if domain.instances)
    if is_at_rest and not retire:
        if startable:
            retire = [domain for domain in stale if not set(domain.ranks).isdisjoint(startable[0].ranks)]
        elif not missing:  # last of all go those that nothing replaces
            retire = stale
    return Moves(retire, start)

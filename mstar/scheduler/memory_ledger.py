"""The memory ledger: what the running requests have reserved on each rank. Pure.

A rank runs one step at a time. So requests fit together if each one's peak fits beside what the others hold
between their steps, and an image can run between the steps of a video that fills most of the device.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

from mstar.memory.plan import MemoryPlan, Planner, RankPlan, Settled
from mstar.mesh import Domain, Layout
from mstar.models.memory import Usage
from mstar.scheduler.routing import Binding, Replica
from mstar.scheduler.ticket import Ticket
from mstar.supervisor.states import State


class MemoryLedger:
    def __init__(self, limit_of: Callable[[int], int | None], settled: Mapping[int, Settled] = {}) -> None:
        self.waiting: set[Ticket] = set()
        self._limit_of, self._settled = limit_of, settled
        self._planner: Planner | None = None  # None while nothing is limited
        self._layouts: dict[int, Layout] = {}  # by domain
        self._plans: dict[int, MemoryPlan | None] = {}
        self._reserved: dict[Binding, tuple[Ticket, dict[int, Usage]]] = {}  # by rank

    def use(self, planner: Planner | None) -> None:
        self._planner, self._plans = planner if planner and planner.requests else None, {}

    def set_state(self, domain: Domain, state: State) -> None:
        self._layouts[domain.index] = domain.layout
        self._plans.pop(domain.index, None)  # its host may have come back with other devices
        if state is State.RETIRED:
            del self._layouts[domain.index]

    def nodes_of(self, ticket: Ticket) -> Collection[str]:
        """Return the nodes on which a request must reserve memory."""
        requests = self._planner and self._planner.requests
        return requests.nodes_of(self._shape_of(ticket)) if requests else ()

    def is_next(self, ticket: Ticket) -> bool:
        """They take turns in the queue's order, so that small requests cannot starve a large one."""
        return all(ticket.position <= each.position for each in self.waiting)

    def fits_alone(self, ticket: Ticket, replica: Replica) -> bool:
        shape = self._shape_of(ticket)
        return all(each.fits(shape) for each in self._ranks_of(ticket, replica).values())

    def has_room(self, ticket: Ticket, replica: Replica) -> bool:
        if not (ranks := self._ranks_of(ticket, replica)):
            return True
        others: dict[int, dict[Ticket, Usage]] = defaultdict(dict)
        for holder, usages in self._reserved.values():
            for rank in ranks.keys() & usages.keys() if holder is not ticket else ():
                others[rank][holder] = usages[rank]
        shape = self._shape_of(ticket)
        return all(
            each.fits(shape) and fit_together([each.usage(shape), *others[rank].values()], each.room)
            for rank, each in ranks.items()
        )

    def reserve(self, ticket: Ticket, binding: Binding) -> None:
        if ranks := self._ranks_of(ticket, binding.replica):
            shape = self._shape_of(ticket)
            self._reserved[binding] = ticket, {rank: each.usage(shape) for rank, each in ranks.items()}

    def release(self, binding: Binding) -> None:
        self._reserved.pop(binding, None)

    def pieces(self, ticket: Ticket, node: str, replicas: Collection[Replica]) -> int:
        """Enough for any of `replicas` that it can run on, since a call may move from one to another."""
        shape = self._shape_of(ticket)
        ranks = (self._ranks_of(ticket, each).values() for each in replicas if self.fits_alone(ticket, each))
        return max((each.usage(shape).pieces.get(node, 1) for plans in ranks for each in plans), default=1)

    def describe_shortage(self, ticket: Ticket, replica: Replica) -> str:
        plan, shape = self._plans[replica.domain], self._shape_of(ticket)
        assert plan
        return plan.describe_shortage(plan.tightest(replica.ranks, shape), shape)

    def _shape_of(self, ticket: Ticket) -> Hashable:
        requests = self._planner and self._planner.requests
        return requests.shape_of(ticket.accepted.job) if requests else None

    def _ranks_of(self, ticket: Ticket, replica: Replica) -> dict[int, RankPlan]:
        """No ranks for a node that it did not reserve. Turned away there, it would start over without end."""
        if not self._planner or replica.node not in self.nodes_of(ticket):
            return {}
        if replica.domain not in self._plans:
            self._plans[replica.domain] = self._planner.plan(
                self._layouts[replica.domain], self._limit_of, self._settled
            )
        plan = self._plans[replica.domain]
        return {rank: plan.ranks[rank] for rank in replica.ranks} if plan else {}


def fit_together(usages: list[Usage], room: int | None) -> bool:
    if room is None or len(usages) == 1:
        return True
    return sum(each.held for each in usages) + max(_bursts(usages), default=0) <= room


def _bursts(usages: list[Usage]) -> Iterator[int]:
    """What each phase's steps take beyond all that is held, while others are in their exclusive phases."""
    for at, own in enumerate(usages):
        kept: Counter[str] = Counter()
        for other in usages[:at] + usages[at + 1 :]:
            kept |= Counter(other.exclusive)
        for phase, peak in own.phases.items():
            yield peak - own.between_steps + kept.total() - kept[phase]

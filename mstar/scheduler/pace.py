"""Which replica is slower than its peers, as a throttled GPU or a failing link makes it. Pure."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable

from mstar.scheduler.dispatcher import Step
from mstar.scheduler.routing import Replica

WINDOW_S = 1800  # which holds some steps of the longest videos
FEWEST_SAMPLES = 5
MOST_SAMPLES = 16
MOST_KINDS = 256


def kind_of(step: Step) -> Hashable:
    """Steps of one kind take about as long, so a replica that gets the large requests does not seem slow."""
    cost, size = (
        sum(call.ticket.accepted.cost for call in step.calls),
        sum(len(call.args) for call in step.calls),
    )
    return step.name, len(step.calls), _bucket(cost), _bucket(size + 256)


def _bucket(amount: float) -> int:
    return round(4 * math.log2(amount)) if 0 < amount < math.inf else 0


class Paces:
    def __init__(self) -> None:
        self._samples: dict[Replica, dict[Hashable, deque[tuple[float, float]]]] = defaultdict(dict)

    def record(self, replica: Replica, kind: Hashable, seconds: float, now: float) -> None:
        kinds = self._samples[replica]
        kinds[kind] = kinds.pop(kind, deque(maxlen=MOST_SAMPLES))  # the latest kind comes last
        kinds[kind].append((now, seconds))
        if len(kinds) > MOST_KINDS:
            del kinds[next(iter(kinds))]

    def forget(self, domain: int) -> None:
        for replica in [each for each in self._samples if each.domain == domain]:
            del self._samples[replica]

    def slowdowns(self, now: float) -> dict[Replica, float]:
        """Each one's time for its recent steps, over what its fastest peer takes for the same.

        Peers run the same node on as many ranks. One with no kind of step in common with a peer is left out.
        """
        usual = {replica: self._usual_seconds(replica, now) for replica in self._samples}
        found = {}
        for replica, own in usual.items():
            peers = [usual[each] for each in usual if each != replica and _are_peers(each, replica)]
            shared = [kind for kind in own if any(kind in peer for peer in peers)]
            fastest = sum(min(each.get(kind, math.inf) for each in (own, *peers)) for kind in shared)
            if fastest:
                found[replica] = sum(own[kind] for kind in shared) / fastest
        return found

    def _usual_seconds(self, replica: Replica, now: float) -> dict[Hashable, float]:
        """The upper quartile: the step cache skips about half of the steps, and a compile slows only one."""
        usual = {}
        for kind, samples in self._samples[replica].items():
            recent = sorted(seconds for at, seconds in samples if now - at < WINDOW_S)
            if len(recent) >= FEWEST_SAMPLES:
                usual[kind] = recent[3 * (len(recent) - 1) // 4]
        return usual


def _are_peers(one: Replica, other: Replica) -> bool:
    return one.node == other.node and len(one.ranks) == len(other.ranks)

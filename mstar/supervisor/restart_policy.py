"""The restart policy of one failure domain: whether a fault is the device's, and what to do next.

A fault with no request in sight is the device's, and is *charged* to `max_restarts` at once. One that
struck while a request was running stays *open*, since the request may be the cause:

- Any request that then succeeds on those ranks closes it, at no charge.
- If a request that had the domain to itself succeeds on another try, it was the device's after all. That
  does not go for a stall, since a step may be just about as slow as its deadline.
- Two open faults put the domain in doubt. It serves again only after a canary, a request that is known
  to be good. A restart that fails, in the canary or before, charges all open faults.
- With no canary to try, open faults count as charged once no one request explains them all.

A fault counts for an hour, and for as long as the domain has not got over it: a large model may take
longer than that to fail `max_restarts` times.

Pure: faults, successes and the time in, decisions out.
"""

from collections.abc import Set
from dataclasses import dataclass

from mstar.supervisor.fault import Fault, FaultKind

WINDOW_S = 3600
OPEN_FAULTS_TO_DOUBT = 2
BACKOFF_S = (0.5, 30.0)  # the first delay, which doubles, and the longest
SLOW_RETRY_S = (60.0, 900.0)


@dataclass(frozen=True)
class Evidence:
    """What the scheduler knows of the requests whose steps may have caused a fault."""

    requests: frozenset[int] = frozenset()
    fingerprints: frozenset[str] = frozenset()
    was_alone: bool = False  # one request had the domain to itself
    is_abandoned: bool = False  # all their clients had left
    has_canary: bool = False


@dataclass(frozen=True)
class Decision:
    is_spent: bool
    delay_s: float


@dataclass
class _Record:
    at: float
    fault: Fault
    evidence: Evidence
    is_open: bool
    is_charged: bool
    is_failed_start: bool  # until the domain serves again

    def counts_at(self, now: float) -> bool:
        return now - self.at < WINDOW_S or self.is_open or self.is_failed_start


class RestartPolicy:
    def __init__(self, max_restarts: int) -> None:
        self.max_restarts = max_restarts
        self._records: list[_Record] = []
        self._doubted: frozenset[int] = frozenset()  # ranks
        self._has_canary = False
        self._canary_was_inconclusive = False
        self._failed_starts = 0
        self._slow_retries = 0

    @property
    def is_spent(self) -> bool:
        """Whether the restarts are used up. That holds during a slow retry, until the domain serves again."""
        return self._slow_retries > 0

    @property
    def ranks_to_probe(self) -> frozenset[int]:
        """The ranks that a canary must run on before the domain serves. Mostly there are none."""
        return self._doubted if self._has_canary else frozenset()

    def charged(self, now: float) -> int:
        """The faults that count against `max_restarts`."""
        recent = [each for each in self._records if each.counts_at(now)]
        # A step that outlasts its client's patience is most likely just slow.
        unexplained = [
            each
            for each in recent
            if each.is_open
            and not each.is_charged
            and not (each.fault.kind is FaultKind.STALLED and each.evidence.is_abandoned)
        ]
        can_tell = self._has_canary and not self._canary_was_inconclusive
        if (
            can_tell
            or not unexplained
            or frozenset.intersection(*(e.evidence.fingerprints for e in unexplained))
        ):
            unexplained = []
        return sum(each.is_charged for each in recent) + len(unexplained)

    def record_fault(self, now: float, fault: Fault, evidence: Evidence, *, was_serving: bool) -> Decision:
        if fault.kind is FaultKind.CHECKPOINT_CHANGED:
            return self.give_up()
        self._records = [each for each in self._records if each.counts_at(now)]
        self._has_canary = evidence.has_canary
        if fault.kind is not FaultKind.LEADER_PAUSED:
            is_open = was_serving and bool(evidence.requests)
            self._records.append(_Record(now, fault, evidence, is_open, not is_open, not was_serving))
            self._failed_starts += not was_serving
        open_records = [each for each in self._records if each.is_open]
        for record in open_records:
            record.is_charged |= self._failed_starts > 0
        if len(open_records) >= OPEN_FAULTS_TO_DOUBT:
            self._doubted = frozenset(open_records[-1].fault.ranks)
        if self.is_spent or self.charged(now) > self.max_restarts:
            return self.give_up()
        setbacks = self._failed_starts + max(0, len(open_records) - 1)
        return Decision(False, _doubling(setbacks, *BACKOFF_S) if setbacks else 0.0)

    def give_up(self) -> Decision:
        """Spend the budget whatever is left of it, as for a rank that cannot be killed."""
        self._slow_retries += 1
        return Decision(True, _doubling(self._slow_retries, *SLOW_RETRY_S))

    def record_success(self, request: int, ranks: Set[int]) -> None:
        """`request` has succeeded, with steps on `ranks`. They may be of other domains too."""
        for record in self._records:
            is_its_retry = record.evidence.was_alone and request in record.evidence.requests
            record.is_charged |= is_its_retry and record.fault.kind is not FaultKind.STALLED
            record.is_open &= ranks.isdisjoint(record.fault.ranks)
        if not self._doubted.isdisjoint(ranks):
            self._doubted, self._canary_was_inconclusive = frozenset(), False

    def record_serving(self) -> None:
        """The domain has started. If it is still in doubt, its canary neither succeeded there nor failed."""
        self._canary_was_inconclusive = bool(self.ranks_to_probe)
        self._failed_starts = self._slow_retries = 0
        for record in self._records:
            record.is_failed_start = False


def _doubling(count: int, first_s: float, longest_s: float) -> float:
    return min(first_s * 2.0 ** min(count - 1, 20), longest_s)

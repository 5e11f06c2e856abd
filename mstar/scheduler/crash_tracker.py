"""Which requests were running when a rank failed, and what becomes of each. Pure.

Requests are known by their fingerprint, so that a copy or a resend shares the record. One crash may be bad
luck, and getting past it wipes it. A second, with no other request in the step, means quarantine.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from mstar.protocol.ranks import OUT_OF_MEMORY
from mstar.refusal import Refused
from mstar.scheduler.dispatcher import Stage
from mstar.scheduler.ticket import Ticket
from mstar.supervisor.fault import Fault, FaultKind

REMEMBERED_S = 600  # from when the domain serves again, since a large model may restart for longer
MOST_RESTARTS_IN_PLACE = 5


@dataclass
class Crash:
    fault: Fault
    domain: int
    node: str
    stage: Stage
    requests: frozenset[int]  # every request that may have caused it
    has_canary: bool = False  # with which the domain can show that it is not to blame itself
    recovered_at: float | None = None  # when the domain served again


class CrashTracker:
    def __init__(self) -> None:
        self._crashes: dict[str, list[Crash]] = {}  # by fingerprint, oldest first

    def record(self, fingerprint: str, crash: Crash) -> None:
        self._crashes.setdefault(fingerprint, []).append(crash)

    def forget_old(self, now: float, unfinished: Iterable[str]) -> None:
        """`unfinished` are the fingerprints of the requests in the queue, whose crashes are all kept."""
        old = {
            fingerprint
            for fingerprint, crashes in self._crashes.items()
            if all(
                each.recovered_at is not None and now - each.recovered_at > REMEMBERED_S for each in crashes
            )
        }
        for fingerprint in old.difference(unfinished) if old else ():
            del self._crashes[fingerprint]

    def record_success(self, fingerprint: str) -> None:
        self._crashes.pop(fingerprint, None)

    def record_progress(self, fingerprint: str, progress: float) -> bool:
        """Returns whether the request has now got past all of its crashes, and had some."""
        if not (crashes := self._crashes.get(fingerprint)):
            return False
        crashes[:] = [crash for crash in crashes if crash.stage.progress >= progress]
        return not crashes

    def record_sound_domain(self, domain: int, now: float) -> None:
        for crashes in self._crashes.values():
            for crash in crashes:
                if crash.domain == domain and crash.recovered_at is None:
                    crash.recovered_at = now

    def record_broken_domain(self, domain: int) -> None:
        """Forget the crashes on a broken domain, since they say nothing about the requests."""
        for crashes in self._crashes.values():
            crashes[:] = [crash for crash in crashes if crash.domain != domain]

    def crashes_of(self, fingerprint: str) -> list[Crash]:
        return self._crashes.get(fingerprint, [])

    def is_quarantined(self, fingerprint: str) -> bool:
        return _is_the_cause(self.crashes_of(fingerprint)) and not self.awaits_canary(fingerprint)

    def awaits_canary(self, fingerprint: str) -> bool:
        """Whether a request is spared quarantine until the one domain that it crashed has run its canary."""
        crashes = self.crashes_of(fingerprint)
        if not _is_the_cause(crashes) or len({crash.domain for crash in crashes}) > 1:
            return False
        return crashes[-1].has_canary and crashes[-1].recovered_at is None

    def quarantine_error(self, fingerprint: str, request: int | None) -> Refused:
        *_, before, last = self.crashes_of(fingerprint)
        if before.fault.is_out_of_memory and last.fault.is_out_of_memory:
            return Refused(str(last.fault), status=500, code=OUT_OF_MEMORY, retry=False)
        has_raised_twice = before.fault.kind is last.fault.kind is FaultKind.RAISED
        if has_raised_twice and before.requests == last.requests and request in last.requests:
            return Refused(str(last.fault), status=500, code="step_failed", retry=False)
        if request in last.requests:
            message = f"this request was hit twice or more, the last time running alone: {last.fault}"
            return Refused(message, status=500, code="hit_twice", retry=False)
        message = f"this request has crashed a rank twice, and is refused for {REMEMBERED_S} s"
        return Refused(message, status=422, code="request_quarantined", retry=False)


def _is_the_cause(crashes: list[Crash]) -> bool:
    return any(len(crash.requests) == 1 and _repeats(crash, crashes[:at]) for at, crash in enumerate(crashes))


def _repeats(crash: Crash, earlier: list[Crash]) -> bool:
    if crash.fault.kind is not FaultKind.KILLED:
        return any(each.fault.kind is not FaultKind.KILLED for each in earlier)
    # A kill may be an operator's or the OOM killer's. Only the latter strikes at the same step every time.
    same_step = [each for each in earlier if each.stage == crash.stage]
    return len(same_step) > 1 or any(each.requests.isdisjoint(crash.requests) for each in same_step)


def retry_decision(ticket: Ticket, reason: str) -> Refused | None:
    """For a request that has lost its session to a fault: its error, or None where it runs again."""
    if ticket.has_streamed_unsaved_outputs:
        return Refused(f"the answer broke off: {reason}", status=500, code="interrupted", retry=True)
    if ticket.restarts_in_place >= MOST_RESTARTS_IN_PLACE:
        message = f"this request was hit twice or more, by {ticket.restarts} faults. In the last, {reason}"
        return Refused(message, status=503, code="hit_twice", retry=True)
    return None

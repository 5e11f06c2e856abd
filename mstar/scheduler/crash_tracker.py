"""Which requests were running when a rank failed, and what becomes of each. Pure.

Requests are known by their fingerprint, so that a copy or a resend shares the record. One crash may be bad
luck, and getting past it wipes it. A second, with no other request in the step, means quarantine.
"""

from dataclasses import dataclass

from mstar.scheduler.dispatcher import Stage
from mstar.scheduler.errors import Unserved
from mstar.scheduler.ticket import Ticket
from mstar.supervisor.fault import Fault, FaultKind

REMEMBERED_S = 600
MOST_RESTARTS_IN_PLACE = 5


@dataclass
class Crash:
    at: float
    fault: Fault
    domain: int
    node: str
    stage: Stage
    requests: frozenset[int]  # every request that may have caused it
    awaits_canary: bool = False  # the domain is still to show that it is not to blame itself


class CrashTracker:
    def __init__(self) -> None:
        self._crashes: dict[str, list[Crash]] = {}  # by fingerprint, oldest first

    def record(self, fingerprint: str, crash: Crash) -> None:
        remembered = {each: self.crashes_of(each, crash.at) for each in self._crashes}
        self._crashes = {each: crashes for each, crashes in remembered.items() if crashes}
        self._crashes.setdefault(fingerprint, []).append(crash)

    def record_success(self, fingerprint: str) -> None:
        self._crashes.pop(fingerprint, None)

    def record_progress(self, fingerprint: str, progress: float) -> bool:
        """Returns whether the request has now got past all of its crashes, and had some."""
        if not (crashes := self._crashes.get(fingerprint)):
            return False
        crashes[:] = [crash for crash in crashes if crash.stage.progress >= progress]
        return not crashes

    def record_sound_domain(self, domain: int) -> None:
        for crashes in self._crashes.values():
            for crash in crashes:
                crash.awaits_canary &= crash.domain != domain

    def record_broken_domain(self, domain: int) -> None:
        """Its crashes say nothing about the requests."""
        for crashes in self._crashes.values():
            crashes[:] = [crash for crash in crashes if crash.domain != domain]

    def crashes_of(self, fingerprint: str, now: float) -> list[Crash]:
        return [crash for crash in self._crashes.get(fingerprint, ()) if now - crash.at < REMEMBERED_S]

    def is_quarantined(self, fingerprint: str, now: float) -> bool:
        return _is_the_cause(self.crashes_of(fingerprint, now)) and not self.is_on_hold(fingerprint, now)

    def is_on_hold(self, fingerprint: str, now: float) -> bool:
        """It would be in quarantine, but all its crashes were on one domain, whose canary is still to run."""
        crashes = self.crashes_of(fingerprint, now)
        return _is_the_cause(crashes) and crashes[-1].awaits_canary and len({c.domain for c in crashes}) == 1

    def quarantine_error(self, fingerprint: str, request: int | None, now: float) -> Unserved:
        last = self.crashes_of(fingerprint, now)[-1]
        if request in last.requests:
            message = f"this request was hit twice or more, the last time running alone: {last.fault}"
            return Unserved(message, 500, "hit_twice", retry=False)
        message = f"this request has crashed a rank twice, and is refused for up to {REMEMBERED_S} s"
        return Unserved(message, 422, "request_quarantined", retry=False)


def _is_the_cause(crashes: list[Crash]) -> bool:
    return any(len(crash.requests) == 1 and _repeats(crash, crashes[:at]) for at, crash in enumerate(crashes))


def _repeats(crash: Crash, earlier: list[Crash]) -> bool:
    if crash.fault.kind is not FaultKind.KILLED:
        return any(each.fault.kind is not FaultKind.KILLED for each in earlier)
    # A kill may be an operator's or the OOM killer's. Only the latter strikes at the same step every time.
    same_step = [each for each in earlier if each.stage == crash.stage]
    return len(same_step) > 1 or any(each.requests != crash.requests for each in same_step)


def retry_decision(ticket: Ticket, reason: str) -> Unserved | None:
    """For a request that has lost its session to a fault: its error, or None where it runs again."""
    if ticket.is_streamed and ticket.has_unsaved_outputs:
        return Unserved(f"the answer broke off: {reason}", 500, "interrupted", retry=True)
    if ticket.restarts_in_place >= MOST_RESTARTS_IN_PLACE:
        message = f"this request was hit twice and more, by {ticket.restarts} faults. In the last, {reason}"
        return Unserved(message, 503, "hit_twice", retry=True)
    return None

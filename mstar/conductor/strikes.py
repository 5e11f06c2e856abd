"""Which requests were under way when a rank failed, kept by their content so that a resend is known."""

import time
from typing import NamedTuple

from mstar.conductor.diagnosis import Fault

REMEMBERED_S = 600


class Strike(NamedTuple):
    at: float
    fingerprint: str
    generation: int
    was_alone: bool


class Strikes:
    """One strike may be bad luck, and a success wipes it. A second, met alone, convicts."""

    def __init__(self) -> None:
        self._strikes: list[Strike] = []

    def record(self, fault: Fault, generation: int) -> set[int]:
        """Returns the generations whose faults are now pinned on a request."""
        was_alone = len(fault.suspects) == 1
        pinned = {generation} if was_alone and fault.raised_in is not None else set()
        for fingerprint in {ticket.fingerprint for ticket in fault.suspects}:
            self._strikes.append(Strike(time.monotonic(), fingerprint, generation, was_alone))
            if self.is_convicted(fingerprint):
                pinned |= {strike.generation for strike in self._against(fingerprint)}
        return pinned

    def is_suspect(self, fingerprint: str) -> bool:
        return bool(self._against(fingerprint))

    def is_convicted(self, fingerprint: str) -> bool:
        return any(strike.was_alone for strike in self._against(fingerprint)[1:])

    def acquit(self, fingerprint: str) -> None:
        self._strikes = [strike for strike in self._strikes if strike.fingerprint != fingerprint]

    def _against(self, fingerprint: str) -> list[Strike]:
        self._strikes = [strike for strike in self._strikes if time.monotonic() - strike.at < REMEMBERED_S]
        return [strike for strike in self._strikes if strike.fingerprint == fingerprint]

"""The memory budget of request bodies: each reserves its room before it is read, until it is answered."""

from collections.abc import Callable

from mstar.config import Limits
from mstar.refusal import Refused

SMALL_BYTES = 2**16  # a connection buffers this much in any case
SMALL_SHARE = 8  # small bodies have a pool of their own, of this part of the budget


class Pace:
    """When a transfer falls behind. Bytes buy time at `rate`, but never more than `patience_s` ahead."""

    def __init__(self, rate: float, patience_s: float, now: float) -> None:
        self._rate, self._patience_s = rate, patience_s
        self.due = now + patience_s

    def record(self, count: int, now: float) -> None:
        self.due = min(max(self.due, now - self._patience_s) + count / self._rate, now + self._patience_s)


class Reservation:
    """One request's room. While its body is still coming, it may be revoked."""

    def __init__(self, on_revoked: Callable[[Refused], None]) -> None:
        self.size = 0
        self.is_large = False
        self.on_revoked = on_revoked


class BodyBudget:
    def __init__(self, limits: Callable[[], Limits]) -> None:
        self._limits = limits
        self._held = {False: 0, True: 0}  # by `is_large`
        self._arriving: dict[Reservation, Pace] = {}
        self._closed_with: Callable[[], Refused] | None = None

    def begin(self, reservation: Reservation, pace: Pace) -> None:
        """Note that a body is about to be read. If it falls behind `pace`, others may take its room."""
        if self._closed_with:
            raise self._closed_with()
        self._arriving[reservation] = pace

    def arrived(self, reservation: Reservation) -> None:
        self._arriving.pop(reservation, None)

    def resize(self, reservation: Reservation, size: int, now: float) -> None:
        """Raises a 429 if there is no room. One that is alone in its pool always has room."""
        self._set(reservation, 0)
        reservation.is_large = size > SMALL_BYTES
        if reservation.is_large and not self._fits(reservation, size):
            self._revoke_laggards(reservation, size, now)
        if not self._fits(reservation, size):
            raise self._full_error()
        self._set(reservation, size)

    def release(self, reservation: Reservation) -> None:
        self.arrived(reservation)
        self._set(reservation, 0)

    def close(self, error: Callable[[], Refused]) -> None:
        """Refuse the bodies that are still coming, and all later ones."""
        self._closed_with = error
        for reservation in list(self._arriving):
            self._revoke(reservation, error())

    def _revoke_laggards(self, needy: Reservation, size: int, now: float) -> None:
        behind = [each for each, pace in self._arriving.items() if each.size and pace.due < now]
        for laggard in sorted(behind, key=lambda each: self._arriving[each].due):
            if not self._fits(needy, size):
                self._revoke(laggard, self._full_error(", and this one was coming too slowly to wait for"))

    def _revoke(self, reservation: Reservation, error: Refused) -> None:
        self.release(reservation)
        reservation.on_revoked(error)

    def _fits(self, reservation: Reservation, size: int) -> bool:
        limit = self._limits().max_total_body_bytes // (1 if reservation.is_large else SMALL_SHARE)
        held = self._held[reservation.is_large]
        return not held or held + size <= limit

    def _set(self, reservation: Reservation, size: int) -> None:
        self._held[reservation.is_large] += size - reservation.size
        reservation.size = size

    def _full_error(self, more: str = "") -> Refused:
        limit = self._limits().max_total_body_bytes
        message = f"other requests' bodies fill the {limit} bytes of limits.max_total_body_bytes{more}"
        return Refused(message, status=429, code="server_busy", retry=True)

"""Reading one request's body, within its size limit, its deadline and the budget."""

import asyncio
import time

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from mstar.models import Refused
from mstar.server.budget import SMALL_BYTES, BodyBudget, Pace, Reservation

SILENCE_S = 60.0
LEAST_RATE = 1024  # bytes a second
# A body that is slower than this keeps its room only while no other needs it.
BRISK_RATE = 2**18
BRISK_SILENCE_S = 2.0


def too_large(limit: int) -> Refused:
    message = f"the body is larger than {limit} bytes (limits.max_body_bytes)"
    return Refused(message, status=413, code="body_too_large")


class Body:
    """Whoever makes it must `release` it."""

    def __init__(self, receive: Receive, declared: int, limit: int, budget: BodyBudget) -> None:
        self.declared = declared  # 0 for a chunked one
        self._receive, self._limit, self._budget = receive, limit, budget
        self._reservation = Reservation(self._interrupt)
        self._deadline: asyncio.Timeout | None = None
        self._refusal: Refused | None = None

    @property
    def is_large(self) -> bool:
        return self._reservation.is_large

    async def read(self) -> bytearray:
        brisk = Pace(BRISK_RATE, BRISK_SILENCE_S, time.monotonic())
        least = Pace(LEAST_RATE, SILENCE_S, time.monotonic())
        self._budget.begin(self._reservation, brisk)
        data, has_more = bytearray(), True
        try:
            self._make_room(self.declared)
            while has_more:
                piece, has_more = await self._next_piece(least.due - time.monotonic())
                self._make_room(len(data) + len(piece))
                data += piece
                for pace in (brisk, least):
                    pace.record(len(piece), time.monotonic())
        finally:
            self._budget.arrived(self._reservation)
        return data

    def keep(self, size: int) -> None:
        """What was parsed from it takes `size` bytes, until the request is answered."""
        self._budget.resize(self._reservation, size, time.monotonic())

    def release(self) -> None:
        self._budget.release(self._reservation)

    def _make_room(self, size: int) -> None:
        if size > self._limit:
            raise too_large(self._limit)
        if size > max(SMALL_BYTES, self._reservation.size):  # small ones that never come then block nobody
            self.keep(size)

    async def _next_piece(self, seconds: float) -> tuple[bytes, bool]:
        try:
            async with asyncio.timeout(seconds) as self._deadline:
                message = await self._receive()
        except TimeoutError:
            why = f"the body fell {SILENCE_S:g} s behind the least rate, {LEAST_RATE} bytes a second"
            raise self._refusal or Refused(why, status=408) from None
        finally:
            self._deadline = None
        if self._refusal:
            raise self._refusal
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return message.get("body", b""), message.get("more_body", False)

    def _interrupt(self, refusal: Refused) -> None:
        self._refusal = refusal
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

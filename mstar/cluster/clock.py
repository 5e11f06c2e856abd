"""The clock that deadlines go by."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

TICK_S = 0.25
REMINDER_S = 30  # how often a long wait says in the log what it is waiting for


class Clock:
    """Stands still while this process is paused, so that no rank misses a deadline because of that.

    Someone is always in `until`, which reads it every tick; a longer gap is therefore a pause.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._seen = 0.0
        self._read_at = monotonic()
        self._changed = asyncio.Event()
        self._last_pause = (-math.inf, 0.0)  # when it ended and how long it was

    def now(self) -> float:
        before, self._read_at = self._read_at, self._monotonic()
        self._seen += min(self._read_at - before, 2 * TICK_S)
        if self._read_at - before > 2 * TICK_S:
            self._last_pause = self._seen, self._read_at - before
        return self._seen

    def recent_pause_s(self) -> float:
        """The length of a pause that has just ended, or 0."""
        now = self.now()
        ended_at, seconds = self._last_pause
        return seconds if now - ended_at < 8 * TICK_S else 0.0

    def notify(self) -> None:
        """Have every `until` look again at once."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Whether `condition` came true within `seconds`."""
        deadline = self.now() + seconds
        while not condition():
            left = deadline - self.now()
            if left <= 0:
                return False
            await self.tick(left)
        return True

    async def tick(self, at_most_s: float = TICK_S) -> None:
        """Wait until `notify` is called, or a tick has passed."""
        await wait_at_most(self._changed, min(at_most_s, TICK_S))

    async def sleep(self, seconds: float) -> None:
        await self.until(lambda: False, seconds)


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    """Not `asyncio.wait_for`, which in Python 3.11 swallows a cancellation that comes with the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()

"""Lanes for the work on requests before the queue: few at once, and light ones never behind heavy ones.

The memory bound in README.md counts on it, since a body takes many times its size while it is parsed.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from mstar.refusal import Refused

PARSED_AT_ONCE = 1  # parsing holds the GIL, so more would only delay the event loop
CHECKED_AT_ONCE = 4
THREADS = 2 * (PARSED_AT_ONCE + CHECKED_AT_ONCE)
PATIENCE_S = 60.0
REST_S = 0.05  # after heavy work, which may have held the GIL, the event loop has it alone


class Lanes:
    """One for heavy requests and one for light ones."""

    def __init__(self, work: str, at_once: int) -> None:
        self._work = work
        self._lanes = {is_heavy: asyncio.Semaphore(at_once) for is_heavy in (False, True)}

    @contextlib.asynccontextmanager
    async def turn(self, is_heavy: bool) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(PATIENCE_S):
                await self._lanes[is_heavy].acquire()
        except TimeoutError:
            message = f"the request has waited {PATIENCE_S:g} s for its turn to be {self._work}"
            raise Refused(message, status=429, code="server_busy", retry=True) from None
        loop = asyncio.get_running_loop()
        began = loop.time()
        try:
            yield
        finally:
            if is_heavy:
                loop.call_later(min(REST_S, loop.time() - began), self._lanes[is_heavy].release)
            else:
                self._lanes[is_heavy].release()

"""The KV budget of one replica."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Budget:
    """Requests get their room in order of arrival, so that small ones cannot starve a large one."""

    def __init__(self, tokens: int) -> None:
        self.free = tokens
        self._waiting: dict[asyncio.Event, int] = {}

    @contextlib.asynccontextmanager
    async def reserve(self, tokens: int) -> AsyncIterator[None]:
        """Does not yield to the event loop where there is room."""
        granted = asyncio.Event()
        self._waiting[granted] = tokens
        self._grant()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self.free += tokens
            else:
                del self._waiting[granted]
            self._grant()

    def _grant(self) -> None:
        for granted, tokens in list(self._waiting.items()):
            if tokens > self.free:
                return
            self.free -= self._waiting.pop(granted)
            granted.set()

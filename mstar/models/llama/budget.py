"""Admission control for the KV cache of one replica, counted in tokens."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class KVBudget:
    """Reservations are granted in FIFO order, so that small ones cannot starve a large one."""

    def __init__(self, tokens: int) -> None:
        self.free = tokens
        self._waiting: dict[asyncio.Event, int] = {}

    @contextlib.asynccontextmanager
    async def reserve(self, tokens: int) -> AsyncIterator[None]:
        """Hold `tokens` for the block. If they are free, it enters without yielding to the event loop."""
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

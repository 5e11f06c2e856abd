"""`Budget`: something of one replica that flows take turns at, such as its KV cache or its decoder."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Budget:
    """Reservations are granted in FIFO order, so that small ones cannot starve a large one."""

    def __init__(self, size: int) -> None:
        self.free = size
        self._waiting: dict[asyncio.Event, int] = {}

    @contextlib.asynccontextmanager
    async def reserve(self, amount: int) -> AsyncIterator[None]:
        """Hold `amount` for the block. If it is free, it enters without yielding to the event loop."""
        granted = asyncio.Event()
        self._waiting[granted] = amount
        self._grant()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self.free += amount
            else:
                del self._waiting[granted]
            self._grant()

    def _grant(self) -> None:
        for granted, amount in list(self._waiting.items()):
            if amount > self.free:
                return
            self.free -= self._waiting.pop(granted)
            granted.set()

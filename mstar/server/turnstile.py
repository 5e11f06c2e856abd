"""Keeping each turn of the event loop short, however many connections have something to say."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable

TURN_S = 0.005
MOST_PASSES = 16  # each may begin a request, whose own work is not timed


class Turnstile:
    """What does not fit in this turn waits in a line. The lines alternate, so a short one is quick."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, OrderedDict[Callable[[], None], None]] = {}
        self._passes = 0
        self._ends_at = 0.0

    def has_time(self) -> bool:
        return time.monotonic() < self._ends_at

    def enter(self, line: Hashable, work: Callable[[], None]) -> None:
        if self._is_open() and not self._lines:
            self._let_through(work)
        else:
            self._lines.setdefault(line, OrderedDict())[work] = None

    def leave(self, work: Callable[[], None]) -> None:
        """Leave the lines, or connections that come and go quickly would make them grow without end."""
        for line, waiting in list(self._lines.items()):
            waiting.pop(work, None)
            if not waiting:
                del self._lines[line]

    def _is_open(self) -> bool:
        return not self._passes or (self._passes < MOST_PASSES and self.has_time())

    def _let_through(self, work: Callable[[], None]) -> None:
        if not self._passes:
            self._ends_at = time.monotonic() + TURN_S
            asyncio.get_running_loop().call_soon(self._begin_turn)
        self._passes += 1
        work()

    def _begin_turn(self) -> None:
        self._passes = 0
        while self._lines and self._is_open():
            waiting = self._lines.pop(line := next(iter(self._lines)))
            work, _ = waiting.popitem(last=False)
            if waiting:
                self._lines[line] = waiting
            self._let_through(work)

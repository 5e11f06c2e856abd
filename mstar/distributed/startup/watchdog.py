"""A watchdog for start-up calls that can block past their own timeout."""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from mstar.distributed.errors import GroupStartupError

T = TypeVar("T")

# Added to each deadline, so that a call's own timeout, with its more specific error, fires first.
GRACE_S = 2.0


class Watchdog:
    """Runs start-up on a thread, and stops waiting for it when one stage overruns.

    A store whose process is frozen blocks its clients past their timeout, and ncclCommSplit cannot be
    interrupted. The thread is then abandoned. Should it wake, its next `set_deadline` raises.
    """

    def __init__(self, timeout_s: float) -> None:
        self._changed = threading.Condition()
        self._timeout_s = timeout_s
        self._deadline = math.inf
        self._overrun = GroupStartupError(f"group start-up did not begin within {timeout_s:g} s")
        self._thread: threading.Thread | None = None
        self.expired = False

    @property
    def has_stuck_thread(self) -> bool:
        return self.expired and self._thread is not None and self._thread.is_alive()

    def set_deadline(self, seconds: float, overrun: GroupStartupError) -> None:
        """Begin a stage. If no other begins within `seconds`, `run` raises `overrun`."""
        with self._changed:
            if self.expired:
                raise self._overrun
            deadline = time.monotonic() + seconds + GRACE_S
            if deadline < self._deadline:
                self._changed.notify()
            self._deadline, self._overrun = deadline, overrun

    def run(self, work: Callable[[], T]) -> T:
        results: list[T] = []
        errors: list[BaseException] = []

        def attempt() -> None:
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)
            with self._changed:
                self._changed.notify()

        thread = self._thread = threading.Thread(target=attempt, name="mstar-group-startup", daemon=True)
        with self._changed:
            self._deadline = time.monotonic() + self._timeout_s + GRACE_S
            thread.start()
            try:
                while not results and not errors:
                    left = self._deadline - time.monotonic()
                    if left <= 0:
                        raise self._overrun
                    self._changed.wait(left)
            except BaseException:  # Ctrl-C too
                self.expired = True
                raise
        thread.join(GRACE_S)
        if errors:
            raise errors.pop()
        return results.pop()

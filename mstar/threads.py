"""Blocking work that must not hold up the server's exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def on_daemon_thread(work: Callable[[], T]) -> T:
    """Run `work` on a daemon thread. `asyncio.to_thread`'s pool would be waited for at exit."""
    return await asyncio.wrap_future(start_daemon_thread(work))


def start_daemon_thread(work: Callable[[], T]) -> Future[T]:
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return done

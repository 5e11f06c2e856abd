"""Blocking work that must not hold up the server's exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


async def on_daemon_thread(work: Callable[[], None]) -> None:
    """As `asyncio.to_thread`, whose pool would be waited for at exit."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    await asyncio.wrap_future(done)

"""The life cycle of one host's process, leader or follower: run, drain on a signal, exit."""

import asyncio
import logging
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec import structs

from mstar.cluster.errors import Fatal
from mstar.cluster.local import LocalHost
from mstar.config import ConfigError, DeploymentConfig
from mstar.protocol.hosts import Health

log = logging.getLogger("mstar.conductor")


class HostProcess(ABC):
    def __init__(self, config: DeploymentConfig, local: LocalHost) -> None:
        self.config = config
        self.local = local
        self.clock = local.clock
        self.failure: Fatal | None = None
        self.draining = False
        self.must_stop = False
        self.has_stopped = False  # all that is left is to end the ranks
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    def current_health(self) -> Health:
        """The health of the mesh, whatever becomes of this process."""

    @abstractmethod
    async def work(self) -> None:
        """Keep the ranks running. Returns when there is no more to do, or raises `Fatal`."""

    @abstractmethod
    def is_drained(self) -> bool: ...

    @abstractmethod
    def notify_shutdown(self) -> None:
        """Tell clients and other hosts that this is the end."""

    def health(self) -> Health:
        health = self.current_health()
        if self.failure:
            return structs.replace(
                health, status="failed", groups_ready=False, ranks_ready=0, reason=self.failure.reason
            )
        if self.draining:
            trouble = f", but {health.reason}" if health.status in ("recovering", "degraded") else ""
            reason = f"the server is finishing its requests to stop{trouble}"
            return structs.replace(health, status="draining", reason=reason)
        return health

    def drain(self) -> None:
        if not self.draining:
            log.info("draining: running requests finish, and a second signal stops at once")
            self.draining = True
            self.clock.notify()

    def stop(self) -> None:
        self.draining = True
        self.must_stop = True
        self.clock.notify()

    def handle_signals(self) -> None:
        """The first SIGTERM or Ctrl-C drains, and the second stops at once."""
        responses = iter([self.drain])
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, lambda: next(responses, self.stop)())
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # a closed terminal, unless under nohup
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self.drain)

    def keep_running(self, work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        """Start a background task. If it raises, the server fails, and so is never green without it."""
        task = asyncio.create_task(work, name=name)
        task.add_done_callback(self._task_ended)
        self._tasks.add(task)
        return task

    async def run(self, has_clients: Callable[[], bool] = lambda: False) -> None:
        """Work until drained or failed, then end the ranks. A drain also waits while `has_clients()`."""
        self.keep_running(self.local.run(), "the host's reader")
        work = self.keep_running(self.work(), "the supervisor")
        await self.clock.until(lambda: work.done() or self.failure or self.draining)
        is_in_time = await self.clock.until(
            lambda: (
                work.done() or self.failure or self.must_stop or (self.is_drained() and not has_clients())
            ),
            self.config.drain_timeout_s,
        )
        if not is_in_time:
            log.warning("still not drained after %g s (drain_timeout_s)", self.config.drain_timeout_s)
        self.draining = self.has_stopped = True
        work.cancel()
        await asyncio.wait([work])
        self.notify_shutdown()
        await self.local.end_ranks(self.local.ranks, patience_s=2)
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks | {work})

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConfigError):
            error = Fatal.bad_config(str(error))
        if isinstance(error, Fatal):
            self.failure = self.failure or error
        elif error:
            log.error("%s died", task.get_name(), exc_info=error)
            reason = f"a background task of the server, {task.get_name()}, died"
            self.failure = self.failure or Fatal(reason, f"{reason}: {type(error).__name__}: {error}")
        self.clock.notify()

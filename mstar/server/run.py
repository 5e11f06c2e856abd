"""Running the HTTP server beside the host that it speaks for."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import uvicorn

from mstar.cluster.clock import REMINDER_S, TICK_S
from mstar.cluster.follower import Follower
from mstar.cluster.host_process import HostProcess
from mstar.conductor.conductor import NOT_BEGUN, Conductor
from mstar.jobs.service import JobService
from mstar.refusal import Refused
from mstar.server import lanes
from mstar.server.app import follower_app, leader_app
from mstar.server.budget import BodyBudget
from mstar.server.connection import Connection
from mstar.server.connection_table import MOST_CONNECTIONS, ConnectionTable, Phase, capacity_for
from mstar.server.process import favour_the_event_loop, raise_descriptor_limit, return_freed_memory
from mstar.server.recorder import Recorder
from mstar.server.settings import HttpSettings
from mstar.server.turnstile import Turnstile

log = logging.getLogger("mstar.server")

# A failed server answers for a moment more, so that a probe can read the reason.
FAILED_LINGER_S = 1.0
LAST_REPLIES_S = 2.0
BACKLOG = 4096
MOST_ACCEPTED_AT_ONCE = 128
FILE_THREADS = 8
PONG_S = 600  # a simulator that loads a scene may hold its GIL for minutes, and its client never reconnects


class _Server(uvicorn.Server):
    def __init__(
        self, recorder: Recorder, table: ConnectionTable[Connection], settings: HttpSettings
    ) -> None:
        self._table = table
        self._budget: BodyBudget = recorder.app.state.budget
        protocol: Any = partial(Connection, table, Turnstile(), recorder)
        # asyncio accepts this many at once, and the table can shed them only a few turns of the loop later.
        at_once = min(MOST_ACCEPTED_AT_ONCE, table.capacity // 16)
        super().__init__(
            uvicorn.Config(
                recorder,
                http=protocol,
                backlog=at_once,
                timeout_keep_alive=settings.keep_alive_s,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="websockets-sansio",
                ws_max_size=recorder.app.state.process.config.limits.max_body_bytes,
                ws_per_message_deflate=False,
                ws_ping_timeout=PONG_S,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)  # asyncio has cut the kernel's queue to the same number

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # a signal drains the host, and the port closes only after that

    async def serve_beside(
        self, process: HostProcess, listener: socket.socket, has_clients: Callable[[], bool] = lambda: False
    ) -> None:
        serving = asyncio.create_task(self.serve([listener]))
        serving.add_done_callback(lambda _: process.stop())
        process.keep_running(self._enforce_deadlines(process), "the watch on connections")
        await process.run(has_clients)
        if process.failure and process.failure.exit_code == 1:
            await process.clock.until(lambda: process.must_stop, FAILED_LINGER_S)
        self.should_exit = True
        await asyncio.wait([serving], timeout=LAST_REPLIES_S)
        for connection in list(self.server_state.connections):  # clients that neither read nor leave
            connection.transport.abort()
        await asyncio.wait([serving], timeout=LAST_REPLIES_S)
        if serving.done():
            serving.result()

    async def _enforce_deadlines(self, process: HostProcess) -> None:
        warned_at = -float("inf")
        while True:
            await asyncio.sleep(TICK_S)
            if process.draining:
                self._budget.close(lambda: Refused(NOT_BEGUN, status=503, code="draining", retry=True))
            for connection in self._table.overdue(now := time.monotonic(), is_draining=process.draining):
                if self._table.phase_of(connection) is Phase.UNREAD and now - warned_at > REMINDER_S:
                    warned_at = now
                    log.warning("a client has stopped reading its reply, and is cut off")
                connection.cut_off()


def _prepare_process(process: HostProcess, settings: HttpSettings) -> ConnectionTable[Connection]:
    favour_the_event_loop()
    return_freed_memory()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(lanes.THREADS + FILE_THREADS))
    for library in ("uvicorn.error", "python_multipart"):  # they warn of each malformed request
        logging.getLogger(library).setLevel(logging.ERROR)
    descriptors = raise_descriptor_limit()
    if (capacity := capacity_for(descriptors, process.config.world_size)) < MOST_CONNECTIONS:
        log.info(
            "the limit of %d open files (ulimit -n) leaves room for %d connections", descriptors, capacity
        )
    return ConnectionTable(capacity, settings.keep_alive_s)


async def serve_leader(conductor: Conductor, listener: socket.socket, settings: HttpSettings) -> None:
    jobs = JobService.for_server(conductor, listener.getsockname()[1])
    table = _prepare_process(conductor, settings)
    server = _Server(leader_app(conductor, jobs, settings, table.is_crowded), table, settings)
    if jobs:
        conductor.keep_running(jobs.run(), "the runner of video jobs")
    try:
        await server.serve_beside(conductor, listener, table.is_answering)
    finally:
        if jobs:
            await jobs.close()


async def serve_follower(follower: Follower, listener: socket.socket, settings: HttpSettings) -> None:
    table = _prepare_process(follower, settings)
    await _Server(follower_app(follower, settings, table.is_crowded), table, settings).serve_beside(
        follower, listener
    )

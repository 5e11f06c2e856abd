"""Running the HTTP server beside the host that it speaks for."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator

import uvicorn
from fastapi import FastAPI

from mstar.cluster.follower import Follower
from mstar.cluster.host_process import HostProcess
from mstar.conductor.conductor import Conductor
from mstar.jobs.service import JobService
from mstar.server.app import follower_app, leader_app

# A failed server answers for a moment more, so that a probe can read the reason.
FAILED_LINGER_S = 1.0
LAST_REPLIES_S = 2.0


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # a signal drains the host, and the port closes only after that

    @property
    def is_answering(self) -> bool:
        return bool(self.server_state.tasks)

    async def serve_beside(
        self, process: HostProcess, listener: socket.socket, has_clients: Callable[[], bool] = lambda: False
    ) -> None:
        serving = asyncio.create_task(self.serve([listener]))
        serving.add_done_callback(lambda _: process.stop())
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


async def serve_leader(conductor: Conductor, listener: socket.socket, api_key: str | None) -> None:
    jobs = JobService(conductor)
    server = _Server(leader_app(conductor, jobs, api_key))
    conductor.keep_running(jobs.run(), "the runner of video jobs")
    try:
        await server.serve_beside(conductor, listener, lambda: server.is_answering or jobs.delays_exit())
    finally:
        await jobs.close()


async def serve_follower(follower: Follower, listener: socket.socket, api_key: str | None) -> None:
    await _Server(follower_app(follower, api_key)).serve_beside(follower, listener)

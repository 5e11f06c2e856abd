"""Running the HTTP server beside the host that it speaks for."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from mstar.conductor.conductor import Conductor
from mstar.conductor.hosts.follower import Follower
from mstar.conductor.member import Member
from mstar.server.app import follower_app, leader_app
from mstar.server.job_store import JobStore

# A failed server answers for a moment more, so that a probe can read the reason.
LAST_WORDS_S = 1.0
LAST_REPLIES_S = 2.0


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # a signal drains the host, and the port closes only after that


async def serve_leader(conductor: Conductor, listener: socket.socket, api_key: str | None) -> None:
    with contextlib.closing(JobStore(conductor.config.results, conductor.local.paths.folder)) as store:
        conductor.has_uncollected_results = store.has_uncollected_results
        conductor.keep_running(store.expire(), "the expiry of video jobs")
        await _serve(conductor, leader_app(conductor, store, api_key), listener)


async def serve_follower(follower: Follower, listener: socket.socket, api_key: str | None) -> None:
    await _serve(follower, follower_app(follower, api_key), listener)


async def _serve(member: Member, app: FastAPI, listener: socket.socket) -> None:
    server = _Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))
    serving = asyncio.create_task(server.serve([listener]))
    serving.add_done_callback(lambda _: member.stop())
    await member.run()
    if member.failure and member.failure.exit_code == 1:
        await member.clock.until(lambda: member.must_stop, LAST_WORDS_S)
    server.should_exit = True
    # Downloads under way get what is left of the drain; after a failure or a second signal, little.
    if not member.failure:
        await member.clock.until(lambda: serving.done() or member.must_stop, member.drain_left_s())
    await asyncio.wait([serving], timeout=LAST_REPLIES_S)
    server.force_exit = True
    await asyncio.wait_for(serving, LAST_REPLIES_S)

"""A robot's websocket, in OpenPI's protocol: an observation comes in as msgpack, and actions go out.

OpenPI's client never connects again, so a reply waits for a recovery, and only an error ends the connection.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import fastapi
from msgspec import DecodeError, Meta, Raw, msgpack
from starlette.websockets import WebSocketDisconnect, WebSocketState

from mstar import __version__
from mstar.conductor.conductor import Conductor
from mstar.models import Output, Refused, Request
from mstar.refusal import CLIENT_CLOSED
from mstar.scheduler.request_log import Outcome, RequestLog
from mstar.server.body import too_large
from mstar.server.errors import error_body, error_response

router = fastapi.APIRouter()

ROUTE = "/v1/realtime/robot/openpi"
MOST_ROBOTS = 32  # each may have a message of limits.max_body_bytes on its way
MOST_KEYS = 1000
SERVER_ERROR = 1011
RETRY_S = 0.02

# With these lengths, msgspec refuses a vast list before it has spent seconds and GBs on it.
Row = Annotated[list[float], Meta(max_length=100)]
Value = (
    Annotated[dict[bytes, Raw], Meta(max_length=4)]
    | Annotated[list[float | Row], Meta(max_length=1000)]
    | str
    | int
    | float
)


@router.websocket("/")
@router.websocket(ROUTE)
async def drive_robot(socket: fastapi.WebSocket) -> None:
    conductor, robots = socket.app.state.conductor, socket.app.state.robots
    if len(robots) >= MOST_ROBOTS:
        refusal = Refused(f"this server drives {MOST_ROBOTS} robots already", status=429, code="server_busy")
        return await socket.send_denial_response(error_response(refusal))
    robots.add(name := object())
    try:
        with contextlib.suppress(WebSocketDisconnect):
            await socket.accept()
            about = {"model": socket.app.state.model_names.first, "version": __version__}
            await socket.send_bytes(msgpack.encode(about | {"checkpoint": conductor.checkpoint}))
            while socket.application_state is WebSocketState.CONNECTED:
                if (message := await socket.receive())["type"] == "websocket.disconnect":
                    return None
                await _reply(socket, conductor, message.pop("bytes", None))
    finally:
        robots.remove(name)
    return None


async def _reply(socket: fastapi.WebSocket, conductor: Conductor, data: bytes | None) -> None:
    request_log, outcome = RequestLog(route=ROUTE, method="WEBSOCKET"), Outcome(CLIENT_CLOSED, "cancelled")
    try:
        if data is None:
            raise Refused("an observation is a binary frame of msgpack, but this is text")
        if len(data) > (limit := conductor.config.limits.max_body_bytes):
            raise too_large(limit)
        socket.scope["body"].keep(len(data))
        request = await asyncio.to_thread(lambda: conductor.model.request_of_robot(Observation(data)))
        actions = await _infer(conductor, request, request_log)
        timing = {"infer_ms": 1000 * request_log.seconds}
        reply = {"action": _as_array(actions), "seed": actions.metadata["seed"], "server_timing": timing}
        await socket.send_bytes(msgpack.encode(reply))
        outcome = Outcome(200)
    except Refused as error:
        outcome = Outcome(error.status, error.code)
        await socket.send_text(error_body(error)["error"]["message"])
        await socket.close(SERVER_ERROR)
    finally:
        socket.scope["body"].release()
        request_log.end(outcome)


async def _infer(conductor: Conductor, request: Request, request_log: RequestLog) -> Output:
    """Try again, where a client of HTTP would be told to."""
    deadline = time.monotonic() + (patience_s := conductor.config.startup_timeout_s)
    while True:
        try:
            ticket = conductor.scheduler.add(
                await conductor.accept(request), stream=False, request_log=request_log
            )
            with contextlib.closing(ticket):
                return (await ticket.result())[0]
        except Refused as error:
            if not error.retry or conductor.draining or conductor.failure:
                raise
            if time.monotonic() > deadline:
                error.message = f"waited {patience_s:g} s (startup_timeout_s), and still {error.message}"
                raise
        await asyncio.sleep(RETRY_S)


class Observation(Mapping[str, Any]):
    """Decodes only the values that the model reads, since a simulator sends all that it knows."""

    def __init__(self, data: bytes) -> None:
        try:
            self._values = msgpack.decode(data, type=Annotated[dict[str, Raw], Meta(max_length=MOST_KEYS)])
        except (DecodeError, RecursionError, UnicodeError) as error:
            raise Refused(f"an observation is a map in msgpack: {error}") from None

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Any:
        """An array or a scalar of numpy's comes as a map with binary keys."""
        import numpy as np

        raw = self._values[name]
        try:
            value = msgpack.decode(raw, type=Value)
            if not isinstance(value, dict):
                return value
            if b"__npgeneric__" in value:
                return msgpack.decode(value[b"data"], type=bool | int | float | str)
            kind = msgpack.decode(value[b"dtype"], type=Annotated[str, Meta(pattern="^[<>|][uif][1248]$")])
            shape = msgpack.decode(value[b"shape"], type=Annotated[list[int], Meta(max_length=8)])
            return np.frombuffer(msgpack.decode(value[b"data"], type=memoryview), kind).reshape(shape)
        except (DecodeError, KeyError, TypeError, ValueError) as error:
            raise Refused(
                f"{name}: it is no string, number, short list or array of numbers: {error}"
            ) from None


def _as_array(actions: Output) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": actions.data, b"dtype": "<f4", b"shape": actions.metadata["shape"]}

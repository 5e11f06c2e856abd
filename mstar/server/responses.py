"""From a ticket to a response. A client that hangs up cancels its work, and large outputs go in pieces."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import fastapi
from fastapi.responses import StreamingResponse
from msgspec import json
from starlette.types import Receive, Scope, Send

from mstar.models import Output
from mstar.scheduler.ticket import Ticket

PIECE_BYTES = 3 * 2**15  # a multiple of 3, so that the pieces' base64 can be joined


@contextlib.contextmanager
def closing_on_hang_up(receive: Receive, ticket: Ticket) -> Iterator[None]:
    """Close the ticket if the client goes away meanwhile, or the block raises."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        ticket.cancel()

    listener = asyncio.create_task(listen())
    try:
        yield
    except BaseException:
        ticket.close()
        raise
    finally:
        listener.cancel()


async def wait_for_outputs(http: fastapi.Request, ticket: Ticket) -> list[Output]:
    """The ticket stays open on success, since its files are still to be sent."""
    with closing_on_hang_up(http.receive, ticket):
        return await ticket.result()


def describe_output(http: fastapi.Request, ticket: Ticket, output: Output) -> dict[str, Any]:
    """Return its metadata, with what it takes to make it again. A piece of text goes without that."""
    metadata = {"seed": ticket.request.seed, **output.metadata}
    if output.modality in ("text", "error"):
        return metadata
    settings, checkpoint = ticket.accepted.settings(metadata["seed"]), http.app.state.conductor.checkpoint
    return metadata | {"settings": settings, "checkpoint": checkpoint}


class TicketResponse(StreamingResponse):
    """Streams `pieces`, and closes the ticket however that ends."""

    def __init__(self, ticket: Ticket, pieces: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__(pieces, media_type=media_type)
        self._ticket = ticket
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing_on_hang_up(receive, self._ticket):
            async with contextlib.aclosing(self._pieces):
                await self.stream_response(send)
        self._ticket.close()


async def json_pieces(value: object, end: bytes = b"") -> AsyncGenerator[bytes, None]:
    """`value` as JSON, with each `Output` in it as the base64 of its data. A small one is one piece."""
    pending = b""
    async for fragment in _fragments(value):
        pending += fragment
        if len(pending) >= PIECE_BYTES:
            yield pending
            pending = b""
    yield pending + end


async def _fragments(value: object) -> AsyncIterator[bytes]:
    if isinstance(value, Output):
        yield b'"'
        async for piece in read_pieces(value):
            yield base64.b64encode(piece)
        yield b'"'
    elif isinstance(value, dict | list) and _holds_output(value):
        is_dict = isinstance(value, dict)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for place, (key, item) in enumerate(items):
            opening = b"," if place else b"{" if is_dict else b"["
            yield opening + (json.encode(key) + b":" if is_dict else b"")
            async for piece in _fragments(item):
                yield piece
        yield b"}" if is_dict else b"]"
    else:
        yield json.encode(value)


def _holds_output(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_output, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Output)


async def read_pieces(output: Output) -> AsyncGenerator[bytes, None]:
    if isinstance(output.data, bytes):
        for start in range(0, len(output.data), PIECE_BYTES):
            yield output.data[start : start + PIECE_BYTES]
            await asyncio.sleep(0)
        return
    with output.data.open("rb") as file:
        while piece := await asyncio.to_thread(file.read, PIECE_BYTES):
            yield piece

"""Reading the lines of /generate."""

import contextlib
import json
from collections.abc import Generator, Iterator
from typing import Any

import httpx

from mstar.client import retries
from mstar.client.errors import MStarError
from mstar.client.exchange import Exchange, TryAgain
from mstar.client.results import Chunk, read_chunk
from mstar.client.retries import Effect


def stream_chunks(exchange: Exchange, body: dict[str, Any]) -> Generator[Chunk, None, None]:
    """Yield the chunks of /generate. A request is retried only before its first, so none comes twice."""

    def begin(_: float) -> tuple[Chunk | None, Generator[Chunk, None, None]]:
        chunks = _one_try(exchange, body)
        return next(chunks, None), chunks

    first, rest = exchange.retrying(Effect.GENERATES, begin)
    with contextlib.closing(rest):  # hanging up cancels the work
        if first:
            yield first
        yield from rest


def _one_try(exchange: Exchange, body: dict[str, Any]) -> Generator[Chunk, None, None]:
    # Each chunk has the whole timeout, however long the server took to accept the request.
    with exchange.reply(Effect.GENERATES, "POST", "/generate", exchange.patience.timeout_s, **body) as reply:
        for place, line in enumerate(map(json.loads, _lines(reply))):
            chunk = read_chunk(line["modality"], line)
            if chunk.modality == "error":
                status, code = chunk.metadata.get("status"), chunk.metadata.get("code")
                message = chunk.data.decode(errors="replace")
                error = MStarError(message, status=status, code=code, request_id=exchange.request_id)
                raise TryAgain(error) if place == 0 and retries.may_retry_stream(status, code) else error
            yield chunk


def _lines(reply: httpx.Response) -> Iterator[bytearray]:
    """httpx's `iter_lines` also splits at U+2028, which JSON may hold."""
    line = bytearray()
    for piece in reply.iter_bytes():
        *ends, beginning = piece.split(b"\n")
        for end in ends:
            if (line := line + end).strip():
                yield line
            line = bytearray()
        line += beginning
    if line.strip():
        yield line

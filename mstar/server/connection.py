"""One HTTP connection: uvicorn's protocol, with its phase in the table and its parsing at the turnstile.

uvicorn has no public hook before it parses. Without one, bodies in tiny chunks delay a probe for over 1 s.
"""

import asyncio
import contextlib
import re
import socket
import struct
import time
from typing import Any, cast

import h11
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from mstar.models import Refused
from mstar.server.connection_table import ConnectionTable, Phase
from mstar.server.errors import error_response
from mstar.server.recorder import Recorder
from mstar.server.turnstile import Turnstile

READ_BYTES = 2**16
PIECE_BYTES = 2**12  # a piece full of tiny chunks takes h11 some milliseconds
HEADER_BYTES = 2**15
MOST_HEADERS = 128
MOST_PIPELINED_BYTES = 2 * READ_BYTES
DISCARD_S = 30.0
PROBE = re.compile(rb"(GET|HEAD) \S{0,200}/health")

_READ_BUFFER = memoryview(bytearray(READ_BYTES))  # shared, since each read is copied out at once


class _Parser(h11.Connection):
    def __init__(self) -> None:
        super().__init__(h11.SERVER, HEADER_BYTES)
        self.fault = ""
        self._is_chunked = False

    @property
    def piece_bytes(self) -> int:
        """How much it may be given at once. A body of a stated length needs no parsing."""
        return READ_BYTES if self.their_state is h11.SEND_BODY and not self._is_chunked else PIECE_BYTES

    def next_event(self) -> Any:
        try:
            event = super().next_event()
            if isinstance(event, h11.Request):
                if len(event.headers) > MOST_HEADERS:
                    raise h11.RemoteProtocolError(f"it has more than {MOST_HEADERS} headers")
                self._is_chunked = any(name == b"transfer-encoding" for name, _ in event.headers)
        except h11.RemoteProtocolError as error:
            self.fault = str(error) if error.error_status_hint != 431 else "its headers are too large"
            raise
        return event


class Connection(H11Protocol, asyncio.BufferedProtocol):
    conn: _Parser

    def __init__(
        self, table: "ConnectionTable[Connection]", turnstile: Turnstile, recorder: Recorder, **uvicorns: Any
    ) -> None:
        super().__init__(**uvicorns)
        self._table, self._turnstile, self._recorder = table, turnstile, recorder
        self._app: ASGIApp = self.app
        self.app, self.conn = self._serve, _Parser()
        self._unparsed = bytearray()
        self._is_discarding = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any unsent byte shows as `pause_writing`
        self._table.move(self, Phase.OPENING, time.monotonic())
        if surplus := self._table.surplus():
            surplus.cut_off()

    def connection_lost(self, exc: Exception | None) -> None:
        self._table.remove(self)
        for work in (self._parse, self._await_next_request):
            self._turnstile.leave(work)
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # uvicorn leaves it after an error, and this object with it
        self._unparsed.clear()
        del self.app  # a cycle, which would keep the buffers until the next collection

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        """From here on uvicorn's pings hold its deadline, and the robots' route limits their number."""
        self.flow.resume_reading()
        self._table.remove(self)
        self._unparsed.clear()
        super().handle_websocket_upgrade(event)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER[: max(1, READ_BYTES - len(self._unparsed))]

    def buffer_updated(self, nbytes: int) -> None:
        is_in_line = bool(self._unparsed)
        self._unparsed += _READ_BUFFER[:nbytes]
        if not is_in_line:
            self._turnstile.enter(self._line(), self._parse)
        if self._unparsed:
            self.flow.pause_reading()

    def on_response_complete(self) -> None:
        if self.conn.trailing_data[0]:  # pipelined, so uvicorn would go on to it at once
            self._turnstile.enter("pipelined", self._await_next_request)
        else:
            self._await_next_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_phase()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_phase()

    def send_400_response(self, msg: str) -> None:
        """In OpenAI's shape, and past h11, which may be in the middle of a reply."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = bytes(error_response(Refused(f"the request is not valid HTTP: {self.conn.fault}")).body)
            head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
            is_new = self.cycle is None or self.cycle.response_complete
            request_id = self._recorder.record_malformed(None if is_new else cast(Scope, self.cycle.scope))
            head += b"x-request-id: %s\r\n" % request_id.encode()
            self.transport.write(b"%scontent-length: %d\r\n\r\n%s" % (head, len(body), body))
        self.transport.close()

    def cut_off(self) -> None:
        if self._table.phase_of(self) is Phase.UNREAD:  # a reset, or the kernel would go on trying to send
            with contextlib.suppress(OSError):
                linger = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, linger
                )
        self._table.remove(self)
        self.transport.abort()

    def _line(self) -> str:
        """Probes have lines of their own. Those on a new connection pass even a flood of other probes."""
        if self.conn.their_state is not h11.IDLE:
            return "bodies"
        if len(self._unparsed) <= PIECE_BYTES and PROBE.match(self._unparsed):
            return "later probes" if self.cycle else "first probes"
        return "requests"

    def _parse(self) -> None:
        self.flow.resume_reading()  # uvicorn pauses it again if the route is behind
        while self._unparsed and not self.transport.is_closing():
            piece = bytes(self._unparsed[: self.conn.piece_bytes])
            del self._unparsed[: len(piece)]
            self.data_received(piece)
            if self._unparsed and not self._turnstile.has_time():
                self.flow.pause_reading()
                self._turnstile.enter("bodies", self._parse)
                break
        if len(self.conn.trailing_data[0]) > MOST_PIPELINED_BYTES:
            self.cut_off()
        self._update_phase()

    def _await_next_request(self) -> None:
        super().on_response_complete()
        self._update_phase()

    def _update_phase(self) -> None:
        if not (phase := self._table.phase_of(self)):
            return
        if self.flow.write_paused:
            phase = Phase.UNREAD
        elif self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY) and not self._is_discarding:
            phase = Phase.UPLOADING if self.conn.their_state is h11.SEND_BODY else Phase.SERVED
        elif self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]:
            phase = Phase.OPENING
        elif phase is not Phase.OPENING:
            phase = Phase.IDLE
        self._table.move(self, phase, time.monotonic())

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A reply that comes before the body's end stays open until then.

        Many clients read nothing until they have sent all, and closing would give them a reset in its place.
        """
        is_early = False

        async def send_holding_the_end(message: Message) -> None:
            nonlocal is_early
            if message["type"] == "http.response.start" and self.conn.their_state is h11.SEND_BODY:
                self.cycle.keep_alive = False  # the client may never send the rest
            if message["type"] == "http.response.body" and not message.get("more_body"):
                is_early = self.conn.their_state is h11.SEND_BODY
                message = {**message, "more_body": is_early}
            await send(message)

        await self._app(scope, receive, send_holding_the_end)
        if is_early:
            await self._discard_body(receive)
            await send({"type": "http.response.body"})

    async def _discard_body(self, receive: Receive) -> None:
        self._is_discarding = True
        self._update_phase()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DISCARD_S):
                while (await receive()).get("more_body"):
                    pass
        self._is_discarding = False

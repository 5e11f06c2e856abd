"""A request's way from its bytes to the queue. All that is slow on it runs on a thread, in a lane."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

import fastapi
from msgspec import json

from mstar.conductor.conductor import Conductor
from mstar.models import Request
from mstar.scheduler.request_log import RequestLog
from mstar.scheduler.ticket import Accepted, Ticket
from mstar.server.body import Body
from mstar.server.budget import SMALL_BYTES
from mstar.server.lanes import Lanes
from mstar.server.parsing import Parsed, parse_body
from mstar.server.settings import ModelNames
from mstar.server.standard_fields import check_text_fields


class Intake:
    def __init__(self, http: fastapi.Request, check_room: Callable[[], None]) -> None:
        self._check_room = check_room  # in the queue
        self._body: Body = http.scope["body"]
        self._content_type = http.headers.get("content-type", "")
        self._conductor: Conductor = http.app.state.conductor
        self._parsing: Lanes = http.app.state.parsing
        self._checking: Lanes = http.app.state.checking
        self._has_upload = False
        self.takes_prompt = self._conductor.model.takes_prompt
        self._model_names: ModelNames = http.app.state.model_names
        self.request_log: RequestLog = http.scope["request_log"]

    async def read_json(self) -> dict[str, Any]:
        return (await self._read("application/json", (), ())).fields

    async def read_form_or_json(
        self, *file_fields: str, nested: tuple[str, ...] = ()
    ) -> tuple[dict[str, Any], tuple[bytes, ...]]:
        """The fields, and the files uploaded as any of `file_fields`. Those in `nested` become objects."""
        parsed = await self._read(self._content_type, file_fields, nested)
        return parsed.fields, parsed.files

    async def accept(self, request: Request, *, chosen_by: str = "model") -> Accepted:
        # Even a small upload may be a vast picture.
        async with self._checking.turn(self._has_upload or self._body.is_large):
            if request.modality == "text" and "text" in self._conductor.model.modalities:
                check_text_fields(request.params)
            self._check_room()
            return await self._conductor.accept(request, chosen_by=chosen_by, check_room=False)

    async def submit(self, request: Request, *, stream: bool = False, chosen_by: str = "model") -> Ticket:
        return self.enqueue(await self.accept(request, chosen_by=chosen_by), stream=stream)

    def enqueue(self, accepted: Accepted, *, stream: bool = False) -> Ticket:
        return self._conductor.scheduler.add(accepted, stream=stream, request_log=self.request_log)

    async def _read(self, content_type: str, file_fields: tuple[str, ...], nested: tuple[str, ...]) -> Parsed:
        if self._body.declared > SMALL_BYTES:
            self._check_room()
        data = await self._body.read()
        async with self._parsing.turn(self._body.is_large):
            parsed = await asyncio.to_thread(parse_body, data, content_type, file_fields, nested)
        self._body.keep(parsed.size)
        self._model_names.check(parsed.fields.get("model"))
        self._has_upload = bool(parsed.files) or (
            not self._body.is_large and b";base64," in json.encode(parsed.fields)
        )
        return parsed


async def _intake(http: fastapi.Request) -> Intake:
    return Intake(http, http.app.state.conductor.scheduler.queue.check_room)


async def _conductor(http: fastapi.Request) -> Conductor:
    conductor: Conductor = http.app.state.conductor
    return conductor


TheIntake = Annotated[Intake, fastapi.Depends(_intake)]
TheConductor = Annotated[Conductor, fastapi.Depends(_conductor)]

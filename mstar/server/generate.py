"""M*'s form route, which serves any model."""

import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any

import fastapi
from msgspec import json

from mstar.models import Output, Refused, Request
from mstar.scheduler.ticket import Ticket
from mstar.server.parsing import TheConductor, documented_body, parse_object, read_form_or_json
from mstar.server.responses import TicketResponse, json_pieces, wait_for_outputs

router = fastapi.APIRouter(tags=["generation"])

FIELDS = ("text", "files", "input_modalities", "output_modalities", "streaming", "model_kwargs", "request_id")
TRUTHS = {
    "true": True,
    "1": True,
    "yes": True,
    "on": True,
    "false": False,
    "0": False,
    "no": False,
    "off": False,
}
BODY = documented_body(
    "multipart/form-data",
    text="a red fox",
    output_modalities="image",
    streaming=True,
    model_kwargs='{"seed": 0}',
)


@router.post("/generate", openapi_extra=BODY)
async def generate(http: fastapi.Request, conductor: TheConductor) -> fastapi.Response:
    """Streams a line of JSON for each output, or with `streaming=false` answers once."""
    fields, files = await read_form_or_json(http, "files")
    is_streamed = TRUTHS.get(str(fields.get("streaming", True)).lower())
    if is_streamed is None:
        raise Refused("streaming must be true or false", "streaming")
    ticket = await conductor.submit(
        _to_request(fields, files), stream=is_streamed, chosen_by="output_modalities"
    )
    if is_streamed:
        return TicketResponse(ticket, _lines(ticket), "application/x-ndjson")
    outputs = defaultdict(list)
    for output in await wait_for_outputs(http, ticket):
        outputs[output.modality].append(_described(output, ticket))
    body = {"request_id": fields.get("request_id") or uuid.uuid4().hex, "outputs": outputs}
    return TicketResponse(ticket, json_pieces(body), "application/json")


def _to_request(fields: dict[str, Any], files: tuple[bytes, ...]) -> Request:
    for name in fields:
        if name == "files":
            raise Refused("files must be uploads: the server reads no path and fetches no URL", name)
        if name not in FIELDS:
            raise Refused(f"{name} is not one of {', '.join(FIELDS)}; a model's own go in model_kwargs", name)
    if unread := set(_names(fields, "input_modalities")) - {"text", "image", "video", "action"}:
        raise Refused(f"{' and '.join(sorted(unread))} input is not served", "input_modalities")
    modalities = _names(fields, "output_modalities")
    text, params = fields.get("text", ""), fields.get("model_kwargs", "{}")
    if not isinstance(text, str):
        raise Refused("text must be a string", "text")
    params = parse_object(
        params if isinstance(params, str) else json.encode(params), "model_kwargs", "model_kwargs"
    )
    return Request(modalities[0], text, params, files, also=tuple(modalities[1:]))


def _names(fields: dict[str, Any], field: str) -> list[str]:
    value = fields.get(field, "")
    names = (
        str(name).strip().lower() for name in (value if isinstance(value, list) else str(value).split(","))
    )
    return list(dict.fromkeys(filter(None, names))) or ["text"]


def _described(output: Output, ticket: Ticket) -> dict[str, Any]:
    return {"metadata": {"seed": ticket.request.seed, **output.metadata}, "data": output}


async def _lines(ticket: Ticket) -> AsyncGenerator[bytes, None]:
    async def with_failure() -> AsyncGenerator[Output, None]:
        try:
            async for output in ticket.stream():
                yield output
        except Refused as error:
            yield Output("error", error.message.encode(), {"status": error.status, "code": error.code})

    async for output in with_failure():
        async for piece in json_pieces({"modality": output.modality, **_described(output, ticket)}, b"\n"):
            yield piece

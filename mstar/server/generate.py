"""M*'s form route, which serves any model."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any

import fastapi

from mstar.models import Output, Refused, Request
from mstar.scheduler.ticket import Ticket
from mstar.server.docs import documented_body
from mstar.server.intake import TheIntake
from mstar.server.recorder import SAFE_ID
from mstar.server.responses import TicketResponse, describe_output, json_pieces, wait_for_outputs

router = fastapi.APIRouter(tags=["generation"])

FIELDS = ("text", "files", "input_modalities", "output_modalities", "streaming", "model_kwargs", "request_id")
MOST_ID_CHARS = 1000
MOST_MODALITIES = 100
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
    None,
    "multipart/form-data",
    text="a red fox",
    output_modalities="image",
    streaming=True,
    model_kwargs='{"seed": 0}',
)


@router.post("/generate", openapi_extra=BODY)
async def generate(http: fastapi.Request, intake: TheIntake) -> fastapi.Response:
    """Streams a line of JSON for each output, or with `streaming=false` answers once."""
    fields, files = await intake.read_form_or_json("files", nested=("model_kwargs",))
    streaming, request_id = fields.get("streaming", True), fields.get("request_id", "")
    is_streamed = TRUTHS.get(str(streaming)[:10].lower()) if isinstance(streaming, str | int) else None
    if is_streamed is None:
        raise Refused("streaming must be true or false", "streaming")
    if not isinstance(request_id, str | int) or len(str(request_id)) > MOST_ID_CHARS:
        raise Refused(f"request_id must be a string of at most {MOST_ID_CHARS} characters", "request_id")
    if "x-request-id" not in http.headers and SAFE_ID.fullmatch(str(request_id)):
        intake.request_log.request_id = str(request_id)
    ticket = await intake.submit(
        _to_request(fields, files), stream=is_streamed, chosen_by="output_modalities"
    )
    if is_streamed:
        return TicketResponse(ticket, _lines(http, ticket), "application/x-ndjson")
    outputs = defaultdict(list)
    for output in await wait_for_outputs(http, ticket):
        outputs[output.modality].append(_described(http, ticket, output))
    body = {"request_id": request_id or intake.request_log.request_id, "outputs": outputs}
    return TicketResponse(ticket, json_pieces(body), "application/json")


def _to_request(fields: dict[str, Any], files: tuple[bytes, ...]) -> Request:
    for name in fields:
        if name == "files":
            raise Refused("files must be uploads: the server reads no path and fetches no URL", name)
        if name not in FIELDS:
            raise Refused(
                f"{name[:80]} is not one of {', '.join(FIELDS)}; a model's own go in model_kwargs", name
            )
    if unread := set(_names(fields, "input_modalities")) - {"text", "image", "video", "action"}:
        raise Refused(f"{' and '.join(sorted(unread))} input is not served", "input_modalities")
    modalities = _names(fields, "output_modalities")
    text, params = fields.get("text", ""), fields.get("model_kwargs", {})
    if not isinstance(text, str):
        raise Refused("text must be a string", "text")
    return Request(modalities[0], text, params, files, also=tuple(modalities[1:]))


def _names(fields: dict[str, Any], field: str) -> list[str]:
    value = fields.get(field, "")
    names = value.split(",", MOST_MODALITIES) if isinstance(value, str) else value
    if (
        not isinstance(names, list)
        or len(names) > MOST_MODALITIES
        or not all(isinstance(name, str) for name in names)
    ):
        raise Refused(f"{field} must be a few names, as a list or with commas", field)
    return list(dict.fromkeys(filter(None, (name[:80].strip().lower() for name in names)))) or ["text"]


def _described(http: fastapi.Request, ticket: Ticket, output: Output) -> dict[str, Any]:
    return {"metadata": describe_output(http, ticket, output), "data": output}


async def _lines(http: fastapi.Request, ticket: Ticket) -> AsyncGenerator[bytes, None]:
    async def with_failure() -> AsyncGenerator[Output, None]:
        try:
            async for output in ticket.stream():
                yield output
        except Refused as error:
            yield Output("error", error.message.encode(), {"status": error.status, "code": error.code})

    async for output in with_failure():
        async for piece in json_pieces(
            {"modality": output.modality, **_described(http, ticket, output)}, b"\n"
        ):
            yield piece

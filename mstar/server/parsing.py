"""From an HTTP request to the `Request` that a model checks."""

import re
from typing import Annotated, Any

import fastapi
from msgspec import DecodeError, json
from starlette.datastructures import UploadFile

from mstar.conductor.conductor import Conductor
from mstar.models import Refused, Request

MOST_FORM_PARTS = 100
# Bodies are parsed on the event loop, where millions of tiny values or escapes would hold up the probes.
MOST_JSON_VALUES = 200_000
LARGEST_URL_ENCODED = 2 * 2**20


async def _conductor(http: fastapi.Request) -> Conductor:
    conductor: Conductor = http.app.state.conductor
    return conductor


TheConductor = Annotated[Conductor, fastapi.Depends(_conductor)]


def parse_object(text: bytes | str, what: str = "the body", param: str | None = None) -> dict[str, Any]:
    """A JSON object, less its nulls: clients send those for "not given"."""
    data = text.encode() if isinstance(text, str) else text
    if data.count(b",") > MOST_JSON_VALUES:
        raise Refused(f"{what} has more than {MOST_JSON_VALUES} commas, which no request needs", param)
    try:
        fields = json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (DecodeError, UnicodeError, RecursionError) as error:
        found = re.search(rb'"(\w{1,40})"\s*:[-+\s\[\],.\deE]*(NaN|Infinity)', data[:LARGEST_URL_ENCODED])
        why = f"{found[1].decode()} has {found[2].decode()}, which is not a finite number" if found else error
        raise Refused(f"{what} must be a JSON object: {why}", param) from None
    return {name: value for name, value in fields.items() if value is not None}


async def read_json(http: fastapi.Request) -> dict[str, Any]:
    return parse_object(await http.body())


async def read_form_or_json(
    http: fastapi.Request, *file_fields: str
) -> tuple[dict[str, Any], tuple[bytes, ...]]:
    """The fields, and the files uploaded as any of `file_fields`."""
    content_type = http.headers.get("content-type", "").lower()
    if not content_type.startswith("multipart/"):
        body = await http.body()
        # curl labels JSON as a form unless it is told otherwise.
        if not content_type.startswith("application/x-www-form-urlencoded") or body.lstrip().startswith(b"{"):
            return parse_object(body), ()
        if len(body) > LARGEST_URL_ENCODED:
            message = f"a URL-encoded form may have {LARGEST_URL_ENCODED} bytes: send multipart/form-data"
            raise Refused(message, status=413, code="body_too_large")
    fields: dict[str, Any] = {}
    files = []
    largest = http.app.state.conductor.config.limits.max_body_bytes
    async with http.form(
        max_files=MOST_FORM_PARTS, max_fields=MOST_FORM_PARTS, max_part_size=largest
    ) as form:
        for name, value in form.multi_items():
            if isinstance(value, UploadFile):
                if name not in file_fields:
                    raise Refused(f"{name} cannot be a file: upload it as {file_fields[0]}", name)
                files.append(await value.read())
            elif name in fields:
                raise Refused(f"{name} is given twice", name)
            elif value:
                fields[name] = value
    return fields, tuple(files)


def to_request(
    modality: str, fields: dict[str, Any], files: tuple[bytes, ...] = (), *, needs_prompt: bool = True
) -> Request:
    """A server has one model, so whatever a client names as `model` is that one."""
    params = {name: value for name, value in fields.items() if name not in ("model", "prompt")}
    prompt = fields.get("prompt", None if needs_prompt else "")
    if not isinstance(prompt, str):
        raise Refused("prompt is required" if prompt is None else "prompt must be a string", "prompt")
    return Request(modality, prompt, params, files)


def documented_body(media_type: str = "application/json", /, **examples: object) -> dict[str, Any]:
    """OpenAPI for a body that the model, not the route, validates. The first field is required."""
    kinds = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
    properties = {name: {"type": kinds[type(value)], "examples": [value]} for name, value in examples.items()}
    schema = {"type": "object", "properties": properties, "required": list(examples)[:1]}
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}

"""From a body's bytes to the `Request` that a model checks."""

import base64
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec import DecodeError, json

from mstar import bounded_json
from mstar.media.uploads import CONTROL_PREFIX, LAST_IMAGE
from mstar.models import Refused, Request
from mstar.server.forms import Part, parse_multipart, parse_url_encoded

NOT_FINITE = re.compile(rb'"(\w{1,40})"\s*+:[-+\s\[\],.\deE]*+(NaN|Infinity)')
SEARCHED_BYTES = 2**20

_DECODER = json.Decoder(dict[str, Any], float_hook=bounded_json.read_float)


class Parsed(NamedTuple):
    fields: dict[str, Any]
    files: tuple[bytes, ...]
    size: int  # of both, in memory


def parse_body(
    data: bytearray, content_type: str, file_fields: tuple[str, ...] = (), nested: Collection[str] = ()
) -> Parsed:
    """JSON or a form. A field in `nested` is an object, which may have come as JSON in a string."""
    kind = content_type.lower()
    if kind.startswith("multipart/"):
        fields, files = _sort_parts(parse_multipart(data, content_type), file_fields)
    # curl labels JSON as a form unless it is told otherwise.
    elif kind.startswith("application/x-www-form-urlencoded") and not re.match(rb"\s{0,999}\{", data):
        fields, files = _sort_parts(parse_url_encoded(data), file_fields)
    else:
        fields, files = _parse_object(data), ()
    for name in filter(fields.__contains__, nested):
        value = fields[name]
        if isinstance(value, str):
            fields[name] = _parse_object(value.encode(), name)
        elif isinstance(value, dict):
            fields[name] = _without_nulls(value)
        else:
            raise Refused(f"{name} must be a JSON object", name)
    try:
        return Parsed(fields, files, bounded_json.weigh(fields) + sum(map(len, files)))
    except ValueError as error:
        raise Refused(f"the body is refused: {error}") from None


def _parse_object(data: bytes | bytearray, param: str | None = None) -> dict[str, Any]:
    what = param or "the body"
    try:
        bounded_json.check_text(data)
    except ValueError as error:
        raise Refused(f"{what} is refused: {error}", param) from None
    try:
        text = memoryview(data)[3 if data.startswith(b"\xef\xbb\xbf") else 0 :]
        return _without_nulls(_DECODER.decode(text))
    except (DecodeError, ValueError, RecursionError) as error:
        found = NOT_FINITE.search(data, 0, SEARCHED_BYTES)
        why = (
            f"{found[1].decode()} has {found[2].decode()}, which is not a finite number"
            if found
            else str(error)
        )
        raise Refused(f"{what} must be a JSON object: {why}", param) from None


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Clients send those for "not given"."""
    return {name: value for name, value in fields.items() if value is not None}


def _sort_parts(parts: list[Part], file_fields: tuple[str, ...]) -> tuple[dict[str, Any], tuple[bytes, ...]]:
    fields: dict[str, Any] = {}
    files = []
    for name, value in parts:
        # These become fields, since `Request.files` have no names.
        if isinstance(value, bytes) and (name == LAST_IMAGE or name.startswith(CONTROL_PREFIX)):
            value = f"data:;base64,{base64.b64encode(value).decode()}"
        if isinstance(value, bytes):
            if name not in file_fields:
                raise Refused(f"{name} cannot be a file: upload it as {file_fields[0]}", name)
            files.append(value)
        elif name in fields:
            raise Refused(f"{name} is given twice", name)
        elif value or name in ("prompt", "negative_prompt"):  # an empty one counts, as it does in JSON
            fields[name] = value
    return fields, tuple(files)


def to_request(
    modality: str, fields: dict[str, Any], files: tuple[bytes, ...] = (), *, needs_prompt: bool = True
) -> Request:
    params = {name: value for name, value in fields.items() if name not in ("model", "prompt")}
    prompt = fields.get("prompt", None if needs_prompt else "")
    if not isinstance(prompt, str):
        raise Refused("prompt is required" if prompt is None else "prompt must be a string", "prompt")
    return Request(modality, prompt, params, files)

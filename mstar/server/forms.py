"""Forms, parsed in memory: the budget has room for them, and a temporary file would take a descriptor."""

import io
from typing import NamedTuple, cast
from urllib.parse import parse_qsl

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from mstar.models import Refused

MOST_PARTS = 100
LARGEST_URL_ENCODED = 2 * 2**20  # unquoting takes 50 times the memory
PIECE_BYTES = 2**16  # other threads run between two pieces


class Part(NamedTuple):
    name: str
    value: str | bytes  # a file's is bytes


def _not_utf8(what: str, param: str | None = None) -> Refused:
    """To guess another encoding would turn a prompt into other words."""
    return Refused(f"{what} is not UTF-8 text: encode it as UTF-8", param)


def parse_url_encoded(data: bytearray) -> list[Part]:
    if len(data) > LARGEST_URL_ENCODED:
        message = f"a URL-encoded form may have {LARGEST_URL_ENCODED} bytes: send multipart/form-data"
        raise Refused(message, status=413, code="body_too_large")
    try:
        pairs = parse_qsl(data.decode(), True, errors="strict", max_num_fields=MOST_PARTS)
        return [Part(*pair) for pair in pairs]
    except UnicodeDecodeError:
        raise _not_utf8("the form") from None
    except ValueError:
        raise Refused(f"the form has more than {MOST_PARTS} fields") from None


def parse_multipart(data: bytearray, content_type: str) -> list[Part]:
    """Starlette's parser would fall back to Latin-1, and run on the event loop."""
    parts: list[Part] = []
    ends: list[None] = []

    def add(part: Field | File) -> None:
        if len(parts) == MOST_PARTS:
            raise Refused(f"the form has more than {MOST_PARTS} fields")
        parts.append(_read(part))

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise Refused("the Content-Type of a multipart form must name its boundary")
    try:
        unlimited = dict.fromkeys(("MAX_MEMORY_FILE_SIZE", "MAX_FIELD_SIZE"), len(data))
        parser = FormParser(
            "multipart/form-data", add, add, lambda: ends.append(None), boundary, config=unlimited
        )
        for start in range(0, len(data), PIECE_BYTES):
            parser.write(bytes(data[start : start + PIECE_BYTES]))
    except (FormParserError, UnicodeError) as error:
        raise Refused(f"the multipart form is malformed: {error}") from None
    if not ends:
        raise Refused("the multipart form is cut short: it has no closing boundary")
    return parts


def _read(part: Field | File) -> Part:
    name = (part.field_name or b"").decode(errors="replace")  # only an unknown field's is not ASCII
    if isinstance(part, File):
        # A browser sends a file field that was left empty with an empty name.
        return Part(
            name, cast(io.BytesIO, part.file_object).getvalue() if part.file_name or part.size else ""
        )
    try:
        return Part(name, (part.value or b"").decode())
    except UnicodeDecodeError:
        raise _not_utf8(name, name) from None

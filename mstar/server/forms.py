"""Forms, parsed in memory: the budget has room for them, and a temporary file would take a descriptor."""

import io
from typing import NamedTuple
from urllib.parse import parse_qsl

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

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
    collector = _Collector()
    try:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise Refused("the Content-Type of a multipart form must name its boundary")
        parser = collector.parser(boundary)
        for start in range(0, len(data), PIECE_BYTES):
            parser.write(bytes(data[start : start + PIECE_BYTES]))
    except (FormParserError, UnicodeError) as error:
        raise Refused(f"the multipart form is malformed: {error}") from None
    if not collector.has_ended:
        raise Refused("the multipart form is cut short: it has no closing boundary")
    return collector.parts


class _Collector:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.has_ended = False
        self._header = self._disposition = b""
        self._content = io.BytesIO()

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_header,
                "on_header_value": self._add_to_header,
                "on_header_end": self._end_header,
                "on_part_data": self._add_to_content,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        header, self._header = self._header, b""
        if header.lower().startswith(b"content-disposition"):
            self._disposition = header

    def _add_to_content(self, data: bytes, start: int, end: int) -> None:
        self._content.write(data[start:end])

    def _end_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        if b"name" not in options:
            raise Refused("a part of the form has no name in its Content-Disposition")
        if len(self.parts) == MOST_PARTS:
            raise Refused(f"the form has more than {MOST_PARTS} fields")
        content = self._content.getvalue()
        # A browser sends a file field that was left empty with an empty name.
        is_file = b"filename" in options and bool(options[b"filename"] or content)
        name = options[b"name"].decode(errors="replace")  # only an unknown field's is not ASCII
        try:
            self.parts.append(Part(name, content if is_file else content.decode()))
        except UnicodeDecodeError:
            raise _not_utf8(name, name) from None
        self._disposition, self._content = b"", io.BytesIO()

    def _end(self) -> None:
        self.has_ended = True

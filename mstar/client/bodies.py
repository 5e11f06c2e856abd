"""From a caller's arguments to the body of a request."""

import base64
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# A path, a file's bytes, or (name, bytes). The server tells the format from the bytes.
Media = str | os.PathLike[str] | bytes | tuple[str, bytes]
Uploads = Media | Sequence[Media] | None

MEDIA_FIELDS = ("image", "video", "image_reference", "video_reference", "input_reference")


def json_body(prompt: str, fields: dict[str, Any]) -> dict[str, Any]:
    """httpx's arguments for one of OpenAI's routes."""
    content = _to_json({"prompt": prompt, **fields})
    return {"content": content, "headers": {"Content-Type": "application/json"}}


def form_parts(
    texts: dict[str, str | None], uploads: dict[str, Uploads], fields: dict[str, Any]
) -> list[tuple[str, tuple[str | None, bytes]]]:
    """httpx's `files` for /generate. Files are read here, once, so that every try sends the same."""
    files = [(kind, _read(kind, each)) for kind, given in uploads.items() for each in _listed(given)]
    inputs = ",".join(dict.fromkeys([kind for kind, _ in files] + ["text"] * bool(texts["text"])))
    texts = texts | {"input_modalities": texts["input_modalities"] or inputs}
    return [
        *((name, (None, value.encode())) for name, value in texts.items() if value),
        ("model_kwargs", (None, _to_json(fields))),
        *(("files", file) for file in files),
    ]


def _listed(given: Any) -> list[Any]:
    if isinstance(given, list | tuple) and not _is_named(given):
        return list(given)
    return [] if given is None else [given]


def _is_named(media: object) -> bool:
    return isinstance(media, tuple) and list(map(type, media)) == [str, bytes]


def _read(name: str, media: Any) -> bytes:
    if _is_named(media):
        return bytes(media[1])
    if isinstance(media, bytes | bytearray | memoryview):
        return bytes(media)
    if isinstance(media, str) and media.startswith("data:"):
        return base64.b64decode(media.partition(",")[2])
    if isinstance(media, str | os.PathLike):
        return Path(media).read_bytes()
    raise TypeError(f"{name} must be a path, a file's bytes or (name, bytes), not {type(media).__name__}")


def _data_uri(name: str, media: object) -> object:
    """What is no file, such as a data URI or vllm-omni's {"image_url": ...}, is for the server to judge."""
    is_address = isinstance(media, str) and media.startswith(("data:", "http://", "https://"))
    if is_address or media is None or isinstance(media, dict):
        return media
    return f"data:application/octet-stream;base64,{base64.b64encode(_read(name, media)).decode()}"


def _to_json(fields: dict[str, Any]) -> bytes:
    def listed(value: Any) -> object:
        if not hasattr(value, "tolist"):  # as arrays and tensors have
            raise TypeError(f"a request's field cannot hold a {type(value).__name__}")
        return value.tolist()

    inlined = {name: _data_uri(name, fields[name]) for name in MEDIA_FIELDS if name in fields}
    return json.dumps(fields | inlined, default=listed).encode()

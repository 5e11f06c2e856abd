"""From a caller's arguments to the body of a request."""

import base64
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol


class HasPixels(Protocol):
    """Pillow's image, or an array."""

    @property
    def size(self) -> Any: ...


# A path, a file's bytes, (name, bytes) or pixels. The server tells the format from the bytes.
Media = str | os.PathLike[str] | bytes | tuple[str, bytes] | HasPixels
Uploads = Media | Sequence[Media] | None

MEDIA_FIELDS = ("image", "video", "image_reference", "video_reference", "input_reference", "last_image")
FRAMES_FPS = 24  # of a clip that is given as its frames, unless the request has `fps`


def is_media_field(name: str) -> bool:
    return name in MEDIA_FIELDS or (
        name.startswith("control_") and not name.startswith(("control_guidance", "control_videos"))
    )


def json_body(prompt: str, fields: dict[str, Any]) -> dict[str, Any]:
    """httpx's arguments for one of OpenAI's routes."""
    content = _to_json({"prompt": prompt, **fields})
    return {"content": content, "headers": {"Content-Type": "application/json"}}


def form_parts(
    texts: dict[str, str | None], uploads: dict[str, Uploads], fields: dict[str, Any]
) -> list[tuple[str, tuple[str | None, bytes]]]:
    """httpx's `files` for /generate. Files are read here, once, so that every try sends the same."""
    files = [
        (kind, _read(kind, each, fields)) for kind, given in uploads.items() for each in _listed(kind, given)
    ]
    inputs = ",".join(dict.fromkeys([kind for kind, _ in files] + ["text"] * bool(texts["text"])))
    texts = texts | {"input_modalities": texts["input_modalities"] or inputs}
    return [
        *((name, (None, value.encode())) for name, value in texts.items() if value),
        ("model_kwargs", (None, _to_json(fields))),
        *(("files", file) for file in files),
    ]


def _listed(name: str, given: Any) -> list[Any]:
    if isinstance(given, list | tuple) and not _is_named(given) and not _is_frames(name, given):
        return list(given)
    return [] if given is None else [given]


def _is_named(media: object) -> bool:
    return isinstance(media, tuple) and list(map(type, media)) == [str, bytes]


def _has_pixels(media: object) -> bool:
    return hasattr(media, "__array__") or hasattr(media, "getpixel")


def _is_frames(name: str, media: Any) -> bool:
    is_list = isinstance(media, list | tuple) and all(map(_has_pixels, media)) and bool(media)
    return name.startswith(("video", "control_")) and (is_list or hasattr(media, "__array__"))


def _read(name: str, media: Any, fields: dict[str, Any]) -> bytes:
    if _is_named(media):
        return bytes(media[1])
    if isinstance(media, bytes | bytearray | memoryview):
        return bytes(media)
    if isinstance(media, str) and media.startswith("data:"):
        return base64.b64decode(media.partition(",")[2])
    if isinstance(media, str | os.PathLike):
        return Path(media).read_bytes()
    if _is_frames(name, media) or _has_pixels(media):
        from mstar.client import pixels  # few callers need numpy and Pillow

        if _is_frames(name, media):
            return pixels.clip_file(name, media, float(fields.get("fps") or FRAMES_FPS))
        return pixels.picture_file(name, media)
    kinds = "a path, a file's bytes, (name, bytes), a Pillow image or an array"
    raise TypeError(f"{name} must be {kinds}, not {type(media).__name__}")


def _data_uri(name: str, media: object, fields: dict[str, Any]) -> object:
    """What is no file, such as a data URI or vllm-omni's {"image_url": ...}, is for the server to judge."""
    is_address = isinstance(media, str) and media.startswith(("data:", "http://", "https://"))
    if is_address or media is None or isinstance(media, dict):
        return media
    return f"data:application/octet-stream;base64,{base64.b64encode(_read(name, media, fields)).decode()}"


def _with_rate_of_frames(fields: dict[str, Any]) -> dict[str, Any]:
    """Control videos are read by time, so frames must be written at the rate that the video will have."""
    nested = fields.get("control_videos")
    controls = [fields[name] for name in fields if name.startswith("control_") and is_media_field(name)]
    controls += nested.values() if isinstance(nested, dict) else ()
    are_frames = [_is_frames("control_", each) for each in controls if each is not None]
    if fields.get("fps") or not any(are_frames):
        return fields
    if not all(are_frames):
        raise ValueError(
            "fps: set it to the rate of the control that is a file, since another is bare frames"
        )
    return fields | {"fps": FRAMES_FPS}


def _to_json(fields: dict[str, Any]) -> bytes:
    def listed(value: Any) -> object:
        if not hasattr(value, "tolist"):  # as arrays and tensors have
            raise TypeError(f"a request's field cannot hold a {type(value).__name__}")
        return value.tolist()

    fields = _with_rate_of_frames(fields)
    inlined = {name: _data_uri(name, fields[name], fields) for name in filter(is_media_field, fields)}
    if isinstance(controls := fields.get("control_videos"), dict):
        inlined["control_videos"] = {
            hint: _data_uri(f"control_{hint}", controls[hint], fields) for hint in controls
        }
    return json.dumps(fields | inlined, default=listed).encode()

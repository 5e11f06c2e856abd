"""Finding the pictures or the clip that a request brings, as an upload or a data URI."""

import base64
import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mstar import bounded_json
from mstar.refusal import Refused

CLIP_FIELDS = ("video", "video_reference")
FIELDS = ("image", "image_reference", "input_reference", "input_reference[image_url]", *CLIP_FIELDS)
LAST_IMAGE = "last_image"
CONTROL_PREFIX = "control_"  # of the fields that hold a clip for the video to follow
BASE64_CHUNK = 2**16
MATROSKA = b"\x1aE\xdf\xa3"
# An mp4 begins with ftyp, and an older QuickTime file with any of its boxes.
FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
# Photos, in the container of mp4.
STILL_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1", b"avif", b"avis")


class Upload(NamedTuple):
    data: bytes
    is_clip: bool

    @property
    def field(self) -> str:
        """What a refusal calls it."""
        return "video" if self.is_clip else "image"


class Uploads(NamedTuple):
    first: Upload | None  # what the video starts from
    last: bytes | None  # the picture that it ends with


def take_uploads(fields: dict[str, Any], files: Sequence[bytes]) -> Uploads:
    """Remove a request's uploads from `fields`. The first's bytes say whether it is a picture or a clip."""
    uploads = [Upload(data, bool(container_of(data))) for data in files]
    given = {name: fields.pop(name) for name in FIELDS if name in fields}
    uploads += [
        from_data_uri(name, value) for name, value in given.items() if value or name not in CLIP_FIELDS
    ]
    if len(uploads) > 1:
        field = uploads[-1].field
        raise Refused(f"{field}: send one image or one video to start from, not {len(uploads)}", field)
    last = from_data_uri(LAST_IMAGE, value) if (value := fields.pop(LAST_IMAGE, None)) else None
    return Uploads(uploads[0] if uploads else None, last.data if last else None)


def container_of(data: bytes) -> str | None:
    """FFmpeg's name for it. Left to guess, FFmpeg would also take playlists, which name files and URLs."""
    if data.startswith(MATROSKA):
        return "matroska"
    return "mov" if data[4:8] in FIRST_BOXES and data[8:12] not in STILL_BRANDS else None


def from_data_uri(name: str, value: object) -> Upload:
    if isinstance(value, str) and value.startswith("{"):  # as a form sends an object
        with contextlib.suppress(ValueError):
            value = bounded_json.loads(value)
    if isinstance(value, dict):  # OpenAI's reference object
        value = value.get("image_url") or value.get("video_url")
    if not (isinstance(value, str) and (header := re.match(r"data:([^,]{0,200});base64,", value))):
        example = "video/mp4" if name in CLIP_FIELDS or name.startswith(CONTROL_PREFIX) else "image/png"
        raise Refused(
            f"{name}: send a data URI (data:{example};base64,...) or upload a file; "
            "this server reads no path and fetches no URL",
            name,
        )
    if header[1].startswith("audio/"):
        raise Refused(f"{name}: send an image or a video; sound as an input is not served", name)
    text = value[header.end() :].replace("\n", "").replace("\r", "")
    try:
        # In pieces, since one long call would hold the GIL and delay the probes.
        starts = range(0, len(text), BASE64_CHUNK)
        data = b"".join(base64.b64decode(text[at : at + BASE64_CHUNK], validate=True) for at in starts)
    except ValueError:
        raise Refused(f"{name}: the data URI is not valid base64", name) from None
    return Upload(data, bool(container_of(data)) or name in CLIP_FIELDS or header[1].startswith("video/"))

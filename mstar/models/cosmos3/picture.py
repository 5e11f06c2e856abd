"""The conditioning image of image-to-video: validating a client's upload and decoding it to 8-bit RGB."""

import base64
import contextlib
import io
import math
import re
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from mstar.models.model import Refused

FIELDS = ("image", "input_reference", "input_reference[image_url]")
FORMATS = ("PNG", "JPEG", "WEBP")  # no other decoder ever sees a client's bytes
BASE64_CHUNK = 2**20


def take_picture(fields: dict[str, Any], files: Sequence[bytes]) -> bytes | None:
    """The request's one image, which is removed from `fields`."""
    pictures = [*files, *(_from_data_uri(name, fields.pop(name)) for name in FIELDS if name in fields)]
    if len(pictures) > 1:
        raise Refused(f"image: send one image as the first frame, not {len(pictures)}", "image")
    return pictures[0] if pictures else None


def check_picture(data: bytes, width: int, height: int, max_pixels: int) -> None:
    """Decode it in full, so that a broken one never reaches a rank."""
    source = open_picture(data, max_pixels).size
    if math.prod(covering_size(source, width, height)) > max(max_pixels, 4 * width * height):
        raise Refused(
            f"image: {source[0]}x{source[1]} is too narrow to cover {width}x{height}; crop it", "image"
        )


def open_picture(data: bytes, max_pixels: int) -> Image.Image:
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        image.load()
        with contextlib.suppress(Exception):  # viewers show a picture whose EXIF is damaged
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which convert would clip to white
            image = image.convert("I").point(lambda level: level / 256)
        image.info.pop("transparency", None)
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise Refused(
            f"image: it has more pixels than the {max_pixels} of limits.max_input_pixels", "image"
        ) from None
    except UnidentifiedImageError:
        video = (
            "; video-to-video is not served" if data[4:8] == b"ftyp" or data[:4] == b"\x1aE\xdf\xa3" else ""
        )
        raise Refused(f"image: it is not a PNG, JPEG or WebP file{video}", "image") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise Refused(f"image: the file is broken: {error}", "image") from None


def covering_size(source: tuple[int, int], width: int, height: int) -> tuple[int, int]:
    """The smallest size with the aspect ratio of `source` that covers the frame."""
    scale = max(width / source[0], height / source[1])
    return math.ceil(scale * source[0]), math.ceil(scale * source[1])


def _from_data_uri(name: str, value: object) -> bytes:
    if isinstance(value, dict):  # OpenAI's reference object
        value = value.get("image_url")
    if not (isinstance(value, str) and (header := re.match(r"data:([^,]{0,200});base64,", value))):
        raise Refused(
            f"{name}: send a data URI (data:image/png;base64,...) or upload a file; "
            "this server reads no path and fetches no URL",
            name,
        )
    if header[1].startswith(("video/", "audio/")):
        raise Refused(f"{name}: send a still image; video-to-video and sound are not served", name)
    text = value[header.end() :].replace("\n", "").replace("\r", "")
    try:
        # In pieces, since one long call would hold the GIL and delay the probes.
        starts = range(0, len(text), BASE64_CHUNK)
        return b"".join(base64.b64decode(text[at : at + BASE64_CHUNK], validate=True) for at in starts)
    except ValueError:
        raise Refused(f"{name}: the data URI is not valid base64", name) from None

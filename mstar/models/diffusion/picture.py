"""A client's picture: checking it, and decoding it to 8-bit RGB."""

import contextlib
import io
import math
import threading
from collections.abc import Iterator

from PIL import Image, ImageOps, UnidentifiedImageError

from mstar.models.diffusion.uploads import STILL_BRANDS
from mstar.models.model import Refused

FORMATS = ("PNG", "JPEG", "WEBP")  # no other decoder ever sees a client's bytes
CELL = 16  # pixels to a side of one latent
OTHER_FORMATS = {
    b"GIF8": "GIF",
    b"II*\0": "TIFF",
    b"MM\0*": "TIFF",
    b"BM": "BMP",
    b"%PDF": "PDF",
    b"\xff\x0a": "JPEG XL",
}
PATIENCE_S = 60


class _PixelBudget:
    """The pictures that are being decoded have no more pixels together than one may have."""

    def __init__(self) -> None:
        self._held = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, pixels: int, limit: int) -> Iterator[None]:
        with self._changed:
            if not self._changed.wait_for(lambda: self._held + pixels <= limit, PATIENCE_S):
                message = f"image: other pictures have kept the decoder busy for {PATIENCE_S} s; try again"
                raise Refused(message, "image", status=503, code="decoder_busy")
            self._held += pixels
        try:
            yield
        finally:
            with self._changed:
                self._held -= pixels
                self._changed.notify_all()


_BUDGET = _PixelBudget()


def check_can_cover(source: tuple[int, int], width: int, height: int, max_pixels: int) -> None:
    if math.prod(covering_size(source, width, height)) > max(max_pixels, 4 * width * height):
        raise Refused(
            f"image: {source[0]}x{source[1]} is too narrow to cover {width}x{height}; crop it", "image"
        )


def open_picture(data: bytes, max_pixels: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        with _BUDGET.holding(image.width * image.height, max_pixels), contextlib.closing(image):
            return _upright_rgb(image)
    except Refused:
        raise
    except Image.DecompressionBombError:
        raise Refused(
            f"image: it has more pixels than the {max_pixels} of limits.max_input_pixels", "image"
        ) from None
    except UnidentifiedImageError:
        found = f" but {kind}, whatever its name says; convert it" if (kind := _other_format(data)) else ""
        found = found or ", nor a clip in mp4, mov or webm"
        raise Refused(f"image: it is not a PNG, JPEG or WebP file{found}", "image") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise Refused(f"image: the file is broken: {error}", "image") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # viewers show a picture whose EXIF is damaged
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which convert would clip to white
        image = image.convert("I").point(lambda level: level / 256)
    image.info.pop("transparency", None)
    return image.convert("RGB")


def _other_format(data: bytes) -> str | None:
    if data[4:8] == b"ftyp":
        return STILL_BRANDS.get(data[8:12])
    return next((name for start, name in OTHER_FORMATS.items() if data.startswith(start)), None)


def covering_size(source: tuple[int, int], width: int, height: int) -> tuple[int, int]:
    """The smallest size with the aspect ratio of `source` that covers the frame."""
    scale = max(width / source[0], height / source[1])
    return math.ceil(scale * source[0]), math.ceil(scale * source[1])


def trimmed_size(source: tuple[int, int]) -> tuple[int, int]:
    return source[0] - source[0] % CELL, source[1] - source[1] % CELL


def contained_size(source: tuple[int, int], width: int, height: int) -> tuple[int, int]:
    """The largest size with about the aspect ratio of `source` that is within both it and the frame."""
    wide, high = trimmed_size(source)
    scale = min(width / wide, height / high, 1)
    return max(1, int(scale * wide + 0.5)), max(1, int(scale * high + 0.5))

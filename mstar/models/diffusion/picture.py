"""A client's picture: checking it, and decoding it to 8-bit RGB."""

import contextlib
import io
import math

from PIL import Image, ImageOps, UnidentifiedImageError

from mstar.models.model import Refused

FORMATS = ("PNG", "JPEG", "WEBP")  # no other decoder ever sees a client's bytes
CELL = 16  # pixels to a side of one latent


def check_can_cover(source: tuple[int, int], width: int, height: int, max_pixels: int) -> None:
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
        raise Refused("image: it is not a PNG, JPEG or WebP file", "image") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise Refused(f"image: the file is broken: {error}", "image") from None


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

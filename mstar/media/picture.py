"""The sizes to which a client's picture is fitted."""

import base64
import io
import math

from mstar.refusal import Refused

CELL = 16  # pixels to a side of one latent


def grey_picture() -> str:
    """Return a data URI, for a trial of a model that needs a picture."""
    from PIL import Image

    Image.new("RGB", (64, 64), "grey").save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def check_can_cover(source: tuple[int, int], width: int, height: int, max_pixels: int) -> None:
    if math.prod(covering_size(source, width, height)) > max(max_pixels, 4 * width * height):
        raise Refused(
            f"image: {source[0]}x{source[1]} is too narrow to cover {width}x{height}; crop it", "image"
        )


def covering_size(source: tuple[int, int], width: int, height: int) -> tuple[int, int]:
    """The smallest size with the aspect ratio of `source` that covers the frame."""
    scale = max(width / source[0], height / source[1])
    return math.ceil(scale * source[0]), math.ceil(scale * source[1])


def trimmed_size(source: tuple[int, int]) -> tuple[int, int]:
    return source[0] - source[0] % CELL, source[1] - source[1] % CELL


def contained_size(source: tuple[int, int], width: int, height: int) -> tuple[int, int]:
    """The largest size with about the aspect ratio of `source` that is within both it and the frame."""
    wide, high = source
    scale = min(width / wide, height / high, 1)
    return max(1, int(scale * wide + 0.5)), max(1, int(scale * high + 0.5))

"""Decoding a client's picture, upright and in 8-bit RGB.

Run as a program, it decodes its standard input within limits on time and memory, and prints what
`upload_check` reads. A robot waits for that, so this imports nothing of mstar.
"""

import contextlib
import io
import json
import resource
import signal
import sys
from collections.abc import Callable

from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("PNG", "JPEG", "WEBP")  # no other decoder ever sees a client's bytes
# Several times what sound files take. A JPEG can repeat its scans, and metadata can be millions of pieces.
LEAST_CPU_S, BYTES_A_SECOND, PIXELS_A_SECOND = 2.0, 10e6, 4e6
LEAST_MEMORY, COPIES_OF_THE_FILE, BYTES_A_PIXEL = 2**27, 4, 24


def open_picture(
    data: bytes, max_pixels: int, on_size: Callable[[int], None] = lambda _: None
) -> Image.Image:
    """Raises Pillow's errors, which are of many kinds."""
    with contextlib.closing(Image.open(io.BytesIO(data), formats=FORMATS)) as image:
        if (pixels := image.width * image.height) > max_pixels:
            raise Image.DecompressionBombError
        on_size(pixels)
        return _upright_rgb(image)


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # viewers show a picture whose EXIF is damaged
        pass
    if image.mode.startswith("I"):  # 16-bit grey, which convert would clip to white
        image = image.convert("I").point(lambda level: level / 256)
    image.info.pop("transparency", None)
    return image.convert("RGB")


def _try(data: bytes, max_pixels: int) -> dict[str, object]:
    def allow_for(pixels: int) -> None:
        """Past that time, SIGPROF ends this process. A busy host does not use it up."""
        seconds = LEAST_CPU_S + len(data) / BYTES_A_SECOND + pixels / PIXELS_A_SECOND
        signal.setitimer(signal.ITIMER_PROF, seconds)
        memory = LEAST_MEMORY + COPIES_OF_THE_FILE * len(data) + BYTES_A_PIXEL * pixels
        if pixels or not data.startswith(b"RIFF"):  # WebP reserves its canvas before it tells its size
            _, hard = resource.getrlimit(resource.RLIMIT_DATA)
            with contextlib.suppress(ValueError):  # the hard limit is lower still
                resource.setrlimit(resource.RLIMIT_DATA, (memory, hard))

    allow_for(0)
    try:
        return {"size": open_picture(data, max_pixels, allow_for).size}
    except Image.DecompressionBombError:
        return {"is_too_large": True}
    except UnidentifiedImageError:
        return {"is_no_picture": True}
    except MemoryError:
        return {"fault": "decoding it takes far more memory than a picture of its size needs"}
    except Exception as error:
        return {"fault": f"the file is broken: {error}"}


if __name__ == "__main__":
    print(json.dumps(_try(sys.stdin.buffer.read(), int(sys.argv[1]))))

"""Decoding a client's picture as a viewer shows it: upright, on white and in 8-bit sRGB.

Run as a program, it decodes its standard input within limits on time and memory, and prints what
`upload_check` reads. A robot waits for that, so this imports nothing of mstar.
"""

import contextlib
import io
import json
import random
import re
import resource
import signal
import sys
from collections.abc import Callable

from PIL import Image, ImageChops, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

FORMATS = ("PNG", "JPEG", "WEBP")  # but for HEIC's, no other decoder ever sees a client's bytes
CICP = re.compile(rb"\0\0\0\x04cICP(..)", re.DOTALL)
# Several times what sound files take. A JPEG can repeat its scans, and metadata can be millions of pieces.
LEAST_CPU_S, BYTES_A_SECOND, PIXELS_A_SECOND = 2.0, 10e6, 4e6
LEAST_MEMORY, COPIES_OF_THE_FILE, BYTES_A_PIXEL = 2**27, 4, 24


def open_picture(
    data: bytes, max_pixels: int, on_size: Callable[[int], None] = lambda _: None
) -> Image.Image:
    """Any colour tags are left to `colours.by_its_tags`. Raises Pillow's errors, which are of many kinds."""
    with contextlib.closing(Image.open(io.BytesIO(data), formats=_formats_for(data))) as image:
        if (pixels := image.width * image.height) > max_pixels:
            raise Image.DecompressionBombError
        on_size(pixels)
        if image.format == "PNG" and not image.info.get("icc_profile"):
            image.info["nclx_profile"] = _tags_of_png(data)  # where pillow-heif puts a HEIC's
        return _as_shown(image)


def on_white(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    if alpha:
        image.paste("white", mask=ImageChops.invert(alpha))
    return image


def _formats_for(data: bytes) -> tuple[str, ...]:
    if data[4:8] != b"ftyp":
        return FORMATS
    import pillow_heif  # here, so that other pictures do not wait for it

    # Each thread's stack would count against the limit on memory, and containers often give them 64 MB.
    pillow_heif.register_heif_opener(decode_threads=0, thumbnails=False, depth_images=False, aux_images=False)
    return ("HEIF",)


def _tags_of_png(data: bytes) -> dict[str, int] | None:
    """Read a PNG's cICP chunk, which Pillow skips. FFmpeg writes one for a frame of an HDR clip."""
    if not (chunk := CICP.search(data, 0, data.find(b"IDAT"))):
        return None
    return {"color_primaries": chunk[1][0], "transfer_characteristics": chunk[1][1]}


def _as_shown(image: ImageFile.ImageFile) -> Image.Image:
    _scale_transparent_colour(image)
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # viewers show a picture whose EXIF is damaged
        pass
    shown: Image.Image = image
    if shown.mode.startswith("I"):  # 16-bit grey, which convert would clip to white
        shown = shown.convert("I").point(lambda level: level / 256).convert("L")
    alpha = shown.convert("RGBA").getchannel("A") if shown.has_transparency_data else None
    if shown.mode in ("LA", "RGBa"):  # the first has a grey profile, and the second is premultiplied
        shown = shown.convert("L" if shown.mode == "LA" else "RGBA")
    shown.info.pop("transparency", None)
    return on_white(_in_srgb(shown), alpha)


def _scale_transparent_colour(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that the file names as transparent."""
    if (colour := image.info.get("transparency")) is None:
        return
    match image.tile[0].args:
        case "L;2":
            image.info["transparency"] = colour * 0x55
        case "L;4":
            image.info["transparency"] = colour * 0x11
        case "I;16B":
            image.info["transparency"] = colour >> 8
        case "RGB;16B":
            image.info["transparency"] = tuple(each >> 8 for each in colour)


def _in_srgb(image: Image.Image) -> Image.Image:
    mode = image.mode if image.mode in ("L", "CMYK") else "RGB"
    if not (transform := _transform_of(image.info.get("icc_profile"), mode)):
        return image.convert("RGB")
    return transform.apply_in_place(image.convert("RGB")) if mode == "RGB" else transform.apply(image)


def _transform_of(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    if not profile:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # viewers show a picture whose profile is damaged, or is for other channels
        return None
    # sRGB has many profiles under many names. They are those that move no colour by more than rounding.
    sample = Image.frombytes(mode, (64, 64), random.Random(0).randbytes(64 * 64 * len(mode)))
    moves = ImageChops.difference(transform.apply(sample), sample.convert("RGB"))
    return transform if max(moves.tobytes()) > 1 else None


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

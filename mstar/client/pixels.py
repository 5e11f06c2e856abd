"""Pillow's images and arrays as files, with no loss."""

import io
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def picture_file(name: str, picture: Any) -> bytes:
    """An image keeps its colour profile and its orientation, which the server heeds."""
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(_levels(name, picture))
    tags, file = {"icc_profile": image.info.get("icc_profile"), "exif": image.getexif()}, io.BytesIO()
    if image.mode == "CMYK":
        image.save(file, "jpeg", quality=100, **tags)
    elif image.mode in PNG_MODES:
        image.save(file, "png", compress_level=1, **tags)
    else:
        raise ValueError(f"{name} has Pillow's mode {image.mode}; convert it to RGB")
    return file.getvalue()


def clip_file(name: str, frames: Any, fps: float) -> bytes:
    import av

    if not len(frames):
        raise ValueError(f"{name} has no frames")
    file, rate = io.BytesIO(), Fraction(fps).limit_denominator(1001)
    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264rgb", rate=rate, options={"qp": "0", "preset": "veryfast"})
        for at, frame in enumerate(frames):
            is_plain = isinstance(frame, Image.Image) and frame.mode[0] not in "IF"  # convert() clips those
            image = frame if is_plain else Image.fromarray(_levels(f"{name}[{at}]", frame))
            if not at:
                stream.pix_fmt, (stream.width, stream.height) = "rgb24", image.size
            if image.size != (stream.width, stream.height):
                raise ValueError(f"{name}[{at}] has another size than the first frame")
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.asarray(image.convert("RGB")), "rgb24"))
            )
        container.mux(stream.encode())
    return file.getvalue()


def _levels(name: str, given: Any) -> Any:
    array = np.asarray(given)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ValueError(f"{name} must be [height, width] or [height, width, 3], but is {list(array.shape)}")
    if array.dtype != np.uint8:
        if array.dtype.kind not in "fb" or not 0 <= array.min() <= array.max() <= 1:
            found = f"{array.dtype} from {array.min()} to {array.max()}"
            raise ValueError(f"{name} must be uint8, or floats from 0 to 1, but is {found}")
        array = (array.astype(np.float32) * 255).round().astype(np.uint8)
    return array[..., 0] if array.shape[2:] == (1,) else array

"""Encoding uint8 frames as an image, an mp4 or an npy file."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from numpy.typing import NDArray
from PIL import Image

from mstar.models.model import Refused

Frames = NDArray[np.uint8]  # [frames, height, width, 3]

BT709 = 1  # in FFmpeg's lists of matrices, primaries and transfer functions alike


def write_media(path: Path, frames: Frames, output_format: str, fps: float, quality: int) -> None:
    try:
        if output_format == "mp4":
            _write_mp4(path, frames, fps)
        elif output_format == "npy":
            with path.open("wb") as file:
                np.save(file, frames)
        else:
            Image.fromarray(frames[0]).save(path, output_format, quality=quality)
    except (OSError, av.FFmpegError) as error:
        # No collective is under way, so a full disk fails this request and restarts no rank.
        path.unlink(missing_ok=True)
        cause = error.strerror or "the disk may be full"
        raise Refused(f"the result could not be written: {cause}", status=507) from error


def _write_mp4(path: Path, frames: Frames, fps: float) -> None:
    # faststart puts the index first, so that a browser plays while it downloads.
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options={"crf": "18"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        # Players guess the colours of an untagged video from its size.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())

"""Encoding uint8 frames as an image, an npy file, or an mp4 that may have sound."""

from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from mstar.refusal import Refused

Frames = NDArray[np.uint8]  # [frames, height, width, 3]

BT709 = 1  # in FFmpeg's lists of matrices, primaries and transfer functions alike
# With its fastest kernels, x264 now and then makes another file of the same frames.
X264 = {"crf": "18", "x264-params": "cpu-independent=1"}
AAC_BITS_PER_SECOND = 96_000  # for each channel


class Sound(NamedTuple):
    pcm: bytes  # 16-bit, little-endian and interleaved
    rate: int
    channels: int


def write_media(
    path: Path, frames: Frames, output_format: str, fps: float, quality: int, sound: Sound | None = None
) -> None:
    try:
        if output_format == "mp4":
            _write_mp4(path, frames, fps, sound)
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


def _write_mp4(path: Path, frames: Frames, fps: float, sound: Sound | None) -> None:
    # faststart puts the index first, so that a browser plays while it downloads.
    with av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options=X264)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        # Players guess the colours of an untagged video from its size.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        waiting = deque(_encode_sound(container, sound) if sound else ())
        # A frame's own reformat() leaves a pool of threads behind, on which a later fork hangs.
        converter = VideoReformatter()
        for index, pixels in enumerate(frames):
            while waiting and waiting[0].pts * waiting[0].time_base <= index / rate:
                container.mux(waiting.popleft())  # beside its frames, for a player that is still downloading
            frame = converter.reformat(
                av.VideoFrame.from_ndarray(pixels, "rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            container.mux(stream.encode(frame))
        container.mux([*stream.encode(), *waiting])


def _encode_sound(container: Any, sound: Sound) -> Iterator[Any]:
    """The muxer notes the encoder's delay in an edit list, so the first sample plays with the first frame."""
    layout = "mono" if sound.channels == 1 else "stereo"
    stream = container.add_stream("aac", rate=sound.rate, layout=layout)
    stream.bit_rate = AAC_BITS_PER_SECOND * sound.channels
    whole = av.AudioFrame.from_ndarray(np.frombuffer(sound.pcm, "<i2")[None], "s16", layout)
    whole.sample_rate, whole.pts, whole.time_base = sound.rate, 0, Fraction(1, sound.rate)
    yield from stream.encode(whole)
    yield from stream.encode()

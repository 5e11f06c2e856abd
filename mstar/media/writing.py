"""Encoding uint8 frames as an image, an npy file, or an mp4 that may have sound."""

import contextlib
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
X264 = {"preset": "veryfast", "crf": "16", "x264-params": "cpu-independent=1"}
AAC_BITS_PER_SECOND = 96_000  # for each channel


class Sound(NamedTuple):
    pcm: bytes  # 16-bit, little-endian and interleaved
    rate: int
    channels: int


def write_media(
    path: Path, frames: Frames, output_format: str, fps: float, quality: int, sound: Sound | None = None
) -> None:
    if output_format == "mp4":
        with contextlib.closing(Mp4Writer(path, fps, sound)) as writer:
            writer.add(frames)
            return writer.finish()
    with _refusing_errors(path):
        if output_format == "npy":
            with path.open("wb") as file:
                np.save(file, frames)
        else:
            Image.fromarray(frames[0]).save(path, output_format, quality=quality)
    return None


class Mp4Writer:
    """Takes a video's frames a few at a time, so that it can be encoded while it is decoded."""

    def __init__(self, path: Path, fps: float, sound: Sound | None) -> None:
        self._path, self._rate, self._sound = path, Fraction(fps).limit_denominator(1001), sound
        self._container: Any = None
        self._count = 0
        # A frame's own reformat() leaves a pool of threads behind, on which a later fork hangs.
        self._converter = VideoReformatter()

    def add(self, frames: Frames) -> None:
        with _refusing_errors(self._path):
            if not self._container:
                self._open(*frames.shape[1:3])
            for pixels in frames:
                # Sound lies beside its frames, for a player that is still downloading.
                while (
                    self._waiting
                    and self._waiting[0].pts * self._waiting[0].time_base <= self._count / self._rate
                ):
                    self._container.mux(self._waiting.popleft())
                frame = self._converter.reformat(
                    av.VideoFrame.from_ndarray(pixels, "rgb24"),
                    format="yuv420p",
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                )
                self._container.mux(self._stream.encode(frame))
                self._count += 1

    def finish(self) -> None:
        with _refusing_errors(self._path):
            self._container.mux([*self._stream.encode(), *self._waiting])
            self._container.close()

    def close(self) -> None:
        with contextlib.suppress(OSError, av.FFmpegError):  # of a file that has been given up
            if self._container:
                self._container.close()

    def _open(self, height: int, width: int) -> None:
        # faststart puts the index first, so that a browser plays while it downloads.
        self._container = av.open(str(self._path), "w", format="mp4", options={"movflags": "+faststart"})
        self._stream = stream = self._container.add_stream("libx264", rate=self._rate, options=X264)
        stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
        # Players guess the colours of an untagged video from its size.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        self._waiting = deque(_encode_sound(self._container, self._sound) if self._sound else ())


@contextlib.contextmanager
def _refusing_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        # No collective is under way, so a full disk fails this request and restarts no rank.
        path.unlink(missing_ok=True)
        cause = error.strerror or "the disk may be full"
        raise Refused(f"the result could not be written: {cause}", status=507) from error


def _encode_sound(container: Any, sound: Sound) -> Iterator[Any]:
    """The muxer notes the encoder's delay in an edit list, so the first sample plays with the first frame."""
    layout = "mono" if sound.channels == 1 else "stereo"
    stream = container.add_stream("aac", rate=sound.rate, layout=layout)
    stream.bit_rate = AAC_BITS_PER_SECOND * sound.channels
    whole = av.AudioFrame.from_ndarray(np.frombuffer(sound.pcm, "<i2")[None], "s16", layout)
    whole.sample_rate, whole.pts, whole.time_base = sound.rate, 0, Fraction(1, sound.rate)
    yield from stream.encode(whole)
    yield from stream.encode()

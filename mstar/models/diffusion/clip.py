"""Decoding just the frames that are needed of a client's clip, upright and in 8-bit RGB.

Run as a program, it decodes the clip on its standard input and prints what `clip_check` reads.
"""

import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from PIL import Image

from mstar.models.diffusion.uploads import container_of

THREADS = 4  # each holds frames of its own
SLACK_S = 0.25  # by which a file's stated length may exceed its packets'


class BadClip(Exception):
    pass


def read_frames(
    data: bytes, count: int, *, from_end: bool, max_pixels: int, max_frames: int
) -> Iterator[Image.Image]:
    """Its first or last `count` frames, as they were recorded, whatever their times. Raises `BadClip`."""
    if not (kind := container_of(data)):
        raise BadClip("it is not an mp4, mov or webm file")
    # An mp4 may say that its data is in another file.
    closed = {"protocol_whitelist": "none", "enable_drefs": "0"}
    try:
        with av.open(
            io.BytesIO(data),
            format=kind,
            container_options=closed,
            options={"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))},  # it counts padding too
            metadata_errors="replace",
        ) as container:
            assert isinstance(container, InputContainer)
            yield from _decode(container, count, from_end, max_pixels, max_frames)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise BadClip(f"the file is broken: {getattr(error, 'strerror', None) or error}") from None


def _decode(
    container: InputContainer, count: int, from_end: bool, max_pixels: int, max_frames: int
) -> Iterator[Image.Image]:
    stream: Any = container.streams.best("video")
    if stream is None or not (codec := stream.codec_context):
        raise BadClip("it has no video track that can be decoded")
    _check_size(codec.width, codec.height, max_pixels)
    codec.options = {**codec.options, "err_detect": "explode"}  # or it would paint over damage
    codec.thread_count, codec.thread_type = THREADS, "AUTO"
    packets = _packets(container, stream)
    times = sorted(each.pts for each in packets if not each.is_discard)
    if len(times) < count:
        raise BadClip(f"it is too short: it has {len(times)} frames, and this request needs {count}")
    first, last = (times[-count], times[-1]) if from_end else (times[0], times[count - 1])
    start = max((at for at, each in enumerate(packets) if each.is_keyframe and each.pts <= first), default=0)
    if (needed := sum(each.pts <= last for each in packets[start:])) > max_frames:
        raise BadClip(
            f"{needed} frames would have to be decoded from a keyframe, which is more than the "
            f"{max_frames} of limits.max_input_frames"
        )
    done, converter = 0, VideoReformatter()  # unlike a frame's own, its threads end with it
    for frame in (frame for packet in [*packets[start:], None] for frame in codec.decode(packet)):
        _check_size(frame.width, frame.height, max_pixels)  # a stream can change it half-way
        if frame.pts is None or frame.pts >= first:
            if frame.is_corrupt:
                break
            pixels = converter.reformat(frame, format="rgb24").to_ndarray()
            yield Image.fromarray(np.rot90(pixels, round(frame.rotation / 90)))
            if (done := done + 1) == count:
                return
    raise BadClip(f"the file is broken: only {done} of the {count} frames that are needed can be decoded")


def _packets(container: InputContainer, stream: Any) -> list[Any]:
    """Those of the video track. They are cheap to read, and tell its frames and whether it is whole."""
    packets, ends_at, is_cut = [], 0.0, False
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            ends_at = max(ends_at, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            is_cut |= packet.is_corrupt
            if packet.stream is stream:
                packets.append(packet)
    stated = (container.duration or 0) / av.time_base
    if is_cut or ends_at < stated - max(SLACK_S, stated / 10):
        raise BadClip(f"the file is cut short: it ends at {ends_at:.1f} s of {stated:.1f} s")
    return packets


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise BadClip(f"{width}x{height} has more pixels than the {max_pixels} of limits.max_input_pixels")


if __name__ == "__main__":
    try:
        sizes = [frame.size for frame in read_frames(sys.stdin.buffer.read(), **json.loads(sys.argv[1]))]
        print(json.dumps({"size": sizes[0]}))
    except BadClip as fault:
        print(json.dumps({"fault": str(fault)}))

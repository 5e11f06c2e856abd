"""Decoding just the frames that are needed of a client's clip, upright and in 8-bit RGB.

Run as a program, it decodes the clip on its standard input and prints what `upload_check` reads.
"""

import io
import json
import struct
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from mstar.models.diffusion.uploads import container_of

THREADS = 4  # each holds frames of its own
KEYFRAMES_TRIED = 3  # before the clip's first
SLACK_S = 0.25  # by which a file's stated length may exceed its packets'


class BadClip(Exception):
    pass


def read_frames(
    data: bytes, count: int, *, from_end: bool, max_pixels: int, max_frames: int
) -> Iterator[Image.Image]:
    """Its first or last `count` frames, as they were recorded, whatever their times. Raises `BadClip`."""
    if not (kind := container_of(data)):
        raise BadClip("it is not an mp4, mov or webm file")
    if kind == "matroska" and (size := _stated_size(data)) > len(data):
        raise BadClip(f"the file is cut short: it has {len(data)} of its {size} bytes")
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
    wanted = deque(times[-count:] if from_end else times[:count])
    converter = VideoReformatter()  # unlike a frame's own, its threads end with it
    for start in _starts(packets, wanted[0]):
        if (needed := sum(each.pts <= wanted[-1] for each in packets[start:])) > max_frames:
            raise BadClip(
                f"{needed} frames would have to be decoded from a keyframe, which is more than the "
                f"{max_frames} of limits.max_input_frames"
            )
        try:
            for frame in _frames(codec, packets, start):
                _check_size(frame.width, frame.height, max_pixels)  # a stream can change it half-way
                if frame.pts is not None and frame.pts < wanted[0]:
                    continue
                if frame.is_corrupt or (start and frame.pts != wanted[0]):
                    break
                yield _upright(converter.reformat(frame, format="rgb24").to_ndarray(), frame)
                wanted.popleft()
                if not wanted:
                    return
        except av.InvalidDataError:
            if not start:
                raise
        codec.flush_buffers()
    done = count - len(wanted)
    raise BadClip(f"the file is broken: only {done} of the {count} frames that are needed can be decoded")


def _starts(packets: list[Any], time: int) -> list[int]:
    """Where to try decoding from. In an open GOP or with intra refresh, a keyframe is no clean start."""
    keyframes = [at for at, each in enumerate(packets) if at and each.is_keyframe and each.pts <= time]
    return [*keyframes[::-1][:KEYFRAMES_TRIED], 0]


def _frames(codec: Any, packets: list[Any], start: int) -> Iterator[Any]:
    for packet in packets[start:]:
        if not start or packet.pts >= packets[start].pts:  # the others refer to frames before the start
            yield from codec.decode(packet)
    yield from codec.decode(None)


def _upright(pixels: NDArray[Any], frame: Any) -> Image.Image:
    """As a player shows it. The display matrix takes (x, y) to (ax + cy, bx + dy), so it can mirror too."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = struct.unpack_from("5i", matrix)
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return Image.fromarray(pixels)


def _stated_size(matroska: bytes) -> int:
    """Where its segment ends, or 0 if it does not say, as when it was recorded live."""
    end = 0
    for _ in "header", "segment":  # each is a 4-byte id, a size, and that many bytes
        at = end + 4
        width = 9 - int.from_bytes(matroska[at : at + 1]).bit_length()
        unknown = 2 ** (7 * width) - 1
        if (size := int.from_bytes(matroska[at : at + width]) & unknown) == unknown:
            return 0
        end = at + width + size
    return end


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

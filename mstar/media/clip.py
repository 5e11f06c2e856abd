"""Decoding just the frames that are needed of a client's clip, as a player shows them, in 8-bit RGB.

Run as a program, it prints what `upload_check` reads of the clip on its standard input: its length, or with
the arguments of `read_frames` its size.
"""

import contextlib
import io
import json
import struct
import sys
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from mstar.media.colours import Converter
from mstar.media.picture_decoder import on_white
from mstar.media.timeline import Timeline
from mstar.media.uploads import container_of

THREADS = 4  # each holds frames of its own
KEYFRAMES_TRIED = 3  # before the clip's first
SLACK_S = 0.25  # by which a file's stated length may exceed its packets'
ALPHA_ID = (1).to_bytes(8)  # of the addition to a webm's packet that holds its alpha


class BadClip(Exception):
    pass


def read_length(data: bytes, fps: float | None, max_pixels: int) -> dict[str, float]:
    """Return `fps` or else a clip's usual rate, and its frames at that rate, or raise `BadClip`."""
    with _open(data, max_pixels) as (stream, packets):
        timeline = Timeline(_times(packets), stream.time_base, stream.guessed_rate)
        return {"fps": (fps := fps or float(timeline.rate)), "frames": timeline.frames_at(fps)}


def read_frames(
    data: bytes,
    count: int,
    *,
    fps: float | None,
    from_end: bool,
    max_pixels: int,
    max_frames: int,
    skip: int = 0,
) -> Iterator[Image.Image]:
    """Yield a clip's first or last `count` frames at `fps`, less the first `skip`, or raise `BadClip`.

    With no `fps` they come as they are stored, whatever their times and the shape of their pixels.
    """
    with _open(data, max_pixels) as (stream, packets):
        wanted = _wanted(stream, packets, count, fps, from_end)[skip:]
        pixel_shape, converter = (stream.sample_aspect_ratio or 1) if fps else 1, Converter()
        for frame, alpha, repeats in _decode(stream, packets, wanted, max_pixels, max_frames):
            size = max(1, round(frame.width * pixel_shape)), frame.height
            _check_size(*size, max_pixels)
            image = on_white(converter.rgb_of(frame), alpha or converter.alpha_of(frame))
            yield from [_upright(image.resize(size), frame)] * repeats


@contextlib.contextmanager
def _open(data: bytes, max_pixels: int) -> Iterator[tuple[Any, list[Any]]]:
    """Open a clip, and give its video track and that track's packets."""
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
            options=_limited_to(max_pixels),
            metadata_errors="replace",
        ) as container:
            assert isinstance(container, InputContainer)
            stream: Any = container.streams.best("video")
            if stream is None or not (codec := stream.codec_context):
                raise BadClip("it has no video track that can be decoded")
            _check_size(codec.width, codec.height, max_pixels)
            yield stream, _packets(container, stream)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise BadClip(f"the file is broken: {getattr(error, 'strerror', None) or error}") from None


def _times(packets: list[Any]) -> list[int]:
    if not (times := sorted(each.pts for each in packets if not each.is_discard)):
        raise BadClip("its video track has no frames")
    return times


def _wanted(stream: Any, packets: list[Any], count: int, fps: float | None, from_end: bool) -> list[int]:
    """The times of the frames to give. One that stays on screen is there several times."""
    times = _times(packets)
    timeline = Timeline(times, stream.time_base, stream.guessed_rate)
    if (frames := timeline.frames_at(fps) if fps else len(times)) < count:
        is_retimed = frames != len(times)
        has = (
            f"at {fps:g} fps its {len(times)} frames make {frames}"
            if is_retimed
            else f"it has {frames} frames"
        )
        cure = "; send a longer one, or raise fps" if is_retimed else ""
        raise BadClip(f"it is too short: {has}, and this request needs {count}{cure}")
    if fps:
        return timeline.pick(count, fps, from_end)
    return times[-count:] if from_end else times[:count]


def _decode(
    stream: Any, packets: list[Any], wanted: list[int], max_pixels: int, max_frames: int
) -> Iterator[tuple[Any, Image.Image | None, int]]:
    """Each frame that is wanted, any alpha that is stored beside it, and how often it is wanted."""
    codec, count = stream.codec_context, len(wanted)
    codec.options = {**codec.options, "err_detect": "explode"}  # or it would paint over damage
    codec.thread_count, codec.thread_type = THREADS, "AUTO"
    for start in _starts(packets, wanted[0]):
        if (needed := sum(each.pts <= wanted[-1] for each in packets[start:])) > max_frames:
            raise BadClip(
                f"{needed} frames would have to be decoded from a keyframe, which is more than the "
                f"{max_frames} of limits.max_input_frames"
            )
        try:
            for frame, alpha in _frames(codec, packets, start, max_pixels):
                _check_size(frame.width, frame.height, max_pixels)  # a stream can change it half-way
                if frame.pts is not None and frame.pts < wanted[0]:
                    continue
                if frame.is_corrupt or (start and frame.pts != wanted[0]):
                    break
                yield frame, alpha, (repeats := wanted.count(wanted[0]))
                if not (wanted := wanted[repeats:]):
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


def _frames(
    codec: Any, packets: list[Any], start: int, max_pixels: int
) -> Iterator[tuple[Any, Image.Image | None]]:
    # A webm's alpha is a second video. libvpx would decode both, but takes memory before any limit applies.
    beside: Any = av.CodecContext.create(codec.name, "r")
    beside.options, beside.thread_count = _limited_to(max_pixels), 1
    alphas = {}
    for packet in packets[start:]:
        if start and packet.pts < packets[start].pts:
            continue  # it refers to frames before the start
        if (addition := bytes(packet.get_sidedata("matroska_block_additional"))).startswith(ALPHA_ID):
            for each in beside.decode(av.Packet(addition.removeprefix(ALPHA_ID))):
                plane, size = each.planes[0], (each.width, each.height)
                alphas[packet.pts] = Image.frombytes("L", size, bytes(plane), "raw", "L", plane.line_size)
        yield from ((frame, alphas.pop(frame.pts, None)) for frame in codec.decode(packet))
    yield from ((frame, alphas.pop(frame.pts, None)) for frame in codec.decode(None))


def _upright(image: Image.Image, frame: Any) -> Image.Image:
    """The display matrix takes (x, y) to (ax + cy, bx + dy), so it can mirror too."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    pixels, (a, b, _, c, d) = np.asarray(image), struct.unpack_from("5i", matrix)
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return Image.fromarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


def _stated_size(matroska: bytes) -> int:
    """Return where its segment ends, or 0 if it was recorded live. PyAV takes a cut for the end."""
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
    """Read the video track's packets. That is cheap, and tells its frames and whether it is whole."""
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


def _limited_to(max_pixels: int) -> dict[str, str]:
    return {"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))}  # FFmpeg counts padding too


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise BadClip(f"{width}x{height} has more pixels than the {max_pixels} of limits.max_input_pixels")


if __name__ == "__main__":
    clip, arguments = sys.stdin.buffer.read(), json.loads(sys.argv[1])
    try:
        if "count" in arguments:
            sizes = [frame.size for frame in read_frames(clip, **arguments)]
            print(json.dumps({"size": sizes[0]}))
        else:
            print(json.dumps(read_length(clip, **arguments)))
    except BadClip as fault:
        print(json.dumps({"fault": str(fault)}))

"""Trying a client's clip or picture before the queue, in a process that may crash or be killed."""

import hashlib
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from mstar.config import Limits
from mstar.media.raw_pictures import RawPictures
from mstar.refusal import Refused

AT_ONCE = threading.BoundedSemaphore(4)  # a 4K decoder takes hundreds of MB
# Those with more than a quarter of the pixels that are allowed take turns, and hold up no others.
USUAL_PICTURES, LARGE_PICTURES = threading.BoundedSemaphore(4), threading.BoundedSemaphore(1)
# What was found of clips that have passed, since a data set sends one control video with many prompts.
SOUND_CLIPS: dict[tuple[str, bytes], dict[str, Any]] = {}
MOST_REMEMBERED = 4096
PICTURE_DECODER = Path(__file__).with_name("picture_decoder.py")  # by its path, to skip our packages' imports


class Reading(TypedDict):
    """The arguments of `clip.read_frames`."""

    count: int
    fps: float | None
    from_end: bool
    max_pixels: int
    max_frames: int
    skip: NotRequired[int]


def length_of_clip(data: bytes, fps: float | None, limits: Limits, field: str) -> tuple[float, int]:
    """Return `fps` or else the clip's own rate, and the frames that it makes at that rate."""
    found = _try_clip(data, {"max_pixels": limits.max_input_pixels, "fps": fps}, limits.max_decode_s, field)
    return found["fps"], found["frames"]


def check_clip(data: bytes, reading: Reading, timeout_s: float, field: str = "video") -> tuple[int, int]:
    """Return a clip's upright size. Its frames are dropped, since a full queue of them would take GBs."""
    width, height = _try_clip(data, reading, timeout_s, field)["size"]
    return width, height


def check_picture(data: bytes, limits: Limits, field: str = "image") -> tuple[int, int]:
    """Decode a picture, and return its upright width and height."""
    if isinstance(data, RawPictures):
        return data.size
    most = limits.max_input_pixels
    for pixels, turns in (most // 4, USUAL_PICTURES), (most, LARGE_PICTURES):
        command = [sys.executable, "-P", "-W", "ignore", str(PICTURE_DECODER), str(pixels)]
        if "is_too_large" not in (found := _run(command, data, field, turns, limits.max_decode_s)):
            break
    else:
        raise Refused(f"{field}: it has more pixels than the {most} of limits.max_input_pixels", field)
    if "is_no_picture" in found:
        why = "it cannot be read as a PNG, JPEG, WebP or HEIC file, nor as an mp4, mov or webm"
        raise Refused(f"{field}: {why}; it is broken, or of another format whatever its name says", field)
    width, height = _unless_faulty(found, field)["size"]
    return width, height


def _try_clip(data: bytes, arguments: Mapping[str, object], timeout_s: float, field: str) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "mstar.media.clip", json.dumps(arguments)]
    key = f"{command[-1]} in {timeout_s} s", hashlib.sha256(data).digest()
    found = SOUND_CLIPS.get(key) or _unless_faulty(_run(command, data, field, AT_ONCE, timeout_s), field)
    if len(SOUND_CLIPS) >= MOST_REMEMBERED:
        SOUND_CLIPS.clear()
    SOUND_CLIPS[key] = found
    return found


def _run(
    command: list[str], data: bytes, field: str, turns: threading.Semaphore, timeout_s: float
) -> dict[str, Any]:
    if not turns.acquire(timeout=timeout_s):
        message = f"{field}: other uploads have kept the decoder busy for {timeout_s:g} s; try again"
        raise Refused(message, field, status=503, code="decoder_busy")
    try:
        done = subprocess.run(
            command, input=data, stdout=subprocess.PIPE, timeout=timeout_s, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        return {"fault": f"decoding it takes longer than the {timeout_s:g} s of limits.max_decode_s"}
    finally:
        turns.release()
    if done.returncode == -signal.SIGPROF:
        return {"fault": "decoding it takes far longer than a picture of its size needs"}
    if done.returncode:
        return {"fault": f"the decoder failed on it, with the exit code {done.returncode}"}
    return dict(json.loads(done.stdout))


def _unless_faulty(found: dict[str, Any], field: str) -> dict[str, Any]:
    if "fault" in found:
        raise Refused(f"{field}: {found['fault']}", field)
    return found

"""Trying a client's clip or picture before the queue, in a process that may crash or be killed."""

import json
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from mstar.config import Limits
from mstar.refusal import Refused

AT_ONCE = threading.BoundedSemaphore(4)  # a 4K decoder takes hundreds of MB
# Those with more than a quarter of the pixels that are allowed take turns, and hold up no others.
USUAL_PICTURES, LARGE_PICTURES = threading.BoundedSemaphore(4), threading.BoundedSemaphore(1)
PICTURE_DECODER = Path(__file__).with_name("picture_decoder.py")  # by its path, to skip our packages' imports


class Reading(TypedDict):
    """The arguments of `clip.read_frames`."""

    count: int
    fps: float | None
    from_end: bool
    max_pixels: int
    max_frames: int


def rate_of_clip(data: bytes, limits: Limits) -> float:
    """Return a clip's usual frames a second."""
    return float(_try_clip(data, {"max_pixels": limits.max_input_pixels}, limits.max_decode_s)["fps"])


def check_clip(data: bytes, reading: Reading, timeout_s: float) -> tuple[int, int]:
    """Return a clip's upright size. Its frames are dropped, since a full queue of them would take GBs."""
    width, height = _try_clip(data, reading, timeout_s)["size"]
    return width, height


def check_picture(data: bytes, limits: Limits) -> tuple[int, int]:
    """Decode a picture, and return its upright width and height."""
    most = limits.max_input_pixels
    for pixels, turns in (most // 4, USUAL_PICTURES), (most, LARGE_PICTURES):
        command = [sys.executable, "-P", "-W", "ignore", str(PICTURE_DECODER), str(pixels)]
        if "is_too_large" not in (found := _run(command, data, "image", turns, limits.max_decode_s)):
            break
    else:
        raise Refused(f"image: it has more pixels than the {most} of limits.max_input_pixels", "image")
    if "is_no_picture" in found:
        why = "it cannot be read as a PNG, JPEG, WebP or HEIC file, nor as an mp4, mov or webm"
        raise Refused(f"image: {why}; it is broken, or of another format whatever its name says", "image")
    width, height = _unless_faulty(found, "image")["size"]
    return width, height


def _try_clip(data: bytes, arguments: Mapping[str, object], timeout_s: float) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "mstar.media.clip", json.dumps(arguments)]
    return _unless_faulty(_run(command, data, "video", AT_ONCE, timeout_s), "video")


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

"""Trying a client's clip before the queue, in a process that may crash or be killed."""

import json
import subprocess
import sys
import threading
from typing import TypedDict

from mstar.config import Limits
from mstar.models.model import Refused

AT_ONCE = threading.BoundedSemaphore(4)  # a 4K decoder takes hundreds of MB


class Reading(TypedDict):
    """The arguments of `clip.read_frames`."""

    count: int
    from_end: bool
    max_pixels: int
    max_frames: int


def reading_of(count: int, from_end: bool, limits: Limits) -> Reading:
    return Reading(
        count=count, from_end=from_end, max_pixels=limits.max_input_pixels, max_frames=limits.max_input_frames
    )


def check_clip(data: bytes, reading: Reading, timeout_s: float) -> tuple[int, int]:
    """Its upright width and height. The frames are dropped, since a full queue of them would take GBs."""
    command = [sys.executable, "-P", "-m", "mstar.models.diffusion.clip", json.dumps(reading)]
    if not AT_ONCE.acquire(timeout=timeout_s):
        message = f"video: other clips have kept the decoder busy for {timeout_s:g} s; try again"
        raise Refused(message, "video", status=503, code="decoder_busy")
    try:
        done = subprocess.run(
            command, input=data, stdout=subprocess.PIPE, timeout=timeout_s, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        message = f"video: decoding it takes longer than the {timeout_s:g} s of limits.max_decode_s"
        raise Refused(message, "video") from None
    finally:
        AT_ONCE.release()
    if done.returncode:
        raise Refused(f"video: the decoder failed on it, with the exit code {done.returncode}", "video")
    found = json.loads(done.stdout)
    if "fault" in found:
        raise Refused(f"video: {found['fault']}", "video")
    width, height = found["size"]
    return width, height

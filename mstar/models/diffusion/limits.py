"""Holding a request to the deployment's `limits`."""

import math

from mstar.config import Limits
from mstar.models.diffusion.request import DiffusionRequest
from mstar.refusal import refuse

LONGEST_SIDE = 16368  # WebP and H.264 end at about 2**14
# The bounds of a size that is taken from a picture or a clip.
LEAST_FOLLOWED_PIXELS = 256 * 256
MOST_FOLLOWED_RATIO = 4


def check_limits(request: DiffusionRequest, limits: Limits, *, of_size: bool = True) -> None:
    """Leave `of_size` out while the size is still to be taken from a picture or a clip."""
    pixels, frames = request.width * request.height if of_size else 0, request.num_frames
    length = request.length_field
    for name, amount, unit, limit in (
        ("n", request.n, "outputs", "max_n"),
        ("num_inference_steps", request.num_inference_steps, "steps", "max_steps"),
        ("size", pixels, f"pixels ({request.resolution})", "max_pixels"),
        (length, frames, f"frames at {request.fps:g} fps" if request.seconds else "frames", "max_frames"),
        (length if frames > 1 else "size", pixels * frames, "pixels x frames", "max_video_pixels"),
    ):
        if amount > (most := getattr(limits, limit)):
            refuse(name, f"{amount} {unit} are more than the {most} of limits.{limit}")
    if of_size and max(request.width, request.height) > LONGEST_SIDE:
        refuse("size", f"{request.resolution} has a side longer than {LONGEST_SIDE}")


def size_like(
    source: tuple[int, int], request: DiffusionRequest, limits: Limits, multiple: int
) -> tuple[int, int]:
    """Return the source's size, or its shape where it is tiny or larger than the default or the limits."""
    most = min(
        request.width * request.height, limits.max_pixels, limits.max_video_pixels // request.num_frames
    )
    pixels = min(max(math.prod(source), LEAST_FOLLOWED_PIXELS), most)
    ratio = min(max(source[0] / source[1], 1 / MOST_FOLLOWED_RATIO), MOST_FOLLOWED_RATIO)
    sides = math.sqrt(pixels * ratio), math.sqrt(pixels / ratio)
    for rounded in (round, math.floor):
        width, height = (max(1, rounded(side / multiple)) * multiple for side in sides)
        if width * height <= most:
            break
    return width, height

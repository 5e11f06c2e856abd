"""Holding a request to the deployment's `limits`."""

import math
from collections.abc import Mapping

from mstar.config import Limits
from mstar.models.diffusion.request import DiffusionRequest
from mstar.refusal import refuse

LONGEST_SIDE = 16368  # WebP and H.264 end at about 2**14
MOST_FOLLOWED_RATIO = 4  # of a size that is taken from a picture or a clip


def check_limits(request: DiffusionRequest, limits: Limits, *, of_size: bool = True) -> None:
    """Leave `of_size` out while the size is still to be taken from a picture or a clip."""
    size = (request.width, request.height) if of_size else (0, 0)
    steps, frames = (
        {"num_inference_steps": request.num_inference_steps},
        {request.length_field: request.num_frames},
    )
    check_amounts(limits, request.n, steps, size, frames, f" at {request.fps:g} fps" * bool(request.seconds))


def check_amounts(
    limits: Limits,
    n: int,
    steps: Mapping[str, int],
    size: tuple[int, int],
    frames: Mapping[str, int],
    rate: str = "",
) -> None:
    """`steps` and `frames` are by the field that a refusal is to name."""
    pixels, resolution = math.prod(size), "{}x{}".format(*size)
    for name, amount, unit, limit in (
        ("n", n, "outputs", "max_n"),
        *((name, count, "steps", "max_steps") for name, count in steps.items()),
        ("size", pixels, f"pixels ({resolution})", "max_pixels"),
        *((name, count, f"frames{rate}", "max_frames") for name, count in frames.items()),
        *(
            (name if count > 1 else "size", pixels * count, "pixels x frames", "max_video_pixels")
            for name, count in frames.items()
        ),
    ):
        if amount > (most := getattr(limits, limit)):
            refuse(name, f"{amount} {unit} are more than the {most} of limits.{limit}")
    if max(size) > LONGEST_SIDE:
        refuse("size", f"{resolution} has a side longer than {LONGEST_SIDE}")


def size_like(
    source: tuple[int, int], request: DiffusionRequest, limits: Limits, multiple: int, least: float
) -> tuple[int, int]:
    """Return the source's size, or its shape where it is tiny or larger than the default or the limits."""
    most = min(
        request.width * request.height, limits.max_pixels, limits.max_video_pixels // request.num_frames
    )
    pixels = min(max(math.prod(source), least), most)
    ratio = min(max(source[0] / source[1], 1 / MOST_FOLLOWED_RATIO), MOST_FOLLOWED_RATIO)
    sides = math.sqrt(pixels * ratio), math.sqrt(pixels / ratio)
    for rounded in (round, math.floor):
        width, height = (max(1, rounded(side / multiple)) * multiple for side in sides)
        if width * height <= most:
            break
    return width, height

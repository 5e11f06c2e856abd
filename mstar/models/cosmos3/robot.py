"""A DROID robot's observation, under the names that NVIDIA's policy server and OpenPI's clients use."""

from collections.abc import Mapping
from typing import Any

from mstar.config import Limits
from mstar.media.raw_pictures import RawPictures
from mstar.models.model import Request
from mstar.refusal import refuse

IMAGE = "observation/image"
CAMERAS = tuple(
    f"observation/{each}_left" for each in ("wrist_image", "exterior_image_1", "exterior_image_2")
)
STATE = {"observation/joint_position": 7, "observation/gripper_position": 1}


def request_of(observation: Mapping[str, Any], limits: Limits) -> Request:
    """Other keys are left alone, since a simulator sends all that it knows."""
    if not isinstance(prompt := observation.get("prompt"), str):
        refuse("prompt", "it must be the instruction, as a string")
    names = [IMAGE] if IMAGE in observation else CAMERAS
    for name in (name for name in names if name not in observation):
        refuse(name, f"it is missing; send {IMAGE}, or all of {', '.join(CAMERAS)}")
    pictures = [_picture(name, observation[name], limits) for name in names]
    if names == CAMERAS and pictures[0].shape[1] % 2:
        refuse(CAMERAS[0], "its width must be even, since two cameras lie below it")
    state = [
        value for name, width in STATE.items() for value in _last_row(name, observation.get(name), width)
    ]
    params = {name: observation[name] for name in ("seed", "priority") if name in observation}
    return Request("action", prompt, params | {"robot_state": state}, (RawPictures.of(pictures),))


def _picture(name: str, pixels: Any, limits: Limits) -> Any:
    import numpy as np

    if not isinstance(pixels, np.ndarray) or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        refuse(
            name, f"it must be an array of [height, width, 3], but is {getattr(pixels, 'shape', 'no array')}"
        )
    if pixels.size // 3 > limits.max_input_pixels:
        refuse(name, f"it has more pixels than the {limits.max_input_pixels} of limits.max_input_pixels")
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    if not (np.isfinite(pixels).all() and pixels.max() > 1 and pixels.min() >= 0):  # or it would be black
        refuse(name, f"it must have levels from 0 to 255, but has {pixels.min()} to {pixels.max()}")
    return np.ascontiguousarray(pixels.clip(0, 255), np.uint8)


def _last_row(name: str, value: Any, width: int) -> list[float]:
    """A client may send a history, whose last row is the present."""
    import numpy as np

    try:
        rows = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        rows = np.empty(0)
    is_whole = rows.shape[-1:] == (width,) or (width == 1 and rows.ndim < 2)
    if value is None or not rows.size or not is_whole:
        refuse(name, f"it must be {width} number{'s' * (width > 1)}, or rows of as many")
    return [float(each) for each in rows.reshape(-1, width)[-1]]

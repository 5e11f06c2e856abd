"""What the model was trained with for actions: the robots' domains, the canvases and the caption."""

import json
from typing import Literal, NamedTuple

Mode = Literal["policy", "forward_dynamics", "inverse_dynamics"]
ViewPoint = Literal["ego_view", "third_person_view", "wrist_view", "concat_view"]


class Domain(NamedTuple):
    id: int
    width: int | None  # of one action. None where there is no usual one


DOMAINS = {
    "no_action": Domain(0, None),
    "av": Domain(1, 9),
    "camera_pose": Domain(2, 9),
    "hand_pose": Domain(3, 57),
    "pusht": Domain(4, 2),
    "libero": Domain(5, None),
    "umi": Domain(6, 10),
    "bridge_orig_lerobot": Domain(7, 10),
    "droid_lerobot": Domain(8, 10),
    "robomind-franka": Domain(8, 10),
    "galbot": Domain(9, 30),
    "robomind-franka-dual": Domain(12, 20),
    "robomind-ur": Domain(13, 10),
    "agibotworld": Domain(15, 29),
    "agibot_gear_gripper": Domain(15, 29),
    "agibot_gear_gripper_ext": Domain(15, 29),
    "fractal": Domain(20, 10),
}
# By tier: the side of the square canvas, and the long and short sides of the others. Each may stand or lie.
CANVASES = {
    256: (256, (320, 256), (320, 192)),
    480: (640, (736, 544), (832, 480)),
    704: (960, (1088, 832), (1280, 704)),
    720: (960, (1104, 832), (1280, 720)),
}
ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))
FRAMINGS: dict[ViewPoint, str] = {
    "ego_view": "is captured from a first-person perspective looking at the scene",
    "third_person_view": "is captured from a third-person perspective looking towards the agent "
    "from the front",
    "wrist_view": "is captured from a wrist-mounted camera",
    "concat_view": "contains concatenated views from multiple camera perspectives",
}


def canvas_for(width: int, height: int, tier: int) -> tuple[int, int]:
    """The one whose shape is nearest to a picture's."""
    side, *oblong = CANVASES[tier]
    canvases = [(side, side), *(each for long, short in oblong for each in ((long, short), (short, long)))]
    return min(canvases, key=lambda canvas: abs(canvas[1] / canvas[0] - height / width))


def action_caption(
    instruction: str, view_point: ViewPoint, frames: int, fps: float, canvas: tuple[int, int]
) -> str:
    text, seconds, (width, height) = instruction.strip(), frames / fps, canvas
    text += "." if text and text[-1] not in ".!?" else ""
    ratio = min(ASPECT_RATIOS, key=lambda each: abs(each[0] / each[1] - width / height))
    caption = {
        "cinematography": {"framing": f"This video {FRAMINGS[view_point]}."},
        "actions": [{"time": "0:00-{}:{:02}".format(*divmod(round(seconds), 60)), "description": text}],
        "duration": f"{int(seconds)}s",
        "fps": float(fps),
        "resolution": {"H": height, "W": width},
        "aspect_ratio": "{},{}".format(*ratio),
    }
    return json.dumps(caption)
